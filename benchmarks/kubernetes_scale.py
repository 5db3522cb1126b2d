"""How fast a node follows the API server, beside kube-proxy.

    sudo .venv/bin/python -m benchmarks.kubernetes_scale [--services 10 100 1000] [--changes 100]

Each Service has ten endpoints, all reached by full NAT and so all probed by this node. A change
swaps one Service's pod. It is timed from the start of the write until a new connection reaches
the new pod, so it includes the API server's own time.
"""

import argparse
import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv4Network

import numpy as np
import psutil

from dispatcher.lab import Dispatcher, Lab, Site, wait_for
from tests.kubernetes.apiserver import SCRIPTS, ApiServer
from tests.kubernetes.world import CLASS, NODE, VIP, World, endpoint

PORTS = [{"port": 7000}]
FILLERS = IPv4Network("10.128.0.0/16")
ACCEPT = """
import socket
server = socket.create_server(("", 7000), backlog=4096)
while True:
    server.accept()[0].close()
"""
# kube-proxy writes its rules once a second at most. Closer changes would time that limit.
PAUSE = 1.1


def add_filler(world: World, number: int) -> None:
    name = f"filler-{number}"
    world.service(name, vips=[str(IPv4Address("10.200.0.1") + number)], ports=PORTS)
    addresses = (FILLERS[10 * number + each] for each in range(10))
    pods = (endpoint(f"pod-{int(each)}", str(each), "bare") for each in addresses)
    world.slice(name, *pods, ports=PORTS)


def make_site(lab: Lab) -> Site:
    site = Site(lab, pods=2, attach="tc")
    site.serve_echo()
    farm = site.lan.add_host("farm", 101)
    farm.ip(f"route add local {FILLERS} dev lo")
    farm.spawn([sys.executable, "-c", ACCEPT])
    site.node.route(str(FILLERS), via=farm)
    return site


def reaches(site: Site, name: str) -> bool:
    with contextlib.suppress(OSError), site.connect(timeout=0.02) as session:
        return session.who().name == name
    return False


def switch(world: World, site: Site, turn: int) -> float:
    pod, began = site.pods[turn % 2], time.monotonic()
    world.slice("timed", endpoint(pod.name, pod.address), ports=PORTS)
    while not reaches(site, pod.name):
        assert time.monotonic() < began + 120, "the change never arrived"
        time.sleep(0.001)
    return time.monotonic() - began


def start_headroom(world: World, site: Site) -> int:
    link = world.server.link(site.node, account="headroom-dispatcher")
    options = ["--kubernetes", "--lb-class", CLASS, "--kubeconfig", link.kubeconfig, "--node", NODE]
    return Dispatcher(site.node, None, options=options).start().process.pid


def start_kube_proxy(world: World, site: Site) -> int:
    link = world.server.link(site.node)
    env = {"CREDENTIALS": world.server.credentials, "DATA": site.lab.directory, "NODE": NODE}
    command = [SCRIPTS / "component", "kube-proxy", "--kubeconfig", link.kubeconfig]
    return site.node.spawn(command, env=env).pid


def measure(world: World, name: str, size: int, changes: int) -> None:
    with Lab() as lab:
        site = make_site(lab)
        first = site.pods[1]
        world.slice("timed", endpoint(first.name, first.address), ports=PORTS)
        began = time.monotonic()
        pid = {"Headroom": start_headroom, "kube-proxy": start_kube_proxy}[name](world, site)
        wait_for(lambda: reaches(site, first.name), name, timeout=300)
        start, delays = time.monotonic() - began, []
        for turn in range(changes):
            time.sleep(PAUSE)
            delays.append(1000 * switch(world, site, turn))
        median, p99 = np.percentile(delays, [50, 99])
        memory = psutil.Process(pid).memory_info().rss / 1e6
        print(f"{size:8} {name:10} {start:7.1f} {median:9.1f} {p99:9.1f} {memory:7.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--changes", type=int, default=100)
    parser.add_argument("--only", choices=["Headroom", "kube-proxy"])
    arguments = parser.parse_args()
    with Lab() as lab:
        server = ApiServer(lab).wait()
        server.install_chart()
        world, made = World(server, lab.directory), 1
        world.node(NODE, "198.18.0.11")
        world.service("timed", vips=[VIP], ports=PORTS)
        print("Services balancer   start s median ms    p99 ms  RSS MB")
        for size in sorted(arguments.services):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda number: add_filler(world, number), range(made, size)))
            made = size
            for name in [arguments.only] if arguments.only else ["Headroom", "kube-proxy"]:
                measure(world, name, size, arguments.changes)


if __name__ == "__main__":
    main()
