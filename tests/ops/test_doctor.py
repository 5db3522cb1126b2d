"""`headroom doctor` in hosts that have real faults, and on files that stand for other kernels."""

import asyncio
import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

from dispatcher.doctor import CHECKS, Case, gpus, network, system
from dispatcher.lab import Dispatcher, Site, wait_for
from dispatcher.load.host import Host as Roots
from dispatcher.model.config import NodeSettings
from dispatcher.model.status import PeerStatus
from tests.load import fake_nvml

KEY = "0123456789abcdef0123456789abcdef"


def complaints(findings):
    found = [each for each in findings if each.level != "ok"]
    assert all(each.remedy for each in found)
    return found


def examined(host, check, **settings):
    case = Case(
        settings=NodeSettings(**{"interfaces": ["eth0"], **settings}),
        pin_dir=host.lab.bpffs / "pins",
        state_dir=host.lab.directory / "state",
    )
    with host.enter():
        case.links = asyncio.run(network.find_uplinks(case))
        return complaints(CHECKS[check](case))


def follow(host, finding):
    """Run the remedy's command."""
    host.run(re.search("run `(.+?)`", finding.remedy)[1])


def snapshot(daemon):
    commands = ["ip -d link", "ip route show table all", "tc qdisc", "ethtool -k eth0"]
    outputs = [daemon.host.run(each).stdout for each in commands]
    return outputs, sorted(daemon.directory.rglob("*")), sorted(daemon.host.lab.bpffs.rglob("*"))


@pytest.fixture
def node(lab):
    return Site(lab, pods=0, attach="tc").node


def test_it_passes_a_sound_host_with_no_daemon_and_changes_nothing(lab):
    site = Site(lab, attach="auto")
    idle = Dispatcher(site.node, site.config(site.service()))
    before = snapshot(idle)
    findings = json.loads(idle.cli(f"doctor --json --config {idle.config_file}").stdout)
    assert snapshot(idle) == before
    levels = {each["check"]: each["level"] for each in findings}
    ours = "kernel bcc bpffs uplinks xdp offloads forwarding conntrack rivals peers daemon"
    assert {levels[check] for check in ours.split()} == {"ok"}
    assert {"options", "disk", "gpus"} < levels.keys()

    done = idle.cli(f"doctor --pin-dir {idle.directory}", check=False)
    assert done.returncode == 1
    assert re.search(r"failure +bpffs .*\n +To mend it, run `mount -t bpf", done.stdout)


def test_it_hears_a_running_daemon_and_spots_a_rival_xdp_program(site, daemon):
    daemon.config_file.write_text("services: [")
    wait_for(lambda: daemon.get("/v1/node")["problems"])
    report = daemon.cli("doctor").stdout
    assert re.search(r"ok +xdp +eth0 runs in xdp", report)
    assert re.search(r"ok +rivals", report)
    assert re.search(r"warning +daemon +.*headroom.yaml", report)

    host = site.hosts[0]
    [stage, *_] = json.loads(
        host.run(f"bpftool -j map dump pinned {daemon.pin_dir}/maps/xdp_stages").stdout
    )
    number = int.from_bytes(bytes(int(each, 16) for each in stage["value"]), "little")
    host.run(f"bpftool net attach xdpdrv id {number} dev eth0")
    [rival] = examined(host, "rivals")
    assert f"(id {number})" in rival.text
    follow(host, rival)
    assert not examined(host, "rivals")


@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("sysctl net.ipv4.ip_forward=0", "forwarding", "off for IPv4"),
        ("tc qdisc add dev eth0 ingress", "rivals", "ingress qdisc"),
        ("ip link set eth0 down", "uplinks", "no carrier"),
    ],
)
def test_its_remedy_mends_the_fault(node, fault, check, words):
    node.run(fault)
    [finding] = examined(node, check)
    assert words in finding.text
    follow(node, finding)
    wait_for(lambda: not examined(node, check))


def test_uplinks_must_exist(node):
    assert "eth9" in examined(node, "uplinks", interfaces=["eth9"])[0].text
    assert not examined(node, "uplinks", interfaces=[])
    node.ip("route del default", "route del ::/0")
    assert "default route" in examined(node, "uplinks", interfaces=[])[0].text


def test_it_asks_the_driver_about_xdp(node):
    node.ip("link add br0 type bridge")
    if network._supports_xdp(network.Link(1, "lo", b"", 0, None, True)) is not None:
        assert "driver, bridge, offers no XDP" in examined(node, "xdp", interfaces=["br0"])[0].text
    assert not examined(node, "xdp", interfaces=["br0"], attach="tc")
    assert not examined(node, "xdp", attach="xdp")
    assert "far end" in examined(node, "offloads", attach="xdp")[0].text
    node.ip("link set eth0 mtu 9000")
    assert "MTU of 9000" in examined(node, "xdp", attach="xdp")[0].text


def test_it_spots_a_card_that_merges_packets(node, monkeypatch):
    listing = node.run("ethtool -k eth0").stdout
    assert "large-receive-offload: off [fixed]" in listing
    merging = listing.replace("large-receive-offload: off [fixed]", "large-receive-offload: on")
    monkeypatch.setattr(network, "output_of", lambda *_: merging)
    assert examined(node, "offloads")[0].remedy == "run `ethtool -K eth0 lro off`"


def test_it_spots_an_announcer_only_in_its_own_namespace(lab):
    site = Site(lab, pods=1, attach="tc")
    site.node.spawn([shutil.copy("/bin/sleep", lab.directory / "keepalived"), 60])
    assert "Keepalived" in examined(site.node, "rivals")[0].text
    assert not examined(site.pods[0], "rivals")


def test_it_spots_a_filter_that_comes_before_ours(node):
    node.run("tc qdisc add dev eth0 clsact")
    accept_all = ["bpf", "bytecode", "1,6 0 0 4294967295"]
    node.run(["tc", "filter", "add", "dev", "eth0", "ingress", "pref", 100, *accept_all])
    assert not examined(node, "rivals")
    node.run(["tc", "filter", "add", "dev", "eth0", "egress", "pref", 1, *accept_all])
    [finding] = examined(node, "rivals")
    assert "a bpf filter at egress" in finding.text


def test_it_knocks_at_each_peer(lab):
    site = Site(lab, pods=0, nodes=3, attach="tc")
    listener = site.nodes[1].socket()
    listener.bind(("", 7952))
    listener.listen()
    key = lab.directory / "key"
    key.write_text(KEY)
    key.chmod(0o644)
    peers = [{"name": each.name, "address": each.address} for each in site.nodes]
    site.node.ip("route add unreachable 198.18.0.99")
    pool = {"keyFile": key, "peers": [*peers, {"name": "far", "address": "198.18.0.99"}]}
    exposed, stopped, lost = found = examined(site.node, "peers", node="node-1", pool=pool)
    assert "anyone can read" in exposed.text
    assert "node-3 (198.18.0.13) has no daemon" in stopped.text
    assert "far (198.18.0.99) cannot be reached" in lost.text
    assert KEY not in str(found)
    key.unlink()
    assert examined(site.node, "peers", pool=pool | {"peers": []})[0].level == "failure"


def other_host(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    roots = Roots(proc=root / "proc", dev=root / "dev", sys=root / "sys")
    return Case(settings=NodeSettings(), pin_dir=root, state_dir=root, host=roots)


def test_an_old_kernel_and_missing_options(tmp_path):
    page = (Path(__file__).parents[2] / "docs/datapath.md").read_text().split("## Kernel")[1]
    documented = set(re.findall(r"`([A-Z][A-Z_6]+)`", page))
    config = "".join(f"CONFIG_{name}=m\n" for name in documented - {"NET_CLS_BPF", "VXLAN"})
    case = other_host(
        tmp_path,
        {
            "proc/sys/kernel/osrelease": "5.4.0-150-generic\n",
            "proc/sys/net/core/bpf_jit_enable": "0\n",
            "proc/config.gz": gzip.compress(f"{config}# CONFIG_VXLAN is not set\n".encode()),
        },
    )
    assert [each.level for each in complaints(system.kernel(case))] == ["failure", "warning"]
    assert [each[:2] for each in complaints(system.options(case))] == [
        ("failure", "CONFIG_NET_CLS_BPF is not set"),
        ("warning", "CONFIG_VXLAN is not set"),
    ]


def test_a_daemons_word_on_its_peers(tmp_path):
    case = other_host(tmp_path, {})
    blank = {"draining": False, "report_age": None, "handoff": "mac", "vips": ()}
    case.peers = [
        PeerStatus(name=f"is-{state}", address="198.18.0.12", state=state, **blank)
        for state in ("self", "alive", "silent", "dead")
    ]
    silent, dead = complaints(CHECKS["peers"](case))
    assert ("is-silent" in silent.text, "TCP" in silent.remedy) == (True, True)
    assert ("is-dead" in dead.text, "UDP" in dead.remedy) == (True, True)


def test_an_interpreter_without_bcc(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "BCC_PYTHON", "/bin/false")
    [finding] = complaints(system.bcc(other_host(tmp_path, {})))
    assert "python3-bpfcc" in finding.remedy


@pytest.mark.parametrize(
    ("used", "size", "wanted"), [(9, 65536, 262144), (900_000, 10**6, 2 * 10**6), (9, 10**6, None)]
)
def test_conntrack_must_hold_our_flows(tmp_path, used, size, wanted):
    prefix = "proc/sys/net/netfilter/nf_conntrack"
    case = other_host(tmp_path, {f"{prefix}_count": str(used), f"{prefix}_max": str(size)})
    sizes = [re.search(r"=(\d+)", each.remedy)[1] for each in complaints(network.conntrack(case))]
    assert sizes == ([str(wanted)] if wanted else [])


def test_gpus_with_no_driver_or_a_failing_one(tmp_path, monkeypatch):
    card = "sys/bus/pci/devices/0000:01:00.0"
    case = other_host(tmp_path, {f"{card}/vendor": "0x10de\n", f"{card}/class": "0x030200\n"})
    assert "install NVIDIA's driver" in complaints(gpus.gpus(case))[0].remedy

    fake_nvml.install(monkeypatch, [fake_nvml.Gpu("GPU-a"), fake_nvml.Gpu("GPU-b", 1, busy=None)])
    case = other_host(tmp_path, dict.fromkeys(["dev/nvidiactl", "dev/nvidia0", "dev/nvidia1"], ""))
    sound, failing = gpus.gpus(case)
    assert (sound.level, failing.level) == ("ok", "warning")
    assert failing.text.startswith("nvidia1: NVML gives no gpu reading")
