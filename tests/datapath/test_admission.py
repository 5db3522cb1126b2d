"""Who gets a session, and where: caps, rules, affinity and shares, in the sandbox."""

import random
from collections import Counter
from ipaddress import ip_address, ip_network

import numpy as np
import pytest

from tests.datapath.bench import CLIENTS, HOURS
from tests.datapath.frames import SYN

STICKY = {"sessionAffinity": "ClientIP"}


def burst(bench, size):
    """Every SYN arrives before any ACK. Returns how the SYNs were met."""
    flows = [bench.flow(f"100.64.0.{n}") for n in range(size)]
    answers = [flow.send(SYN) for flow in flows]
    for flow in flows:
        if flow.seen:
            flow.send()
    return Counter(answers)


def test_a_burst_is_spread_by_its_own_debits(bench, attach):
    bench.serve(backends=4)
    assert burst(bench, 40) == bench.count("sessions") == dict.fromkeys([1, 2, 3, 4], 10)


@pytest.mark.parametrize("when_full", ["Spread", "Reject", "Wait"])
def test_max_sessions_holds_in_a_burst(bench, attach, delivery, when_full):
    bench.serve(3, delivery, policy={"maxSessions": 5, "whenFull": when_full})
    burst(bench, 60)
    assert bench.count("sessions") == {1: 5, 2: 5, 3: 5}
    assert bench.drops() == {"no_room": 45}
    assert bench.flow().send(SYN) == ("dropped" if when_full == "Wait" else "refused")


@pytest.mark.parametrize(
    ("when_full", "each", "next_one"),
    [("Spread", 20, (1, 2, 3)), ("Reject", 5, ["refused"]), ("Wait", 5, ["dropped"])],
)
def test_when_full_holds_in_a_burst(bench, attach, when_full, each, next_one):
    bench.serve(3, policy={"whenFull": when_full})
    bench.plan(capacity=5)
    burst(bench, 60)
    assert bench.count("sessions") == dict.fromkeys([1, 2, 3], each)
    assert bench.flow().send(SYN) in next_one


@pytest.mark.parametrize("when_full", ["Reject", "Wait"])
def test_flows_that_are_never_confirmed_do_not_close_a_service(bench, udp, when_full):
    bench.serve(2, policy={"maxSessions": 3, "whenFull": when_full})
    for _ in range(200):
        bench.sandbox.now += 0.01
        bench.flow(udp=udp).send(SYN)
    assert all(bench.flow(udp=udp).open().works() for _ in range(6))


def test_a_backend_with_room_is_found_among_hundreds(bench):
    bench.serve(backends=250, policy={"maxSessions": 1})
    assert {bench.flow().open().backend for _ in range(250)} == set(range(1, 251))
    assert bench.flow().send(SYN) == "refused"


@pytest.mark.parametrize("algorithm", ["Hash", "Random", "RoundRobin"])
def test_sessions_follow_the_tables_weights(bench, algorithm):
    bench.serve(backends=2, policy={"algorithm": algorithm})
    bench.plan(table=np.resize([bench.rows[1]] + [bench.rows[2]] * 10, 4093).astype(np.uint16))
    frame, light, total = bytearray(bench.flow().ends.frame(SYN)), 0, 12_000
    for n in range(total):  # one client's ports in order: the hardest case for a hash
        bench.sandbox.now += 1 / 64
        frame[34:36] = (1024 + n).to_bytes(2)
        light += bench.arrive(bytes(frame)).frame[33] == 1
    assert light / total == pytest.approx(1 / 11, abs=0.01)


def test_rules_and_source_ranges_match_a_plain_model(bench, attach):
    chance = random.Random(attach)

    def address():
        """From a small space, so that prefixes nest."""
        base = ip_address(chance.choice(["100.64.0.0", "fd00:64::"]))
        return base + chance.randrange(64)

    def networks(most):
        starts = [address() for _ in range(chance.randint(0, most))]
        lengths = [
            chance.choice([0, *range(each.max_prefixlen - 6, each.max_prefixlen + 1)])
            for each in starts
        ]
        return [ip_network(each, strict=False) for each in zip(starts, lengths, strict=True)]

    def covers(ranges, source):
        return not ranges or any(source in each for each in ranges)

    def model(allowed, rules, source, port):
        if not covers(allowed, source):
            return ["dropped"]
        for sources, ports, zone in rules:
            if covers(sources, source) and port in (ports or [port]):
                return [zone] if zone <= 3 else ["refused"]
        return [1, 2, 3]

    for _ in range(40):
        allowed = networks(4)
        rules = [
            (networks(3), chance.sample(range(80, 84), chance.randint(0, 2)), chance.randint(1, 4))
            for _ in range(chance.randint(0, 4))
        ]
        specs = [
            {"match": {"sources": sources, "ports": ports}, "backends": {"zone": str(zone)}}
            for sources, ports, zone in rules
        ]
        bench.serve(
            {n: {"labels": {"zone": str(n)}} for n in (1, 2, 3)},
            ports=[{"port": 80, "endPort": 83}],
            sourceRanges=allowed,
            policy={"rules": specs},
        )
        for _ in range(40):
            source, port = address(), chance.randint(80, 83)
            answer = bench.flow(str(source), port=port).send(SYN)
            assert answer in model(allowed, rules, source, port), (allowed, rules, source, port)
    assert bench.drops().keys() == {"source_denied", "no_backend"}


class TestAffinity:
    def test_all_flows_of_a_client_are_one_session(self, bench, attach, delivery, version):
        bench.serve(4, delivery, **STICKY, policy={"maxSessions": 1})
        flows = [bench.flow(CLIENTS[version], udp=n % 2) for n in range(8)]
        [backend] = {flow.send(SYN) for flow in flows}
        assert {flow.send() for flow in flows} == {backend}
        assert bench.count("sessions") == {backend: 1}
        assert bench.flow("100.64.0.1").open().backend != backend

    def test_it_lasts_for_its_timeout(self, bench):
        bench.serve(1, **STICKY, affinityTimeout="1h")
        bench.flow().open().close()
        bench.serve(2, **STICKY, affinityTimeout="1h")
        others = iter(range(3))
        for silence, backend in ((HOURS - 60, 1), (HOURS - 60, 1), (HOURS + 60, 2)):
            bench.wait(silence)
            bench.plan(draining=[2])
            bench.flow(f"100.64.0.{next(others)}").open()  # makes the first the worse choice
            bench.plan()
            flow = bench.flow().open()
            assert flow.backend == backend
            flow.close()

    @pytest.mark.parametrize("gap", [1, 600])
    def test_it_holds_for_a_client_of_lone_datagrams(self, bench, gap):
        bench.serve(8, **STICKY)
        backends = set()
        for _ in range(60):
            query = bench.flow(udp=True)
            backends.add(query.send())
            assert query.reply()
            bench.wait(gap)
        assert len(backends) == 1

    def test_a_session_in_progress_stays_on_a_draining_backend(self, bench):
        bench.serve(2, **STICKY)
        first = bench.flow().open()
        bench.plan(draining=[first.backend])
        second = bench.flow().open()
        assert second.backend == first.backend
        first.close()
        second.close()
        assert bench.flow().open().backend != first.backend

    def test_a_client_leaves_a_failed_backend_for_good(self, bench):
        bench.serve(2, **STICKY)
        first = bench.flow().open().backend
        bench.plan(failed=[first])
        assert bench.flow().open().backend != first
        bench.plan()
        assert bench.flow().open().backend != first

    def test_cameras_behind_one_address_are_spread_with_their_media(self, bench):
        ports = [{"port": 554}, {"port": 5000, "protocol": "UDP"}]
        bench.serve(3, **STICKY, ports=ports, policy={"sessionPorts": [554]})
        for _ in range(6):
            control = bench.flow(port=554).open()
            assert bench.flow(port=5000, udp=True).open().backend == control.backend
        assert bench.count("sessions") == {1: 2, 2: 2, 3: 2}

    def test_a_flood_of_newcomers_moves_no_client(self, bench):
        bench.serve(8, **STICKY)
        clients = {f"100.64.0.{n}": None for n in range(20)}
        for source in clients:
            flow = bench.flow(source).open()
            clients[source] = flow.backend
            flow.close()
        frame = bytearray(bench.flow().ends.frame(SYN))
        for n in range(2 * bench.sandbox.maps.newcomers.capacity):
            frame[28:30] = n.to_bytes(2)
            bench.sandbox.xdp.run(bytes(frame))
        bench.wait(20)
        assert {source: bench.flow(source).open().backend for source in clients} == clients
