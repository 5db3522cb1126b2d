import asyncio
import resource
import select
import socket
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.health import HealthMonitor, active
from dispatcher.health.probes import tcp
from dispatcher.health.target import Target, targets
from dispatcher.model.health import CheckType, HealthCheck
from tests.health.harness import QUICK, Listener, monitoring, no_traffic, roster, until, up, verdict


@pytest.fixture
def probed(monkeypatch):
    """The port of each TCP probe, which still runs."""
    ports, probe = [], tcp.probe
    monkeypatch.setattr(tcp, "probe", lambda target: ports.append(target.port) or probe(target))
    return ports


@pytest.fixture
def deaf():
    """A port that drops SYNs, because its backlog is full."""
    server = Listener()
    server.sock.listen(0)
    with socket.create_connection((server.host, server.port)):
        yield server


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_a_backend_falls_and_rises(host):
    server = Listener(host)
    async with monitoring(roster([server.port], QUICK, host=host)) as monitor:
        assert up(monitor) == [True]
        server.close()
        await until(lambda: up(monitor) == [False])
        assert monitor.describe(0).endswith(f":{server.port}: connection refused")
        server.open()
        await until(lambda: up(monitor) == [True])


async def test_the_first_result_decides_alone():
    live, dead = Listener(), Listener()
    dead.close()
    async with monitoring() as monitor:
        monitor.watch(roster([live.port, dead.port], {"interval": "1h", "rise": 9, "fall": 9}))
        assert (monitor.settled, up(monitor, 3)) == (False, [False, False, False])
        await until(lambda: monitor.settled)
        assert up(monitor, 3) == [True, False, False]


@given(st.lists(st.booleans(), min_size=1), st.integers(1, 4), st.integers(1, 4))
def test_only_an_unbroken_run_changes_the_verdict(results, rise, fall):
    check = active.Check(Target(CheckType.TCP, "127.0.0.1", 1, HealthCheck(rise=rise, fall=fall)))
    expected = results[0]
    for seen, passed in enumerate(results, 1):
        check.record(None if passed else "refused", seen)
        run = rise if passed else fall
        if results[:seen][-run:] == [passed] * run:
            expected = passed
        assert check.up == expected


async def test_silence_times_out(deaf):
    assert await verdict(deaf.port, {"timeout": 0.1}) == (False, "timed out")


async def test_a_late_answer_passes(deaf):
    asyncio.get_running_loop().call_later(0.2, deaf.sock.accept)
    assert await verdict(deaf.port, {}) == (True, "passed")


async def test_a_probe_is_never_accepted_and_leaves_no_socket(probed):
    def sockets():
        ends = (line.split()[1:3] for line in Path("/proc/net/tcp").read_text().splitlines())
        return {tuple(each) for each in ends if f"0100007F:{server.port:04X}" in each}

    server = Listener()
    before = sockets()  # Clients of the port's last owner may still be in TIME_WAIT.
    async with monitoring(roster([server.port], QUICK)):
        await until(lambda: len(probed) >= 3)
    assert select.select([server.sock], [], [], 0)[0] == []
    assert set() < sockets() <= before


async def test_services_share_a_probe_until_the_last_is_gone(probed):
    server, clock = Listener(), Listener()
    spelled_out = QUICK | {"type": "TCP", "port": server.port}
    rosters = (
        roster([server.port], QUICK),
        roster([server.port], spelled_out, name="other", first_row=1),
        roster([clock.port], QUICK, name="clock", first_row=2),
    )
    async with monitoring(*rosters) as monitor:
        assert probed.count(server.port) == probed.count(clock.port)
        monitor.forget("web")
        assert up(monitor, 2) == [False, True]
        server.close()
        await until(lambda: up(monitor, 2) == [False, False])
        monitor.forget("other")
        probed.clear()
        await until(lambda: len(probed) >= 3)
        assert server.port not in probed


async def test_edits_keep_a_serving_backend_up_but_a_reused_row_starts_afresh():
    server, other = Listener(), Listener()
    async with monitoring(roster([server.port])) as monitor:
        monitor.watch(roster([server.port], first_row=1))
        assert (monitor.settled, up(monitor, 2)) == (True, [False, True])
        monitor.watch(roster([server.port], QUICK, first_row=1))
        assert (monitor.settled, up(monitor, 2)) == (False, [False, True])
        monitor.watch(roster([other.port], name="other", first_row=1))
        assert up(monitor, 2) == [False, False]
        monitor.forget("web")
        await until(lambda: up(monitor, 2) == [False, True])


async def test_a_refused_client_brings_the_probe_forward():
    server, counts = Listener(), no_traffic(1)
    async with monitoring(roster([server.port], {"interval": "1h", "fall": 1})) as monitor:
        monitor.sample(counts, time.monotonic())
        server.close()
        counts.refused[0] += 1
        monitor.sample(counts, time.monotonic())
        await until(lambda: "connection refused" in monitor.describe(0))


async def test_accepted_flows_stand_in_for_probes(probed):
    busy, idle, counts = Listener(), Listener(), no_traffic(2)
    async with monitoring(roster([busy.port, idle.port], QUICK)) as monitor:
        monitor.sample(counts, time.monotonic())
        counts.accepted[0] += 1
        monitor.sample(counts, time.monotonic() + 60)
        probed.clear()
        await until(lambda: len(probed) >= 3)
        assert set(probed) == {idle.port}


async def test_the_rate_is_capped(probed, monkeypatch):
    monkeypatch.setitem(active.PROBES_A_SECOND, CheckType.TCP, 40)
    servers = [Listener() for _ in range(30)]
    async with monitoring(roster([server.port for server in servers], QUICK)):
        probed.clear()
        start = time.monotonic()
        await until(lambda: len(set(probed)) == 30)
        assert len(probed) <= 40 * (time.monotonic() - start + active.STEP)


async def test_running_out_of_descriptors_is_not_the_backends_fault():
    server = Listener()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with monitoring(roster([server.port], QUICK | {"fall": 1})) as monitor:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            await until(lambda: "this node could not probe" in monitor.describe(0))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert up(monitor) == [True]


async def test_stopping_closes_the_probes_that_are_out(deaf, probed):
    before = psutil.Process().num_fds()
    async with monitoring() as monitor:
        monitor.watch(roster([deaf.port], {"timeout": 60}))
        await until(lambda: probed)
    assert psutil.Process().num_fds() <= before


UDP = {"port": 53, "protocol": "UDP"}


@pytest.mark.parametrize(
    ("ports", "check", "expected"),
    [
        ([UDP, {"port": 80, "targetPort": 8080}], {}, ("TCP", 8080)),
        ([{"port": 80, "targetPort": "absent"}, {"port": 81}], {}, ("TCP", 81)),
        ([{"port": 80}, UDP], {"type": "UDP"}, ("UDP", 53)),
        ([UDP], {"port": "main"}, ("TCP", 9000)),
        ([UDP], {"type": "HTTP"}, ("HTTP", 53)),
        ([UDP], {}, None),
        ([{"port": 80}], {"type": "None"}, None),
        ([{"port": 80}], {"port": "admin"}, "has no port named admin"),
    ],
)
def test_what_is_probed(ports, check, expected):
    [(_, target)] = targets(roster([9000], check, ports=ports))
    assert ((target.type, target.port) if isinstance(target, Target) else target) == expected


def test_a_backend_that_lacks_the_checks_port_is_down():
    monitor = HealthMonitor()
    monitor.watch(roster([9000], {"port": "admin"}))
    assert (monitor.settled, up(monitor)) == (True, [False])
