"""What the default TCP check costs, beside HAProxy's, and how soon it notices a dead backend.

sudo .venv/bin/python -m benchmarks.health
"""

import argparse
import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import fields
from ipaddress import IPv4Address

import numpy as np
import psutil

from dispatcher.health import HealthMonitor
from dispatcher.lab import Host, Lab, add_pod
from dispatcher.model.plan import Counts, Delivery, Member, Roster
from dispatcher.model.service import Backend, Port, Service

FIRST = IPv4Address("10.128.0.1")
PORT, VICTIM_PORT = 7000, 7001
SERVICE_SIZE = 100
TICK = 0.1


def roster(rows: range, port: int) -> Roster:
    backends = tuple(Backend(name=f"b{row}", addresses=(FIRST + row,)) for row in rows)
    service = Service(
        name=f"s{rows[0]}",
        vips=(IPv4Address("192.0.2.10"),),
        ports=(Port(port=port),),
        backends=backends,
    )
    members = (Member(row, each, Delivery.LOCAL) for row, each in zip(rows, backends, strict=True))
    return Roster(service, tuple(members), {})


async def headroom(size: int, seconds: float, victim: socket.socket) -> str:
    monitor = HealthMonitor()
    for first in range(0, size - 1, SERVICE_SIZE):
        monitor.watch(roster(range(first, min(first + SERVICE_SIZE, size - 1)), PORT))
    monitor.watch(roster(range(size - 1, size), VICTIM_PORT))
    counts = Counts(*(np.zeros(size, np.int64) for _ in fields(Counts)))
    task = asyncio.create_task(monitor.run())

    async def seconds_until(up: int) -> float:
        start = time.monotonic()
        async with asyncio.timeout(60):
            while monitor.sample(counts, time.monotonic()).sum() != up:
                await asyncio.sleep(TICK)
        return time.monotonic() - start

    settling = await seconds_until(size)
    start, cpu = time.monotonic(), time.process_time()
    while time.monotonic() - start < seconds:
        monitor.sample(counts, time.monotonic())
        await asyncio.sleep(TICK)
    share = (time.process_time() - cpu) / (time.monotonic() - start)
    victim.close()
    noticing = await seconds_until(size - 1)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    return f"{share:.2%} of a core, settled in {settling:.1f} s, noticed in {noticing:.1f} s"


def haproxy(node: Host, size: int, seconds: float) -> str:
    """At the same number of probes a second."""
    interval = max(2000, size)
    config = node.lab.directory / "haproxy.cfg"
    config.write_text(
        "global\n maxconn 100\n"
        "listen all\n bind 127.0.0.1:80\n timeout connect 1s\n"
        + "".join(f" server b{n} {FIRST + n}:{PORT} check inter {interval}\n" for n in range(size))
    )
    process = psutil.Process(node.spawn(["haproxy", "-db", "-f", str(config)]).pid)
    node.wait_for_port(80)
    time.sleep(2)
    return f"{process.cpu_percent(seconds) / 100:.2%}"


def measure(size: int, seconds: float, *, remote: bool) -> None:
    with Lab() as lab:
        node = Host(lab, "node")
        pod = add_pod(node, "pod", 11)
        pod.ip("route add local 10.128.0.0/16 dev lo")
        node.route("10.128.0.0/16", via=pod)
        if remote:
            # A queue makes the answer come after connect() has returned, as over a wire.
            pod.run("tc qdisc add dev eth0 root tbf rate 3mbit burst 100 limit 1mb")
        server, victim = pod.socket(), pod.socket()
        for listener, port in (server, PORT), (victim, VICTIM_PORT):
            listener.bind(("", port))
            listener.listen(4096)
        with node.enter():
            ours = asyncio.run(headroom(size, seconds, victim))
        lingering = len(node.run("ss -Htan").stdout.splitlines())
        print(f"{size:>6} {'remote' if remote else 'local'}: {ours}, {lingering} sockets left")
        print(f"{'':>6} HAProxy: {haproxy(node, size, seconds)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 10_000])
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    for size in options.sizes:
        for remote in False, True:
            measure(size, options.seconds, remote=remote)
