"""The bytes that each node of a large pool sends to its peers, and so also receives.

    sudo .venv/bin/python -m benchmarks.pool_traffic

Real PoolNodes talk over real sockets, on the loopback interface of one network namespace. They
share one process, so their clock stands still while any of them has work, and a stand-in plays
each one's kernel. Bytes are counted on the interface, with Ethernet's header and TCP's ACKs.
"""

import asyncio
import resource
import secrets
import selectors
import socket
import time
from dataclasses import fields
from ipaddress import ip_address, ip_network
from unittest import mock

import numpy as np
import psutil
import typer

from dispatcher.daemon import TICK
from dispatcher.lab import Host, Lab
from dispatcher.model.config import NodeSettings
from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts, Delivery, Member, Plan, Roster
from dispatcher.model.pool import SESSION_FLOW, Segment
from dispatcher.model.service import Service
from dispatcher.pool import PoolNode

PORT = 7952
LAN = ip_network("198.18.0.0/24")
SIGNAL_SIZE = 32  # of `struct signal`


class SkippingSelector(selectors.DefaultSelector):
    """Instead of waiting, moves the clock on."""

    now = 1000.0

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            self.now += timeout or 0
        return ready


class Kernel(asyncio.DatagramProtocol):
    """Echoes probes, and otherwise accepts all that it is told."""

    neighbours_heard = yields = 0
    token = bytes(6)

    def __init__(self, name, addresses):
        self.addresses, self.handoffs, self.listeners = dict(addresses), {}, []
        self.own_address = self.addresses.pop(name)

    def connection_made(self, transport):
        self.datagram_received = transport.sendto

    def signal(self, kind, token, vip=None):
        return token.to_bytes(SIGNAL_SIZE)

    def token_of_echo(self, datagram):
        return int.from_bytes(datagram)

    def claims(self, node):
        return {}

    def held(self):
        return ()

    def ignore(self, *_, **__):
        pass

    async def place(self, *_):
        pass

    unconfirmed, route = held, place
    own = disown = announce = ask_around = note = forget = steer = ignore


class Node:
    def __init__(self, name, addresses, services, key_file):
        self.kernel = kernel = Kernel(name, addresses)
        self.settings = NodeSettings(node=name, pool={"keyFile": key_file})
        self.pool = PoolNode(
            self.settings, key_file.parent, vips=kernel, journal=kernel, ways=kernel
        )
        self.segments = (Segment(LAN, "eth0", 1, bytes(6), kernel.own_address, (), True),)
        rows = 1
        for service in services:
            members = tuple(
                Member(row, each, Delivery.LOCAL if each.node == name else Delivery.PEER, row)
                for row, each in enumerate(service.backends, rows)
            )
            self.pool.watch(Roster(service, members, {rows: tuple(m.row for m in members)}))
            rows += len(members)
        self.counts = Counts(*(np.zeros(rows, np.int64) for _ in fields(Counts)))
        kernel.counts = lambda: self.counts
        self.loads, self.up, ones = Loads.unknown(rows), np.ones(rows, np.bool_), np.ones(rows)
        self.plan = Plan(self.up, ~self.up, ones, ones, ones, ones, {})
        self.session_rate = 0.0

    async def run(self):
        probes = socket.socket(type=socket.SOCK_DGRAM)
        probes.bind((str(self.kernel.own_address), PORT))
        await asyncio.get_running_loop().create_datagram_endpoint(lambda: self.kernel, sock=probes)
        await self.pool.keep_up(self.settings, self.segments, time.monotonic())
        self.pool.go_live()
        while True:
            await asyncio.sleep(TICK)
            now = time.monotonic()
            await self.pool.keep_up(self.settings, self.segments, now)
            self.pool.decide(lambda *_: self.plan, self.counts, self.loads, self.up, now)
            self.pool.review()
            for is_open in (True, False):  # each start and each end is alone in its batch
                for _ in range(np.random.poisson(self.session_rate * TICK)):
                    flows = np.zeros(1, SESSION_FLOW)
                    flows["is_open"] = is_open
                    for listener in self.kernel.listeners:
                        listener(flows)


def spread(backends, names):
    """A Service for each node to own, with backends dealt round the nodes."""
    each = backends // len(names)
    return [
        Service(
            name=f"service-{n}",
            vips=[LAN[100 + n]],
            ports=[{"port": 554}],
            backends=[
                {
                    "name": f"b{b}",
                    "address": f"10.0.{b // 250}.{b % 250 + 1}",
                    "node": names[b % len(names)],
                }
                for b in range(n * each, (n + 1) * each)
            ],
        )
        for n in range(len(names))
    ]


async def measure(count, backends, seconds, key_file):
    addresses = {f"node-{n}": ip_address("127.0.1.1") + n for n in range(count)}
    services = spread(backends, list(addresses))
    nodes = [Node(name, addresses, services, key_file) for name in addresses]
    tasks = [asyncio.create_task(node.run()) for node in nodes]
    await asyncio.sleep(4)
    for rate in (0, 10, 50, 100):
        for node in nodes:
            node.session_rate = rate / count
        before = sent()
        await asyncio.sleep(seconds)
        print(
            f"{rate:3} new sessions a second: {(sent() - before) / seconds / count / 1e3:.0f} kB/s"
        )
    assert not any(task.done() for task in tasks)
    assert {each.state for node in nodes for each in node.pool.peers()} == {"self", "alive"}
    assert sum(len(node.pool.vips) for node in nodes) == len(services)
    for node in nodes:
        node.pool.close()


def sent():
    """Loopback counts no Ethernet header."""
    counters = psutil.net_io_counters(pernic=True)["lo"]
    return counters.bytes_sent + 14 * counters.packets_sent


def main(nodes: int = 50, backends: int = 1000, seconds: float = 4):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    np.random.seed(1)
    print(f"{nodes} nodes and {backends:,} backends. For each node, each way:")
    with Lab() as lab, Host(lab, "pool").enter():
        key_file, clock = lab.directory / "key", SkippingSelector()
        key_file.write_text(secrets.token_urlsafe())
        with (
            mock.patch("time.monotonic", lambda: clock.now),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner,
        ):
            runner.run(measure(nodes, backends, seconds, key_file))


if __name__ == "__main__":
    typer.run(main)
