"""The daemon's CPU and memory, with the default policy, while sessions come and go.

    sudo .venv/bin/python -m benchmarks.footprint

Every backend has an address of its own, and passes the default TCP check. Memory is the resident
set after a scrape and a `headroom status`, and includes the kernel's maps that the daemon shares.
"""

import time
from itertools import cycle

import psutil
import typer

from benchmarks.startup import build_site, dispatcher_for, spread
from dispatcher.lab import VIP, Lab

SETTLING_SECONDS = 10


def measure(services, backends, seconds, rate):
    """The share of a core when idle and at `rate` new sessions a second, and the megabytes."""
    addresses = spread(services, backends)
    with Lab() as lab:
        site = build_site(lab)
        daemon = dispatcher_for(site, addresses).start()
        process = psutil.Process(daemon.process.pid)
        daemon.api.get("/metrics").raise_for_status()
        daemon.cli("status")
        time.sleep(SETTLING_SECONDS)
        idle = process.cpu_percent(seconds)
        ports, deadline = cycle(addresses), time.monotonic() + seconds
        while time.monotonic() < deadline:
            with site.connect(VIP, next(ports)) as session:
                session.who()
            time.sleep(1 / rate)
        return idle, process.cpu_percent(), process.memory_info().rss / 1e6


def main(seconds: float = 30, rate: float = 2):
    print(f"{'':12} {'idle':>8} {f'{rate:g} sessions/s':>16} {'MB':>8}")
    for services, backends in (10, 10), (100, 100):
        idle, busy, megabytes = measure(services, backends, seconds, rate)
        print(f"{f'{services} of {backends}':12} {idle:7.1f}% {busy:15.1f}% {megabytes:8.1f}")


if __name__ == "__main__":
    typer.run(main)
