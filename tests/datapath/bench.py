"""A sandbox that takes packets as an uplink would: through XDP, then tc."""

import asyncio
import itertools
import math
from collections import Counter
from ipaddress import ip_address
from typing import NamedTuple

import numpy as np

from dispatcher.datapath.maps import number_key
from dispatcher.datapath.sandbox import NODE_ADDRESSES, Sandbox
from dispatcher.lab import VIP, VIP6, Host
from dispatcher.model.plan import UNLIMITED, Delivery, Plan
from dispatcher.model.service import Service
from tests.datapath.frames import ACK, FIN, SYN, TCP, UDP, Ends

MAX_FLOWS = 2048
PORT, TARGET_PORT = 80, 8080
VIPS = {4: VIP, 6: VIP6}
CLIENTS = {4: "198.51.100.7", 6: "fd00:100::7"}
NODE = {version: str(address) for version, address in NODE_ADDRESSES.items()}
HOURS = 3600

_GATEWAY_MAC, _UPLINK_MAC, _UPLINK = "02:00:00:00:00:01", "02:00:00:00:00:11", 7
_SERVICE_MAPS = "lanes", "frontends", "source_groups", "groups", "pages", "roles", "affinities"
_XDP_VERDICTS = {1: "drop", 2: "pass", 3: "send", 4: "send"}
_TC_VERDICTS = {-1: "pass", 2: "drop", 7: "send"}


def backend_address(number, version):
    return f"10.0.0.{number}" if version == 4 else f"fd00:10::{number}"


def client(number, version=4):
    return str(ip_address("100.64.0.0" if version == 4 else "fd00:64::") + number)


class Outcome(NamedTuple):
    verdict: str
    frame: bytes
    hook: str


class Bench:
    """Use it inside `host.enter()`, where a reply finds a route to its client."""

    def __init__(self, lab):
        self.host = Host(lab, "bench", forwarding=True)
        self.host.ip(
            f"link add eth0 index {_UPLINK} address {_UPLINK_MAC} up type veth peer name wire",
            "link set wire up",
        )
        for gateway in ("198.18.0.1", "fd00::1"):
            self.host.ip(
                f"neighbour add {gateway} lladdr {_GATEWAY_MAC} dev eth0",
                f"route add default via {gateway} dev eth0 onlink",
            )
        self._load()

    def _load(self):
        self.sandbox = asyncio.run(Sandbox.create(max_flows=MAX_FLOWS))
        self.catalog, self.totals = self.sandbox.catalog, self.sandbox.table.totals
        links = self.sandbox.maps.links
        links.put(number_key(_UPLINK), bytes(links.value(mtu=1500, takes_xdp=True)))
        self.reset()

    def reset(self):
        self.attach, self.rows = "xdp", {}
        self._ports = itertools.count(20000)
        self._dropped = Counter()
        self.drops()
        self.sandbox.reseed(1)
        self.limit_nat_ports(65536 - 1024)

    def limit_nat_ports(self, count):
        self.sandbox.maps.settings.share()[0].nat_ports = count

    def serve(self, backends=1, delivery="nat", name="web", **keys):
        """Backends are numbered from 1. `backends` is a count, or each one's further keys."""
        if isinstance(backends, int):
            backends = {number: {} for number in range(1, backends + 1)}
        spec = {
            "name": name,
            "vips": [VIP, VIP6],
            "ports": [
                {"port": PORT, "protocol": protocol, "targetPort": TARGET_PORT}
                for protocol in ("TCP", "UDP")
            ],
            "backends": [
                {"name": f"b{n}", "addresses": [backend_address(n, v) for v in (4, 6)], **more}
                for n, more in backends.items()
            ],
        }
        self.delivery = Delivery(delivery)
        self.roster = self.sandbox.put(Service.model_validate(spec | keys), self.delivery)
        self.rows |= {int(each.backend.name[1:]): each.row for each in self.roster.members}
        self.plan()

    def plan(self, *, draining=(), failed=(), capacity=UNLIMITED, table=None):
        """With no other say, the backend with the fewest sessions is next."""
        rows = np.arange(self.catalog.rows.numbers.top)
        tables = {} if table is None else dict.fromkeys(self.roster.groups, table)
        plan = Plan(
            usable=~np.isin(rows, [0, *(self.rows[each] for each in (*draining, *failed))]),
            failed=np.isin(rows, [self.rows[each] for each in failed]),
            capacity=np.full(len(rows), capacity, np.int32),
            tier=np.zeros(len(rows), np.uint16),
            merit=np.zeros(len(rows)),
            step=np.ones(len(rows)),
            tables=tables,
        )
        self.catalog.publish(plan)

    def arrive(self, frame):
        if self.attach == "xdp":
            verdict, out = self.sandbox.xdp.run(frame)
            if _XDP_VERDICTS[verdict] != "pass":
                return Outcome(_XDP_VERDICTS[verdict], out, "xdp")
            assert out == frame, "XDP changed a frame that it left to tc"
        verdict, out = self.sandbox.ingress.run(frame)
        return Outcome(_TC_VERDICTS[verdict], out, "tc")

    def leave(self, frame):
        verdict, out = self.sandbox.egress.run(frame)
        return Outcome(_TC_VERDICTS[verdict], out, "tc")

    def from_backend(self, frame):
        return self.arrive(frame) if self.delivery is Delivery.NAT else self.leave(frame)

    def flow(self, client=CLIENTS[4], client_port=None, *, udp=False, port=PORT):
        vip = VIPS[ip_address(client).version]
        protocol = UDP if udp else TCP
        return Flow(self, Ends(client, client_port or next(self._ports), vip, port, protocol))

    def wait(self, seconds):
        """Let time pass, with sweeps."""
        while seconds > 0:
            # While any flow may be active, sweep well within the wrap of its stamp.
            step = min(seconds, 130 if self.count("sessions").total() else math.inf)
            self.sandbox.now += step
            seconds -= step
            self.sandbox.sweep()

    def count(self, name):
        """A counter of the kernel's, by backend."""
        values = getattr(self.catalog.rows.counts(), name)
        return Counter({n: int(values[row]) for n, row in self.rows.items() if values[row]})

    def drops(self):
        """Since the last call, by reason."""
        maps = self.sandbox.maps
        counts = maps.drops.read(maps.drops.capacity)[1].sum(axis=1).tolist()
        before, self._dropped = self._dropped, Counter()
        for name, number in maps.constants.items():
            if name.startswith("DROP_") and number < len(counts):
                self._dropped[name.removeprefix("DROP_").lower()] = counts[number]
        return self._dropped - before

    def empty(self):
        """Let every flow expire, and check that it leaves nothing behind."""
        self.wait(131)
        self.wait(26 * HOURS)
        counts, maps = self.catalog.rows.counts(), self.sandbox.maps
        left = {
            "flows": self.totals.flows,
            "held": self.totals.held,
            "sessions": counts.sessions.any(),
            "pending": counts.pending.any(),
            "bindings": self.catalog.bindings.array["flows"].any(),
            "index": any(maps.flow_index.read()[1].tobytes()),
            "spills": any(maps.flow_spills.read()[1].tobytes()),
            "visits": maps.visits.list_keys(),
        }
        for name in list(self.catalog.listings):
            self.catalog.remove(name)
        self.catalog.bindings.collect(math.inf)
        self.sandbox.sessions.expire_affinities()
        for key in maps.newcomers.list_keys():  # which only ever make way for others
            maps.newcomers.discard(key)
        for name in _SERVICE_MAPS:
            left[name] = getattr(maps, name).list_keys()
        if leaks := {name: value for name, value in left.items() if value}:
            self._load()  # or every later test would fail too
        assert not leaks


class Flow:
    """Plays a client and its backend."""

    def __init__(self, bench, ends):
        self.bench, self.ends = bench, ends
        self.seen = None
        """The ends, as the backend last saw them."""

    def send(self, flags=ACK):
        """The number of the backend that got the packet, "refused" or "dropped"."""
        outcome = self.bench.arrive(self.ends.frame(flags))
        if outcome.verdict == "drop":
            return "dropped"
        seen = Ends.of(outcome.frame)
        if seen.destination == self.ends.source:
            return "refused"
        assert seen.destination != self.ends.destination, "the packet was left alone"
        self.seen = seen
        return int(seen.destination.replace(":", ".").rpartition(".")[2])

    def reply(self, flags=ACK):
        """Whether the backend's packet reaches the client, from the VIP."""
        outcome = self.bench.from_backend(self.seen.reversed().frame(flags))
        return outcome.verdict != "drop" and Ends.of(outcome.frame) == self.ends.reversed()

    def open(self):
        self.backend = self.send(SYN)
        if isinstance(self.backend, int):
            assert self.reply(SYN | ACK)
            assert self.send() == self.backend
        return self

    def close(self):
        assert self.send(FIN | ACK) == self.backend
        assert self.reply(FIN | ACK)

    def works(self):
        return self.send() == self.backend and self.reply()
