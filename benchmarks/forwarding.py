"""What forwarding costs, beside nftables DNAT and HAProxy.

    sudo .venv/bin/python -m benchmarks.forwarding

Clients and the backend share one host, which a veth joins to the node. So every balancer does
full NAT, and sends each packet back down the link that it came from. The link finishes checksums
and carries no packet over the MTU, like a wire. "No balancer" has the backend on the node itself;
net figures are what a balancer adds to that, including the second trip over the veth.

All runs on one core, and the figures are CPU time, the daemon's and HAProxy's included. On one
core a round trip's CPU time is also its latency. The kernel must charge softirqs to the running
task, which it does without CONFIG_IRQ_TIME_ACCOUNTING.
"""

import os
import time
from dataclasses import dataclass
from functools import partial
from statistics import median

import typer
from rich.console import Console
from rich.table import Column, Table

from benchmarks.generators import Bulk, Connections, Packets, RoundTrips
from benchmarks.haproxy import start_haproxy
from dispatcher.lab import VIP, Cgroup, Dispatcher, Host, Lab
from dispatcher.lab.kernel_nat import balance_with_nftables
from dispatcher.lab.network import add_veth

BASELINE = "No balancer"
TCP_PORTS = Connections.port, Bulk.port, RoundTrips.port
MEASURES = {  # what is counted, and how to show a cost in seconds as a rate
    Packets: ("packet", lambda cost: f"{1e-6 / cost:.2f} M/s"),
    Connections: ("connection", lambda cost: f"{1e-3 / cost:.0f} k/s"),
    Bulk: ("kB of a TCP upload", lambda cost: f"{8e-6 / cost:.1f} Gbit/s"),
    RoundTrips: ("round trip", lambda cost: f"{1e-3 / cost:.0f} k/s"),
}


@dataclass
class Path:
    client: Host
    node: Host
    server: Host
    address: str
    cgroup: Cgroup

    @property
    def cpu_seconds(self):
        return time.process_time() + self.cgroup.cpu_seconds


def build_path(lab):
    client, node = Host(lab, "client"), Host(lab, "node", forwarding=True)
    client.address, node.address = "198.18.0.2", "198.18.0.11"
    add_veth(client, "eth0", node, "eth0")
    for host in client, node:
        host.run("ethtool -K eth0 tx off gro on")
        host.ip("link set eth0 up", f"address add {host.address}/24 dev eth0")
        host.sysctl("net.ipv4.tcp_max_tw_buckets", 0)  # or the ports would run out
    for links in "all", "eth0":
        node.sysctl(f"net.ipv4.conf.{links}.send_redirects", 0)
    client.route(VIP, via=node)
    return Path(client, node, client, VIP, Cgroup(lab, f"path-{next(lab.numbers)}"))


def no_balancer(path):
    path.server, path.address = path.node, path.node.address


def nftables(path):
    balance_with_nftables(path.node, [path.server], masquerade=True)


def haproxy(path):
    backends = {port: [f"server backend {path.server.address}:{port}"] for port in TCP_PORTS}
    start_haproxy(path.node, backends, cgroup=path.cgroup)


def headroom(path, attach):
    service = {
        "name": "bench",
        "vips": [VIP],
        "ports": [{"port": Packets.port, "protocol": "UDP"}, *({"port": n} for n in TCP_PORTS)],
        "backends": [{"name": "backend", "address": path.server.address}],
        "policy": {"healthCheck": {"type": "None"}},  # the generators accept only their own
    }
    config = {"interfaces": ["eth0"], "attach": attach, "services": [service]}
    Dispatcher(path.node, config, cgroup=path.cgroup).start()


BALANCERS = {
    BASELINE: no_balancer,
    "nftables DNAT": nftables,
    "HAProxy": haproxy,
    "Headroom, tc": partial(headroom, attach="tc"),
    "Headroom, XDP": partial(headroom, attach="xdp"),
}


def measure(kind, paths, rounds):
    """The median CPU seconds for a unit of traffic, by balancer. They take turns."""
    if kind is Packets:  # HAProxy does not forward UDP
        paths = {name: path for name, path in paths.items() if name != "HAProxy"}
    generators = {name: kind(path) for name, path in paths.items()}
    costs = {name: [] for name in paths}
    for _ in range(rounds):
        for name, path in paths.items():
            before = path.cpu_seconds
            units = generators[name].send()
            costs[name].append((path.cpu_seconds - before) / units)
    return {name: median(each) for name, each in costs.items()}


def tabulate(costs, unit, rate):
    headings = "ns in all", "rate in all", "ns net", "rate net"
    columns = (Column(heading, justify="right") for heading in headings)
    table = Table(Column(f"One {unit}", min_width=22), *columns)
    for name, cost in costs.items():
        net = cost - costs[BASELINE]
        shown = [cost] if name == BASELINE else [cost, net]
        cells = ((f"{each * 1e9:,.0f}", rate(each) if each > 0 else "") for each in shown)
        table.add_row(name, *(cell for pair in cells for cell in pair))
    return table


def main(rounds: int = 7):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with Lab() as lab:
        paths = {name: build_path(lab) for name in BALANCERS}
        for name, set_up in BALANCERS.items():
            set_up(paths[name])
        for kind, (unit, rate) in MEASURES.items():
            Console().print(tabulate(measure(kind, paths, rounds), unit, rate))


if __name__ == "__main__":
    typer.run(main)
