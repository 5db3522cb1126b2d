"""Client-side balancing, for processes in a cgroup of the test's own."""

import json
import sys
from pathlib import Path

import psutil
import pytest

from dispatcher.lab import VIP, VIP6, Site, wait_for

PREAMBLE = """
import json, socket, time
def who(s):
    s.sendall(b"who?\\n")
    return s.recv(99).decode().split()
def connect(address, kind=socket.SOCK_STREAM, port=7000, source=None):
    s = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    s.settimeout(10)
    if source:
        s.bind((source, 0))
    s.connect((address, port))
    return s
def result(value):
    print(json.dumps(value), flush=True)
def hold():
    result("open")
    time.sleep(60)
"""


class Hooked:
    def __init__(self, lab):
        root = next(each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
        self.name = f"{lab.directory.name}-callers-{next(lab.numbers)}"
        self.cgroup = Path(root.mountpoint, self.name)
        lab.remove_cgroup_at_exit(self.cgroup)
        self.cgroup.mkdir()
        site = self.site = Site(lab, pods=2, hosts=1, attach="tc")
        site.serve_echo(7000)
        to_7000 = [{"protocol": each, "targetPort": 7000} for each in ("TCP", "UDP")]
        even = {"algorithm": "RoundRobin", "limits": {"cpu": 1}}

        def service(name, port, **keys):
            return site.service(name, ports=[each | {"port": port} for each in to_7000], **keys)

        self.services = [
            service("echo", 80, policy={"algorithm": "LeastSessions"}),
            service("sticky", 81, sessionAffinity="ClientIP", policy=even),
            service("guarded", 82, backends=site.pods, sourceRanges=[f"{site.pods[0].address}/32"]),
            service("capped", 83, backends=site.hosts, policy={"maxSessions": 2}),
            service("self", 84, backends=site.pods[:1]),
        ]
        self.daemon = site.start(*self.services, socketHooks=self.name)

    def command(self, code):
        join = f'echo $$ >{self.cgroup}/cgroup.procs; exec "$@"'
        return ["sh", "-ec", join, "sh", sys.executable, "-Sc", PREAMBLE + code]

    def run(self, host, code):
        return json.loads(host.run(self.command(code)).stdout)

    def sessions(self, service):
        return self.daemon.get(f"/v1/services/{service}")["sessions"]


@pytest.fixture(scope="module")
def hooked(module_lab):
    return Hooked(module_lab)


@pytest.mark.parametrize("vip", [VIP, VIP6, f"::ffff:{VIP}"])
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
@pytest.mark.parametrize("caller", ["node", "pod"])
def test_a_caller_reaches_a_backend_and_sees_the_vip(hooked, vip, kind, caller):
    host = hooked.site.node if caller == "node" else hooked.site.pods[0]
    code = f"s = connect({vip!r}, socket.{kind}, 84); result([who(s)[0], s.getpeername()[:2]])"
    assert hooked.run(host, code) == ["pod-1", [vip, 84]]


@pytest.mark.parametrize("vip", [VIP, VIP6])
def test_an_unconnected_socket_keeps_its_backend_and_hears_from_the_vip(hooked, vip):
    code = f"""
s = socket.socket(socket.AF_INET6 if ":" in {vip!r} else socket.AF_INET, socket.SOCK_DGRAM)
s.settimeout(10)
def ask():
    s.sendto(b"who?\\n", ({vip!r}, 80))
    data, sender = s.recvfrom(99)
    return [data.split()[0].decode(), *sender[:2]]
result([ask() for _ in range(5)])
"""
    first, *others = hooked.run(hooked.site.node, code)
    assert first[1:] == [vip, 80]
    assert others == [first] * 4


def test_sockets_count_as_sessions_until_they_close(hooked):
    code = f"held = [connect({VIP!r}, port=80) for _ in range(6)]; hold()"
    caller = hooked.site.node.spawn(hooked.command(code))
    wait_for(lambda: "open" in caller.log)
    assert hooked.sessions("echo") == 6
    caller.kill()
    wait_for(lambda: hooked.sessions("echo") == 0)


def test_a_loaded_backend_gets_no_callers(hooked):
    for name, cpu in ("pod-1", 1.0), ("pod-2", 1.0), ("host-1", 0.1):
        hooked.daemon.put(f"/v1/services/echo/backends/{name}/load", {"cpu": cpu})
    wait_for(lambda: hooked.daemon.backends("echo")["host-1"]["share"] == 1)
    code = f"result([who(connect({VIP!r}, port=80))[0] for _ in range(6)])"
    assert hooked.run(hooked.site.node, code) == ["host-1"] * 6


def test_affinity_holds_for_a_network_namespace(hooked):
    code = f"result([who(connect({VIP!r}, port=81))[0] for _ in range(6)])"
    assert len({*hooked.run(hooked.site.node, code), *hooked.run(hooked.site.node, code)}) == 1


def attempt(call):
    return f"""
try:
    who({call})
    result("served")
except OSError as error:
    result(type(error).__name__)
"""


def test_source_ranges_are_obeyed(hooked):
    allowed, denied = hooked.site.pods
    for pod, outcome in (allowed, "served"), (denied, "PermissionError"):
        call = f"connect({VIP!r}, port=82, source={pod.address!r})"
        assert hooked.run(pod, attempt(call)) == outcome


def test_an_unbound_socket_is_left_to_the_packet_path_where_its_address_matters(hooked):
    code = f"s = connect({VIP!r}, socket.SOCK_DGRAM, 82); s.send(b'x'); hold()"
    caller = hooked.site.pods[1].spawn(hooked.command(code))
    wait_for(lambda: "open" in caller.log)
    assert hooked.sessions("guarded") == 0
    caller.kill()


def test_max_sessions_refuses_a_caller(hooked):
    call = f"connect({VIP!r}, port=83)"
    code = f"held = [{call} for _ in range(2)]" + attempt(call)
    assert hooked.run(hooked.site.node, code) == "PermissionError"


def test_a_process_outside_the_cgroup_is_untouched(hooked):
    with hooked.site.node.socket() as outsider:
        outsider.setblocking(False)
        outsider.connect_ex((VIP, 84))
        assert hooked.sessions("self") == 0


def test_the_hooks_outlive_the_daemon_and_go_with_detach(hooked):
    def attached():
        links = json.loads(hooked.site.node.run("bpftool --json link show").stdout)
        return sum(each.get("cgroup_id") == hooked.cgroup.stat().st_ino for each in links)

    hooked.daemon.kill()
    assert hooked.run(hooked.site.node, attempt(f"connect({VIP!r}, port=84)")) == "served"
    hooked.daemon.start()
    assert attached() == 9
    hooked.daemon.stop()
    hooked.daemon.cli("detach")
    wait_for(lambda: attached() == 0)
