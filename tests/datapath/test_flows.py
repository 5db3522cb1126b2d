"""The life of flows, on a simulated clock. The `bench` fixture checks each test for leaks."""

import random
from collections import Counter
from ipaddress import ip_address

import pytest

from tests.datapath.bench import (
    CLIENTS,
    HOURS,
    MAX_FLOWS,
    TARGET_PORT,
    VIPS,
    backend_address,
    client,
)
from tests.datapath.frames import ACK, FIN, RST, SYN, Ends


def test_every_one_of_max_flows_fits_and_none_is_evicted(bench, delivery):
    bench.serve(backends=3, delivery=delivery)
    flows = [
        bench.flow(client(n // 8, 4 if n % 2 else 6), udp=n % 3 == 0).open()
        for n in range(MAX_FLOWS)
    ]
    assert bench.count("sessions").total() == MAX_FLOWS
    bench.sandbox.now += 60
    assert {bench.flow(client(n)).send(SYN) for n in range(500)} == {"dropped"}
    assert bench.drops() == {"table_full": 500}
    assert all(flow.works() for flow in flows)
    assert len({flow.seen for flow in flows}) == MAX_FLOWS

    flows[1].close()
    assert bench.flow().open().works()


def test_no_newcomer_is_refused_while_the_table_has_room(bench):
    """Many, since a flow whose probes all fall in one full bucket would be rare."""
    bench.serve()
    for n in range(MAX_FLOWS * 3 // 4):
        bench.flow(client(n)).open()
    syn = bytearray(bench.flow(client(0), 999).ends.frame(SYN))
    for n in range(200_000):
        syn[26:30] = (0x64400000 + n).to_bytes(4)  # the source; XDP checks no checksum
        bench.sandbox.xdp.run(bytes(syn))
    assert not bench.drops()
    assert bench.count("attempts").total() >= 200_000


def test_a_flood_makes_way_for_real_clients(bench, delivery, udp):
    bench.serve(backends=3, delivery=delivery, policy={"maxSessions": MAX_FLOWS})
    real = [bench.flow(client(n), udp=n % 2).open() for n in range(MAX_FLOWS // 2)]
    for n in range(10 * MAX_FLOWS):
        bench.sandbox.now += (n % 64 == 0) / 256
        bench.arrive(bench.flow(client(10_000 + n), 999, udp=udp).ends.frame(SYN))
        if n % 200 == 0:
            real.append(bench.flow(udp=udp).open())
    assert bench.count("sessions").total() == len(real)
    assert all(flow.works() for flow in real)


def half_close(flow):
    flow.open().send(FIN | ACK)


def forge_handshake(flow):
    flow.send(SYN)
    flow.send(ACK)


# What happens, whether by UDP, and the seconds for which the flow is surely kept and surely gone.
LIFETIMES = {
    "a lone SYN": (lambda flow: flow.send(SYN), False, 7, 10),
    "an unfinished handshake": (lambda f: (f.send(SYN), f.reply(SYN | ACK)), False, 7, 10),
    "a forged ACK": (forge_handshake, False, 20, 60),
    "a lone datagram": (lambda flow: flow.send(), True, 10, 20),
    "a UDP session": (lambda flow: flow.open(), True, 120, 130),
    "closed": (lambda flow: flow.open().close(), False, 5, 15),
    "reset by the client": (lambda flow: flow.open().send(RST), False, 5, 15),
    "reset by the backend": (lambda flow: flow.open().reply(RST), False, 5, 15),
    "half closed": (half_close, False, HOURS, 2 * HOURS),
    "established": (lambda flow: flow.open(), False, 24 * HOURS, 26 * HOURS),
}


@pytest.mark.parametrize("case", LIFETIMES)
def test_each_state_has_its_timeout(bench, attach, delivery, case):
    play, udp, kept, gone = LIFETIMES[case]
    bench.serve(delivery=delivery)
    play(bench.flow(udp=udp))
    bench.wait(kept)
    assert bench.totals.flows == 1
    bench.wait(gone - kept)
    assert bench.totals.flows == 0


def test_an_idle_session_keeps_its_backend_but_stops_counting(bench, attach, delivery, version):
    bench.serve(backends=2, delivery=delivery, policy={"maxSessions": 1})
    idler = bench.flow(CLIENTS[version]).open()
    bench.wait(300)
    assert not bench.count("sessions")
    for hour in range(24):
        bench.plan(draining=[1 + hour % 2])
        bench.flow(CLIENTS[version]).open().close()
        bench.wait(HOURS - 13)
    bench.plan()
    others = [bench.flow().open() for _ in range(2)]
    assert idler.works()
    assert bench.count("sessions") == Counter(each.backend for each in [idler, *others])


def test_retransmissions_to_a_vanished_client_do_not_keep_it_counted(bench):
    bench.serve()
    flow = bench.flow().open()
    for _ in range(10):
        bench.wait(30)
        assert flow.reply()
    assert not bench.count("sessions")


@pytest.mark.parametrize("talker", ["send", "reply"])
def test_either_end_keeps_a_udp_session_alive(bench, attach, delivery, talker):
    bench.serve(backends=2, delivery=delivery)
    flow = bench.flow(udp=True).open()
    seen = flow.seen
    for _ in range(40):  # long enough for its stamp to wrap
        bench.wait(119)
        getattr(flow, talker)()
        assert bench.count("sessions") == {flow.backend: 1}
    assert flow.works()
    assert flow.seen == seen
    assert bench.count("attempts").total() == 1


def test_sessions_outlast_a_daemon_that_never_sweeps(bench, attach):
    bench.serve(backends=2)
    flows = [bench.flow(client(n)).open() for n in range(MAX_FLOWS // 4)]
    for n in range(2 * MAX_FLOWS):
        bench.sandbox.now += 7
        bench.flow(client(n), 999).open().close()
    assert all(flow.works() for flow in flows)


def test_a_first_packet_alone_is_no_session(bench, attach, delivery, udp):
    bench.serve(delivery=delivery)
    flow = bench.flow(udp=udp)
    for _ in range(1 if udp else 3):
        flow.send(SYN)
        flow.reply(SYN | ACK)
    assert (bench.count("pending"), bench.count("sessions")) == ({1: 1}, {})
    flow.send()
    assert (bench.count("pending"), bench.count("sessions")) == ({}, {1: 1})


@pytest.mark.parametrize(
    "end",
    [lambda flow: flow.close(), lambda flow: flow.send(RST), lambda flow: flow.reply(RST)],
    ids=["closed", "reset by the client", "reset by the backend"],
)
def test_a_syn_on_a_closed_flows_ports_is_placed_afresh(bench, attach, delivery, end):
    bench.serve(backends=2, delivery=delivery)
    flow = bench.flow().open()
    first = flow.backend
    bench.plan(draining=[first])
    assert flow.send(SYN) == first, "an open flow must not be moved by a stray SYN"
    end(flow)
    assert flow.send() == first, "the last ACK"
    assert flow.open().backend == 3 - first
    assert bench.count("sessions") == {3 - first: 1}


def test_a_reset_that_the_backend_ignores_ends_nothing(bench, attach, delivery):
    bench.serve(delivery=delivery)
    flow = bench.flow().open()
    flow.send(RST)
    flow.reply()
    bench.wait(60)
    assert bench.count("sessions") == {1: 1}
    assert flow.works()


@pytest.mark.parametrize("fate", ["draining", "failed", "removed"])
def test_only_udp_leaves_a_backend_and_only_one_that_is_gone(bench, attach, delivery, udp, fate):
    bench.serve(delivery=delivery)
    flow = bench.flow(udp=udp).open()
    bench.serve({2: {}} if fate == "removed" else 2, delivery)
    if fate != "removed":
        bench.plan(**{fate: [1]})
    expected = 2 if udp and fate != "draining" else 1
    assert [flow.send(), flow.reply(), flow.send()] == [expected, True, expected]
    assert bench.count("sessions") == {expected: 1}
    assert bench.flow(udp=udp).open().backend == 2


def test_flows_that_differ_in_one_field_stay_apart(bench, attach, delivery):
    bench.serve(delivery=delivery, vips=[*VIPS.values(), "192.0.2.11", "2001:db9::10"])
    flows = []
    for source, other_vip in ((CLIENTS[4], "192.0.2.11"), (CLIENTS[6], "2001:db9::10")):
        for udp in (False, True):
            flows += [bench.flow(source, 5000, udp=udp) for _ in range(2)]
            flows[-1].ends = flows[-1].ends._replace(destination=other_vip)
    for flow in flows:
        flow.open()
    assert all(flow.works() for flow in flows)
    assert len({flow.seen for flow in flows}) == len(flows)


@pytest.mark.parametrize("first", ["direct", "balanced"])
def test_a_client_may_use_one_port_for_the_vip_and_for_the_backend(bench, version, udp, first):
    bench.serve(delivery="local")
    flow = bench.flow(CLIENTS[version], udp=udp)
    direct = flow.ends._replace(destination=backend_address(1, version), port=TARGET_PORT)
    if first == "balanced":
        flow.open()
    seen = Ends.of(bench.arrive(direct.frame(SYN)).frame)
    if first == "direct":
        assert seen == direct
        flow.open()
    assert seen != flow.seen
    assert Ends.of(bench.leave(seen.reversed().frame()).frame) == direct.reversed()
    assert flow.works()


def test_running_out_of_nat_ports_is_a_counted_refusal(bench, attach):
    bench.serve()
    bench.limit_nat_ports(64)
    flows = [bench.flow(client(n)).open() for n in range(300)]
    served = [flow for flow in flows if flow.backend == 1]
    assert len({flow.seen for flow in served}) == len(served) == 64
    assert bench.drops() == {"no_port": 300 - 64}
    assert all(flow.works() for flow in served)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"sessionAffinity": "ClientIP"},
        {"sessionAffinity": "ClientIP", "policy": {"sessionPorts": [80]}},
    ],
    ids=["plain", "affinity", "sessionPorts"],
)
def test_session_counts_stay_exact_over_churn(bench, attach, delivery, keys):
    ports = [{"port": 80, "endPort": 82, "protocol": each} for each in ("TCP", "UDP")]
    bench.serve(backends=4, delivery=delivery, ports=ports, **keys)
    chance, heard = random.Random(f"{attach}{delivery}{keys}"), {}

    def expected():
        active = [flow for flow, when in heard.items() if bench.sandbox.now - when < 100]
        if not keys:
            return Counter(flow.backend for flow in active)
        visits = Counter()
        for flow in active:
            visits[flow.ends.source, flow.backend] += "policy" in keys and flow.ends.port == 80
        sessions = Counter()
        for (_, backend), leaders in visits.items():
            sessions[backend] += max(leaders, 1)
        return sessions

    def new_flow():
        source = client(chance.randrange(6), chance.choice([4, 6]))
        return bench.flow(source, udp=chance.random() < 0.4, port=chance.randint(80, 82))

    for _ in range(800):
        roll, flow = chance.random(), chance.choice(list(heard) or [None])
        if roll < 0.35 or not flow:
            heard[new_flow().open()] = bench.sandbox.now
        elif roll < 0.45:
            new_flow().send(SYN)
        elif roll < 0.6:
            assert flow.works()
            heard[flow] = bench.sandbox.now
        elif roll < 0.65:
            bench.plan(draining=chance.sample([1, 2, 3, 4], 2))
        elif roll < 0.68:
            bench.wait(130)
            heard = {flow: when for flow, when in heard.items() if flow.ends.protocol == 6}
        elif roll < 0.71:
            bench.sandbox.sessions.evict_client("web", ip_address(flow.ends.source))
            heard = {f: when for f, when in heard.items() if f.ends.source != flow.ends.source}
        elif flow.ends.protocol == 6:
            chance.choice([flow.close, lambda f=flow: f.send(RST), lambda f=flow: f.reply(RST)])()
            del heard[flow]
        assert bench.count("sessions") == expected()
