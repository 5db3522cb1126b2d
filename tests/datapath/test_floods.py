"""Floods from forged sources, at ten times the size of the table."""

import itertools
from ipaddress import ip_address

import pytest

from dispatcher.lab import wait_for
from tests.datapath.frames import SYN, TCP, UDP, Ends
from tests.datapath.rig import VIPS, assert_unbroken, mac_of, wire_of

MAX_FLOWS = 1024
BATCH = 64  # fits a backend's socket buffer, so that only the balancer could lose a datagram
FORGED = {4: "100.64.0.0", 6: "fd00:64::"}

# As a CNI and kube-proxy leave a node.
MASQUERADE = """
table inet node {
    chain leaving {
        type nat hook postrouting priority srcnat
        oifname != "lo" masquerade fully-random
    }
    chain forwarding {
        type filter hook forward priority filter
        ct state invalid drop
    }
}
"""


@pytest.fixture(params=["plain", "masquerade"])
def firewall(rig, request):
    if request.param == "masquerade":
        rig.node.run("nft -f -", input=MASQUERADE)
        rig.node.sysctl("net.ipv4.conf.all.rp_filter", 1)
    yield
    rig.node.run("nft flush ruleset")
    rig.node.sysctl("net.ipv4.conf.all.rp_filter", 0)


def forged_frames(rig, served, protocol):
    rig.router.ip("route replace blackhole 100.64.0.0/10", "route replace blackhole fd00:64::/64")
    macs = mac_of(rig.node) + mac_of(rig.router)
    for number in itertools.count():
        version = 4 if number % 2 else 6
        source = str(ip_address(FORGED[version]) + number)
        yield Ends(source, 5000, VIPS[version], served.port, protocol).frame(SYN, macs)


def test_a_flood_breaks_no_session_and_keeps_no_client_out(rig, firewall, udp):
    services = [rig.serve(rig.pods[:1]), rig.serve(rig.hosts[:1])]
    floods = [forged_frames(rig, served, UDP if udp else TCP) for served in services]
    sessions = [session for served in services for session in served.open_every_kind()]
    wire, newcomers = wire_of(rig.router), []
    for batch in range(10 * MAX_FLOWS // BATCH):
        for frame in itertools.islice(floods[batch % 2], BATCH):
            wire.send(frame)
        assert_unbroken(sessions)
        if batch % 15 == 0:
            newcomers += services[batch % 2].open_every_kind()
    status = rig.status()
    assert status["flows"] + status["transientFlows"] >= MAX_FLOWS
    assert_unbroken(newcomers)
    counted = sum(rig.daemon.get(served.path)["sessions"] for served in services)
    assert counted == len(sessions + newcomers)


def test_a_full_table_refuses_and_counts(rig, delivery):
    real, flooded = (rig.serve([backend]) for backend in rig.of_kind(delivery))
    sessions, wire = real.open_every_kind(), wire_of(rig.router)
    before = rig.status()["drops"]["table_full"]
    for number, frame in zip(range(2 * MAX_FLOWS), forged_frames(rig, flooded, UDP), strict=False):
        wire.send(frame)
        wire.send(frame)  # confirms it
        if number % BATCH == 0:
            assert_unbroken(sessions)
    assert rig.status()["flows"] >= MAX_FLOWS
    assert rig.status()["drops"]["table_full"] >= before + MAX_FLOWS
    flooded.tell(*flooded.echoes, "override", drain=True, deadline=0.01)
    wait_for(lambda: not rig.daemon.get(flooded.path)["sessions"])
    assert_unbroken(sessions + real.open_every_kind())
