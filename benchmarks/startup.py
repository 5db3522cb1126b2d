"""From starting the process to being ready, beside HAProxy with the same Services.

    sudo .venv/bin/python -m benchmarks.startup

A first start finds nothing pinned, as after a reboot, and compiles. A restart finds its programs
still forwarding.
"""

import time
from functools import partial
from ipaddress import IPv4Network
from statistics import median

import typer
from rich.console import Console
from rich.table import Column, Table

from benchmarks.haproxy import start_haproxy
from dispatcher.lab import VIP, Cgroup, Dispatcher, Echo, Lab, Site
from dispatcher.lab.site import PORT

BACKENDS = IPv4Network("10.64.0.0/16")
SHAPES = (1, 2), (10, 10), (100, 100)


def build_site(lab):
    """One pod answers for every backend."""
    site = Site(lab, pods=1)
    site.node.route(str(BACKENDS), via=site.pods[0])
    site.pods[0].ip(f"route add local {BACKENDS} dev lo")
    Echo(site.pods[0], PORT)
    return site


def spread(services, backends):
    """The backends' addresses, by their Service's port."""
    hosts = BACKENDS.hosts()
    return {8000 + n: [str(next(hosts)) for _ in range(backends)] for n in range(services)}


def dispatcher_for(site, addresses, cgroup=None):
    services = [
        {
            "name": f"service-{port}",
            "vips": [VIP],
            "ports": [{"port": port, "targetPort": PORT}],
            "backends": [{"name": each, "address": each} for each in backends],
        }
        for port, backends in addresses.items()
    ]
    return Dispatcher(site.node, site.config(*services), cgroup=cgroup)


def start_with_headroom(site, addresses, cgroup):
    dispatcher = dispatcher_for(site, addresses, cgroup)
    yield "Headroom, first start", dispatcher.start
    dispatcher.stop()
    yield "Headroom, restart", dispatcher.start


def start_with_haproxy(site, addresses, cgroup):
    backends = {
        port: [f"server {each} {each}:{PORT} check" for each in backends]
        for port, backends in addresses.items()
    }
    yield "HAProxy", partial(start_haproxy, site.node, backends, cgroup=cgroup)


def time_starts(balancer, services, backends):
    """Yields each start's name, seconds and CPU seconds."""
    addresses = spread(services, backends)
    with Lab() as lab:
        site, cgroup = build_site(lab), Cgroup(lab, "balancer")
        for name, start in balancer(site, addresses, cgroup):
            began, cpu_before = time.monotonic(), cgroup.cpu_seconds
            start()
            site.connect(VIP, max(addresses)).who()
            yield name, time.monotonic() - began, cgroup.cpu_seconds - cpu_before


def main(rounds: int = 3):
    columns = (Column(heading, justify="right") for heading in ("Seconds", "CPU seconds"))
    table = Table("Services of backends", "", *columns, caption="Until a session is served")
    for services, backends in SHAPES:
        for balancer in start_with_headroom, start_with_haproxy:
            runs = [list(time_starts(balancer, services, backends)) for _ in range(rounds)]
            for starts in zip(*runs, strict=True):
                names, *figures = zip(*starts, strict=True)
                medians = (f"{median(each):.2f}" for each in figures)
                table.add_row(f"{services} of {backends}", names[0], *medians)
        table.add_section()
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
