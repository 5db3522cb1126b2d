"""What needs a distribution's kernel, with VLANs, bonds and cgroup v2: see scripts/test-kernel."""

import pytest

from dispatcher.lab import Cgroup, wait_for
from dispatcher.lab.cgroup import ROOT
from tests.datapath.rig import VIPS, Rig

pytestmark = pytest.mark.stock_kernel


def move_addresses(host, interface):
    host.ip(
        "address flush dev eth0 scope global",
        f"link set {interface} up",
        f"address add {host.address}/24 dev {interface}",
        f"address add {host.address6}/64 dev {interface} nodad",
    )


def assert_forwards(rig, interfaces):
    rig.client.route("192.0.2.0/24", "2001:db8::/64", via=rig.node)
    rig.run(interfaces=interfaces, maxFlows=1024)
    for backends in (rig.pods, rig.hosts):
        for session in rig.serve(backends).open_every_kind():
            assert session.echo(bytes(30_000)) == bytes(30_000)
    for vip in VIPS.values():
        rig.client.run(f"ping -c 1 -W 20 {vip}")
    with pytest.raises(ConnectionRefusedError):
        rig.serve([]).connect()


@pytest.mark.parametrize("interfaces", [["vlan5"], ["eth0", "vlan5"]], ids="+".join)
def test_a_vip_on_a_vlan(lab, attach, interfaces):
    """Every host is on the VLAN alone, so only the right tags get through."""
    rig = Rig(lab, attach, routed=False)
    for host in (rig.node, rig.client, *rig.hosts):
        host.ip("link add link eth0 name vlan5 type vlan id 5")
        move_addresses(host, "vlan5")
    assert_forwards(rig, interfaces)


def test_a_vip_on_a_bond(lab, attach):
    rig = Rig(lab, attach, routed=False)
    rig.node.ip(
        "link add bond0 type bond mode active-backup",
        "link set eth0 down",
        "link set eth0 master bond0",
    )
    move_addresses(rig.node, "bond0")
    assert_forwards(rig, ["bond0"])


def test_a_pod_at_its_cgroup_v2_limit_is_full(lab):
    (ROOT / "cgroup.subtree_control").write_text("+cpu +memory")  # of the virtual machine
    rig, cgroup = Rig(lab, "tc").run(maxFlows=1024), Cgroup(lab, "busy", cpu=0.1)
    rig.pods[0].spawn(["timeout", 120, "sh", "-c", "while :; do :; done"], cgroup=cgroup)
    served = rig.serve(rig.pods[:1])
    served.put([rig.backend(rig.pods[0], load={"cgroup": cgroup.path})])
    wait_for(lambda: rig.daemon.backends(served.name)["pod-1"]["load"].get("cpu", 0) > 0.85)
    served.wait_for("pod-1", state="full")
