"""Sessions whose backend is on a peer, and what the nodes share."""

import contextlib
import json
import re
import socket
import struct
from collections import Counter
from functools import partial

import pytest
from scapy.layers.inet import IP, UDP

from dispatcher.datapath.maps import Maps
from dispatcher.lab import Echo, Session, wait_for
from tests.pool.pools import Rig, ask, key_of, mac_of

IP_MTU_DISCOVER, IP_PMTUDISC_DONT, IP_MTU, IPV6_MTU = 10, 0, 14, 24


@pytest.fixture(scope="module")
def pool(module_lab):
    return Rig(module_lab, pods=2).start()


def serve(pool, *, attach="xdp", handoff="auto", **keys):
    pool.configure(pool.service(**keys), attach=attach, pool={"handoff": handoff})
    way, daemon = "tunnel" if handoff == "tunnel" else "mac", pool.daemons["node-1"]
    wait_for(lambda: {each["handoff"] for each in daemon.get("/v1/peers")} == {None, way})
    pool.wait_for_backends()


@pytest.mark.parametrize("handoff", ["auto", "tunnel"])
def test_a_peers_backend_sees_the_client_and_replies_past_the_entry(pool, attach, handoff):
    serve(pool, attach=attach, handoff=handoff)
    sessions = pool.open_everywhere(pool.entries["node-1"])
    assert {answer.peer for answer in sessions.values()} == set(pool.site.client.addresses)

    remote = [each for each, answer in sessions.items() if pool.holder(answer) != "node-1"]
    with pool.dropping(sender="node-1", rule="meta l4proto {tcp, udp} th sport 7000"):
        for session in remote:
            data = b"x" * (1200 if key_of(session)[1] == "UDP" else 50_000)
            assert session.echo(data) == data


@pytest.mark.parametrize("handoff", ["auto", "tunnel"])
def test_a_full_size_datagram_arrives_or_icmp_gives_the_usable_mtu(pool, handoff):
    """cilium#32601"""
    serve(pool, handoff=handoff, backends=pool.pods("node-2"))
    vip, vip6 = pool.entries["node-1"]
    for address, headers, option in (
        (vip, 28, (socket.IPPROTO_IP, IP_MTU)),
        (vip6, 48, (socket.IPPROTO_IPV6, IPV6_MTU)),
    ):
        pool.site.client.ip("route flush cache")
        pool.site.client.run("ip -6 route flush cache")
        session, _ = pool.open(address, udp=True)
        full = b"x" * (1500 - headers)
        if handoff == "tunnel":
            with pytest.raises(OSError, match="Message too long"):
                session.echo(full)
            session.echo(b"the route is looked up again")
            assert session.socket.getsockopt(*option) == 1450
        assert session.echo(full) == full  # in fragments, if it must be

    pool.site.client.ip("route flush cache")
    session, _ = pool.open(vip, udp=True)
    session.socket.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT)
    assert session.echo(b"x" * 1472) == b"x" * 1472
    assert session.echo(b"x" * 9000) == b"x" * 9000


def test_nodes_that_disagree_pass_nothing_round(pool):
    pod = pool.site.pods[-1]
    for name, other in (("node-1", "node-2"), ("node-2", "node-1")):
        backends = [pool.site.backend(pod, node=other, name="disputed")]
        pool.configure(pool.service(backends=backends), only=[name])

    def is_refused_by_the_second():
        before = pool.drops("node-2", "no_backend")
        with pytest.raises(ConnectionRefusedError):
            pool.site.connect(pool.entries["node-1"][0])
        return pool.drops("node-2", "no_backend") == before + 1

    wait_for(is_refused_by_the_second)
    counter = r'^headroom_backend_packets_total{.*"disputed"} (\S+)'
    metrics = pool.daemons["node-2"].api.get("/metrics").text
    assert re.findall(counter, metrics, re.MULTILINE) == ["0.0"]


def test_imitating_a_hand_off_is_no_way_round_source_ranges(pool, attach):
    serve(pool, attach=attach, sourceRanges=[f"{pool.site.client.address}/32"])
    vip, before = pool.entries["node-1"][0], pool.drops("node-1", "source_denied")
    frame = mac_of(pool.nodes["node-1"]) + bytes.fromhex("024852000001 0800")
    frame += bytes(IP(src=pool.observer.address, dst=vip) / UDP(sport=5, dport=7000) / b"who?\n")
    pool.observer.socket(socket.AF_PACKET, socket.SOCK_RAW).sendto(frame, ("eth0", 0))

    wait_for(lambda: pool.drops("node-1", "source_denied") == before + 1)
    assert (vip, "UDP", 5) not in pool.flows("node-1")
    assert pool.open(vip)


def test_imitating_the_tunnel_is_no_way_round_source_ranges(pool):
    client, vip = pool.site.client, pool.entries["node-1"][0]
    serve(pool, handoff="tunnel", sourceRanges=[f"{client.address}/32"])
    sender = pool.observer.socket(kind=socket.SOCK_DGRAM)
    token = bytes(Maps(pool.daemons["node-1"].pin_dir / "maps").settings.share()[0].tunnel_token)

    def send(destination, source, port):
        inner = IP(src=source, dst=vip) / UDP(sport=port, dport=7000) / b"who?\n"
        frame = destination + bytes.fromhex("024852000001 0800") + bytes(inner)
        sender.sendto(struct.pack("!II", 8 << 24, 1 << 8) + frame, (pool.peers["node-1"], 7953))

    for reason, destination, source in (
        ("bad_tunnel", mac_of(pool.nodes["node-1"]), client.address),
        ("source_denied", token, pool.observer.address),
    ):
        before = pool.drops("node-1", reason)
        send(destination, source, 6)
        wait_for(lambda: pool.drops("node-1", reason) == before + 1, reason)  # noqa: B023
    assert (vip, "UDP", 6) not in pool.flows("node-1")

    send(token, client.address, 7)  # so the frames above were sound
    wait_for(lambda: (vip, "UDP", 7) in pool.flows("node-1"))


def test_nodes_that_place_sessions_at_once_do_not_herd(pool):
    """k8s#79213: all three see the same idle backend, and must not all fill it."""
    pool.configure(pool.service("herd", policy={"algorithm": "LeastSessions"}))
    pool.wait_for_backends("herd")
    vips = [vip for vip, _ in pool.entries.values()]

    def burst():
        with contextlib.ExitStack() as sessions:
            opened = [sessions.enter_context(pool.site.connect(vip)) for vip in vips * 30]
            return Counter(session.who().name for session in opened)

    def is_even():
        # A node that other work fills for a moment is rightly passed over, so this may retry.
        views = [daemon.backends("herd").values() for daemon in pool.daemons.values()]
        if any(each["sessions"] for view in views for each in view):
            return False
        placed = burst()
        return len(placed) == 6 and max(placed.values()) - min(placed.values()) <= 4

    wait_for(is_even, "90 sessions to spread over 6 backends", timeout=60)


def test_max_sessions_holds_for_the_whole_pool(pool):
    pool.configure(pool.service("capped", policy={"maxSessions": 2}))
    pool.wait_for_backends("capped")
    held = []

    def is_filled():
        for vip, _ in pool.entries.values():
            with contextlib.suppress(ConnectionError):
                held.append(pool.open(vip))
        return len(held) >= 12

    wait_for(is_filled)
    assert set(Counter(answer.name for _, answer in held).values()) == {2}
    for vip, _ in pool.entries.values():
        with pytest.raises(ConnectionError):
            pool.open(vip)


def test_a_placement_over_rest_counts_on_every_node(pool):
    pool.configure(pool.service("pulled", backends=pool.pods("node-2")[:1]))
    pool.wait_for_backends("pulled")

    def counts_on(name):
        pool.daemons["node-1"].request("POST", "/v1/services/pulled/placements")
        return pool.daemons[name].backends("pulled")["pod-3"]["sessions"]

    for name in ("node-2", "node-3"):
        wait_for(partial(counts_on, name), f"{name} to count it")


def test_hash_sends_a_client_the_same_way_through_any_node(pool):
    serve(pool, policy={"algorithm": "Hash"})
    ports = iter(range(20000, 30000))

    def agree():
        choices = set()
        for _ in range(12):
            source = pool.site.client.address, next(ports)
            names = set()
            for vip, _ in pool.entries.values():
                with pool.site.connect(vip, udp=True, source=source) as session:
                    names.add(session.who().name)
            choices.add(frozenset(names))
        return len(choices) > 2 and all(len(names) == 1 for names in choices)

    wait_for(agree, "three nodes to choose alike, once none is late with a report")


def test_a_peers_load_and_health_are_shared(pool):
    serve(pool, policy={"algorithm": "Balance"})
    entry, path = pool.daemons["node-1"], "/v1/services/echo/backends/pod-3/load"
    pool.daemons["node-2"].put(path, {"gpu": 1})
    wait_for(lambda: entry.backends("echo")["pod-3"]["state"] == "full")
    assert "push its load to that node" in entry.api.put(path, json={"gpu": 0}).text

    serve(pool)
    pod = pool.site.pods[3]
    pool.servers[pod.name].close()
    try:
        wait_for(lambda: entry.backends("echo")[pod.name]["health"] == "failing")
        assert pod.name not in {pool.open(pool.entries["node-1"][0])[1].name for _ in range(30)}
    finally:
        pool.servers[pod.name] = Echo(pod, 7000)


def test_an_override_set_on_one_node_holds_on_all(pool):
    serve(pool)

    def drained():
        return [daemon.backends("echo")["pod-5"]["state"] for daemon in pool.daemons.values()]

    pool.daemons["node-1"].cli("drain echo pod-5")
    wait_for(lambda: drained() == ["draining"] * 3)
    for vip, _ in pool.entries.values():
        assert "pod-5" not in {pool.open(vip)[1].name for _ in range(20)}
    pool.daemons["node-2"].request("DELETE", "/v1/services/echo/backends/pod-5/override")
    wait_for(lambda: "draining" not in drained())


def test_an_eviction_on_any_node_ends_the_session(pool):
    serve(pool, backends=pool.pods("node-2"))
    session = Session(pool.observer, pool.vips[0], 7000)
    session.who()
    pool.wait_until_known([session])

    eviction = {"client": pool.observer.address}
    reply = pool.daemons["node-3"].request("POST", "/v1/services/echo/evictions", eviction)
    assert reply["flows"] == 1
    with pytest.raises(ConnectionError):
        wait_for(lambda: not ask(session))


def test_status_flows_and_metrics_show_the_pool(pool):
    serve(pool, backends=pool.pods("node-2"))
    daemon, owner = pool.daemons["node-1"], pool.owner()
    session, answer = pool.open(pool.entries["node-1"][0])

    status = daemon.cli("status").stdout
    assert re.search(r"node-2 +198.18.0.12 +(alive|silent) +\d\.\ds ago +mac", status)
    assert re.search(rf"{owner} +198.* 198.18.0.200", status)
    assert len(json.loads(daemon.cli("status --json").stdout)["peers"]) == 3
    assert re.search(rf":{answer.peer_port} .* on node-2 ", daemon.cli("flows --limit 0").stdout)
    assert 'headroom_peer_up{peer="node-3"} 1.0' in daemon.api.get("/metrics").text
    assert 'vip_owned{vip="198.18.0.200"} 1.0' in pool.daemons[owner].api.get("/metrics").text

    key = key_of(session)
    session.close()
    wait_for(lambda: not any(key in pool.flows(name) for name in pool.daemons), "all to forget it")
