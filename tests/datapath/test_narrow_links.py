"""Full NAT between links of different MTUs, for senders that leave fragmenting to routers."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.lab import Lan, Session
from tests.datapath.rig import PATIENCE, VIPS, Rig

IP_MTU_DISCOVER, IP_PMTUDISC_DONT = 10, 0
NARROW = 1280


@pytest.fixture(scope="module")
def shared_rig(rig_lab):
    """In tc the wide side has jumbo frames, and its senders leave their checksums unfinished."""
    rig = Rig(rig_lab, rig_lab.attach, pods=0, mtu=1500 if rig_lab.attach == "xdp" else 9000)
    lan = Lan(rig_lab, "narrow", "203.0.113.0/24", "fd00:113::/64", mtu=NARROW)
    gateway, _ = lan.plug(rig.node, 1, interface="eth1", xdp=rig.attach == "xdp")
    rig.take_xdp_frames(lan)
    rig.narrow = lan.add_host("narrow-host", 2)
    rig.narrow.ip(f"route add default via {gateway}")
    return rig.run(maxFlows=1024, interfaces=["eth0", "eth1"])


@pytest.mark.parametrize("direction", ["request", "reply"])
def test_datagrams_too_big_for_the_next_link_arrive_whole(rig, direction):
    client, backend = (
        (rig.client, rig.narrow) if direction == "request" else (rig.narrow, rig.hosts[0])
    )
    served = rig.serve([backend], echo=False)
    server = served.listen(backend, 4, udp=True)
    caller = Session(client, VIPS[4], served.port, udp=True, timeout=PATIENCE).socket
    if direction == "reply":
        caller.send(b"hello")
        server.connect(server.recvfrom(9)[1])
    sender, receiver = (caller, server) if direction == "request" else (server, caller)
    sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT)

    chance, fitting = random.Random(0), NARROW - 28
    edges = [fitting + 1, fitting, 1472, 1473, 8971, 8972, 8973, 65507]
    for size in edges + chance.sample(range(fitting, 20_000), 50):
        sender.send(data := chance.randbytes(size))
        assert receiver.recv(1 << 16) == data
    assert not rig.status()["drops"]["too_big"]


def test_each_segments_fragments_stay_together_in_a_burst(rig):
    """Linux gives up on a packet whose fragments have 64 others between them."""
    # Or the segments would come merged, and be answered with ICMP.
    rig.client.run("ethtool -K eth0 tx off")
    rig.node.run("ethtool -K eth0 gro off")
    rig.narrow.ip("route replace 203.0.113.0/24 dev eth0 advmss 1460")
    client, server = rig.serve([rig.narrow], echo=False).pair(rig.narrow, 4)
    client.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DONT)
    before, data = reassemblies(rig.narrow), random.Random(1).randbytes(8 << 20)
    with ThreadPoolExecutor() as pool, server.makefile("rb") as stream:
        pool.submit(client.sendall, data)
        assert stream.read(len(data)) == data
    after = reassemblies(rig.narrow)
    assert after["ReasmOKs"] - before["ReasmOKs"] > 5000
    # A busy machine may part one pair. Fragments that queue behind their burst lose 90 or more.
    assert after["ReasmFails"] - before["ReasmFails"] < 15


def reassemblies(host):
    names, numbers, *_ = (
        line.split()[1:] for line in host.run("cat /proc/net/snmp").stdout.splitlines()
    )
    return dict(zip(names, map(int, numbers), strict=True))
