import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dispatcher.lab import Cgroup, Host, Lab, LabError, Session, Site, wait_for


@pytest.mark.parametrize("udp", [False, True])
@pytest.mark.parametrize("routed", [False, True])
def test_the_node_reaches_every_backend_and_pods_reach_the_client(lab, attach, routed, udp):
    site = Site(lab, pods=2, hosts=1, attach=attach, routed=routed)
    site.serve_echo(7)
    site.gateway.route(*site.pods[0].addresses, via=site.node)

    for backend in site.backends:
        for address in backend.addresses:
            assert Session(site.node, address, 7, udp=udp).who().name == backend.name
    for address, own in zip(site.pods[0].addresses, site.client.addresses, strict=True):
        session = site.connect(address, 7, udp=udp)
        data = os.urandom(4000 if udp else 2_000_000)
        assert session.who().peer == own
        assert session.echo(data) == data


def test_a_closed_echo_hangs_up_and_refuses(site):
    servers = site.serve_echo(7)
    session = Session(site.client, site.hosts[0].address, 7)
    session.who()

    servers["host-1"].close()

    with pytest.raises(ConnectionError):
        session.who()
    with pytest.raises(ConnectionRefusedError):
        Session(site.client, site.hosts[0].address, 7)


def test_a_thread_comes_home_even_after_an_error(lab):
    namespace = Path("/proc/thread-self/ns/net")
    home = namespace.readlink()
    with pytest.raises(KeyError), Host(lab, "away").enter():
        assert namespace.readlink() != home
        raise KeyError
    assert namespace.readlink() == home


def test_a_failed_command_says_why(lab):
    with pytest.raises(LabError, match="Cannot find device"):
        Host(lab, "a").ip("link set eth9 up")


def test_a_cgroup_holds_its_processes_to_the_limit(lab):
    cgroup = Cgroup(lab, "slow", cpu=0.05)
    spin = "timeout 1 sh -c 'while :; do :; done'"

    Host(lab, "a").spawn(spin, cgroup=cgroup).wait()

    assert 0 < cgroup.cpu_seconds < 0.3


OWNER = """
import time
from dispatcher.lab import *
with Lab() as lab:
    cgroup = Cgroup(lab, "a", cpu=0.5)
    # setsid leaves the process group.
    script = "setsid sh -c 'echo up; sleep 60' & wait"
    child = Site(lab).client.spawn(["sh", "-c", script], cgroup=cgroup)
    wait_for(lambda: child.log)
    print(lab.bpffs.parent, flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(how):
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", sys.executable, "-c", OWNER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        directory = Path(owner.stdout.readline().decode().strip())
        children = psutil.Process(owner.pid).children(recursive=True)
        assert (directory / "bpf").is_mount()
        owner.send_signal(how)
    assert owner.returncode == -how

    wait_for(lambda: not directory.exists())
    wait_for(lambda: all(has_ended(child) for child in children))
    assert directory.name not in Path("/proc/mounts").read_text()
    for depth in ("", "*/"):
        assert not list(Path("/sys/fs/cgroup").glob(f"{depth}{directory.name}*"))


def test_another_labs_processes_are_left_alone(lab):
    bystander = Host(lab, "a").spawn("sleep 60")
    with Lab() as other:
        Host(other, "a").spawn("sleep 60")
    assert bystander.poll() is None


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
