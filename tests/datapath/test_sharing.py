"""Sharing an interface with other programs, and leaving it as it was found."""

import os
import shutil
import signal

import pytest

from dispatcher.lab import Session, wait_for
from tests.datapath.rig import TC, XDP, XDP_PASS, Rig, assert_unbroken, link_of, other_program

TC_OK, TC_SHOT = 0, 2


def attachment(rig):
    [only] = rig.status()["attachments"]
    return only


def filters(host):
    return [host.run(f"tc filter show dev eth0 {side}").stdout for side in ("ingress", "egress")]


def survey(host):
    commands = (
        "ip -details link",
        "ip address",
        "ip route show table all",
        "ip -6 route show table all",
        "ip rule",
        "tc qdisc",
        "nft list ruleset",
        "ethtool -k eth0",
        r"sysctl -ar 'net\.ipv.\.(conf|ip_)'",
    )
    return [host.run(command).stdout for command in commands] + filters(host)


def test_programs_that_another_tool_removes_are_attached_again(rig):
    sessions = [rig.serve(rig.of_kind(kind)).open() for kind in ("local", "nat")]
    # A segment that comes while no program is there meets the kernel, which resets its sender.
    wait_for(lambda: not any("unacked" in host.run("ss -Hti").stdout for host in rig.backends))
    rig.node.run("tc qdisc delete dev eth0 clsact")
    wait_for(lambda: "tc programs were removed" in rig.daemon.log)
    if rig.attach == "xdp":
        rig.node.ip("link set eth0 xdp off")
        wait_for(lambda: "XDP program was removed" in rig.daemon.log)
    assert_unbroken(sessions)


def test_a_later_filter_sees_what_is_not_ours(rig):
    served = rig.serve(rig.hosts)
    served.open_every_kind()
    program = other_program(rig.lab, TC, TC_SHOT)
    where = "dev eth0 ingress priority 100 protocol ip"
    rig.node.run(f"tc filter add {where} bpf direct-action object-pinned {program}")
    try:
        assert served.open().backend in served.echoes
        with pytest.raises(TimeoutError):
            Session(rig.client, rig.node.address, 9, timeout=0.2)
    finally:
        rig.node.run(f"tc filter delete {where}")


def test_others_programs_are_never_replaced_and_outlast_detach(lab):
    rig = Rig(lab, "xdp")
    rig.node.ip(f"link set eth0 xdpdrv pinned {other_program(lab, XDP, XDP_PASS)}")
    rig.node.run("tc qdisc add dev eth0 clsact")
    accepting = f"bpf direct-action object-pinned {other_program(lab, TC, TC_OK)}"
    rig.node.run(f"tc filter add dev eth0 ingress priority 1 {accepting}")
    rig.node.run(f"tc filter add dev eth0 egress priority 1 protocol arp {accepting}")
    theirs, found = link_of(rig.node)["xdp"], filters(rig.node)

    rig.run(maxFlows=1024)
    assert attachment(rig)["mode"] == "tc"
    assert "another XDP program" in attachment(rig)["reason"]
    for kind in ("local", "nat"):
        rig.serve(rig.of_kind(kind)).open_every_kind()
    rig.daemon.stop()
    rig.daemon.cli("detach")
    assert (link_of(rig.node)["xdp"], filters(rig.node)) == (theirs, found)


def test_an_ingress_qdisc_in_the_way_is_reported(rig):
    """It has no egress side, so local backends' replies would go out untranslated."""
    daemon = rig.daemon.process
    daemon.send_signal(signal.SIGSTOP)  # or it might put clsact back between the two commands
    try:
        os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
        rig.node.run("tc qdisc delete dev eth0 clsact")
        rig.node.run("tc qdisc add dev eth0 ingress")
    finally:
        daemon.send_signal(signal.SIGCONT)
    try:
        wait_for(lambda: "ingress qdisc" in rig.status()["problems"].get("interface eth0", ""))
        # Each new try, once a second, has a filter there for a moment.
        wait_for(lambda: filters(rig.node) == ["", ""], "no filter to be left")
    finally:
        rig.node.run("tc qdisc delete dev eth0 ingress")
    wait_for(lambda: attachment(rig)["mode"] == rig.attach)


def test_a_node_from_first_start_to_reboot_to_detach(lab):
    rig = Rig(lab, "xdp")
    wait_for(lambda: "tentative" not in rig.node.run("ip address").stdout)
    found = survey(rig.node)
    rig.run(maxFlows=1024)
    served = rig.serve(rig.backends)
    for name in ("pod-1", "pod-2", "host-1"):
        served.tell(name, "override", drain=True)
    session = served.open()
    for asked, mode in (("auto", "tc"), ("xdp", "xdp")):  # a veth takes XDP only when told to
        rig.configure(attach=asked)
        wait_for(lambda mode=mode: attachment(rig)["mode"] == mode)
        assert ("xdp" in link_of(rig.node)) == (mode == "xdp")
        assert_unbroken([session])

    rig.daemon.kill()
    rig.node.ip("link set eth0 xdp off")
    rig.node.run("tc qdisc delete dev eth0 clsact")
    shutil.rmtree(rig.daemon.pin_dir)
    rig.daemon.start()
    wait_for(lambda: served.states() == {"draining", "ready"})
    assert {each.backend for each in served.open_every_kind()} == {"host-2"}

    rig.daemon.kill()
    rig.daemon.cli("detach")
    assert survey(rig.node) == found
    assert not rig.daemon.pin_dir.exists()
