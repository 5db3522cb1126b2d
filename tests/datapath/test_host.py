"""Following the host as its neighbours, addresses, routes and interfaces change."""

import shlex

import pytest

from dispatcher.lab import Dispatcher, Lan, Session, wait_for
from tests.datapath.rig import UNCHECKED, VIPS, Rig, address_of, answer_to, assert_unbroken


def assert_resumes(sessions):
    for session in sessions:
        wait_for(lambda s=session: answer_to(s) == s.backend, "traffic to resume")


def test_neighbours_are_flushed(rig):
    sessions = rig.serve(rig.hosts).open_every_kind() + rig.serve(rig.pods).open_every_kind()
    for _ in range(3):
        rig.node.run("ip neighbour flush all")
        assert_unbroken(sessions)


def test_a_backends_mac_changes_unannounced(rig, version):
    [host, _] = rig.hosts
    served = rig.serve([host], policy=UNCHECKED)
    sessions = {each: served.open(each, udp=True) for each in VIPS}
    session = sessions.pop(version)
    host.ip(f"link set eth0 address 02:00:00:00:77:0{version}")
    # The kernel would take at least 20 s to doubt its entry.
    wait_for(lambda: answer_to(session) == host.name, "traffic to resume", timeout=10)
    assert_resumes(sessions.values())  # or the next test would meet the other family's old entry


def test_interfaces_come_and_go_while_they_are_being_read(rig):
    """As pods do. The kernel then marks a dump as inconsistent."""
    served = rig.serve(rig.hosts)
    session = served.connect()
    rig.node.ip(*(f"link add still{n} up type bridge" for n in range(40)))
    for _ in range(10):
        rig.node.ip(
            *(
                f"address {verb} 10.99.0.{n}/32 dev still{n % 40}"
                for verb in ("add", "del")
                for n in range(200)
            )
        )
        rig.node.ip(
            *(f"link add brief{n} group 7 type veth" for n in range(30)), "link del group 7"
        )
    rig.node.ip(*(f"link set still{n} group 7" for n in range(40)), "link del group 7")
    assert rig.status()["ready"]
    assert session.echo(b"old") == b"old"
    assert served.connect().echo(b"new") == b"new"


def test_the_nodes_own_mac_changes(rig):
    services = rig.serve(rig.hosts), rig.serve(rig.pods)
    sessions = [served.open(version, udp=True) for served in services for version in VIPS]
    rig.node.ip("link set eth0 address 02:00:00:00:77:11")
    for host in (rig.router, *rig.hosts):
        host.run("ip neighbour flush all")
    assert_resumes(sessions)
    assert services[0].open_every_kind()


def test_nat_takes_the_source_address_that_the_route_names(rig):
    [host, _] = rig.hosts
    served = rig.serve([host])
    before = served.open()
    rig.node.ip(
        "address add 198.18.0.12/24 dev eth0", f"route add {host.address} dev eth0 src 198.18.0.12"
    )
    wait_for(lambda: served.open().first.peer == "198.18.0.12", "the new source address")
    assert_unbroken([before])
    rig.node.ip("address delete 198.18.0.12/24 dev eth0")
    wait_for(lambda: answer_to(served.connect(udp=True)), "the first address again")
    assert_unbroken([before])


def test_a_route_to_a_backend_moves_to_a_gateway(rig, version):
    gateway = rig.lan.add_host(f"gateway-{version}", 60 + version, forwarding=True)
    counter = "table inet t { chain c { type filter hook forward priority 0; counter; }; }"
    gateway.run("nft -f -", input=counter)
    session = rig.serve(rig.hosts[:1], policy=UNCHECKED).open(version)
    destination = address_of(rig.hosts[0], version)
    rig.node.route(destination, via=gateway)

    def goes_through_gateway():
        assert_unbroken([session])
        return "packets 0 " not in gateway.run("nft list ruleset").stdout

    wait_for(goes_through_gateway)
    rig.node.ip(f"route delete {destination}")
    assert_unbroken([session])


def test_nat_needs_no_forwarding_and_pods_are_told_to_have_it(rig):
    services = rig.serve(rig.hosts), rig.serve(rig.pods)
    sessions = services[0].open_every_kind()
    settings = "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"
    for setting in settings:
        rig.node.sysctl(setting, 0)
    try:
        wait_for(lambda: {"IPv4 forwarding", "IPv6 forwarding"} <= rig.status()["problems"].keys())
        other = rig.outside.add_host("other", 60)  # whose route has not been looked up yet
        other.ip("route add default via 198.51.100.1", "route add default via fd00:100::1")
        for vip in VIPS.values():
            assert Session(other, vip, services[0].port).who().name in services[0].echoes
        assert_unbroken(sessions)
    finally:
        for setting in settings:
            rig.node.sysctl(setting, 1)
    assert not rig.status()["problems"]


def test_an_uplink_appears_later_and_is_made_again(rig):
    """Its clients reach backends behind the first uplink."""
    services = rig.serve(rig.hosts), rig.serve(rig.pods)
    rig.configure(interfaces=["eth0", "eth1"])
    wait_for(lambda: "interface eth1" in rig.status()["problems"])
    lan = Lan(rig.lab, "cameras", "198.19.0.0/24", "fd00:19::/64")
    camera = lan.add_host("camera", 2)
    for number in (11, 12):
        gateways = lan.plug(rig.node, number, interface="eth1", xdp=rig.attach == "xdp")
        camera.ip(*(f"route replace default via {each}" for each in gateways))
        wait_for(lambda: [each["mode"] for each in rig.status()["attachments"]] == [rig.attach] * 2)
        for served in services:
            for vip in VIPS.values():
                session = Session(camera, vip, served.port)
                assert session.echo(bytes(100_000)) == bytes(100_000)
        rig.node.ip("link delete eth1")
        wait_for(lambda: len(rig.status()["attachments"]) == 1)
    rig.configure(interfaces=["eth0"])
    wait_for(lambda: not rig.status()["problems"])


def test_a_jumbo_mtu_that_xdp_refuses_falls_to_tc(lab):
    rig = Rig(lab, "xdp", mtu=9000).run(maxFlows=1024)
    [attachment] = rig.status()["attachments"]
    assert attachment["mode"] == "tc"
    assert "MTU" in attachment["reason"]
    for session in rig.serve(rig.backends).open_every_kind():
        assert session.echo(bytes(8900)) == bytes(8900)


# The capability lets nobody read a checkout that is private to root.
AS_NOBODY = "setpriv --reuid 65534 --inh-caps +dac_override --ambient-caps +dac_override"
WITHOUT_BCC = (
    """unshare --mount sh -c 'mount -t tmpfs none $0; "$@"' /usr/lib/python3/dist-packages"""
)


@pytest.mark.parametrize(
    ("wrapper", "options", "advice"),
    [
        (AS_NOBODY, "", "sudo"),
        ("", "--pin-dir {}", "mount -t bpf"),
        (WITHOUT_BCC, "", "python3-bpfcc"),
    ],
    ids=["root", "bpffs", "bcc"],
)
def test_what_the_host_lacks_is_named(site, tmp_path, wrapper, options, advice):
    daemon = Dispatcher(site.node, site.config(), options=options.format(tmp_path))
    site.lab.directory.chmod(0o755)
    command = [*shlex.split(wrapper), daemon.executable, "run", *daemon.options]
    done = site.node.run(command, env=daemon.env, check=False)
    assert done.returncode
    assert advice in done.stderr
    assert "Traceback" not in done.stderr
