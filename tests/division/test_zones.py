"""Sessions between groups, through the kernel's own programs."""

import asyncio
from collections import Counter
from ipaddress import ip_address
from itertools import count

import numpy as np
import pytest

from dispatcher.datapath.sandbox import ACK, RST, SYN, Sandbox
from dispatcher.model.load import Loads
from dispatcher.model.policy import Algorithm
from dispatcher.model.service import Service
from dispatcher.placement import Placer
from dispatcher.placement.zones import Zoning

VIP = ip_address("192.0.2.10")
WEIGHTS = [{"name": "a", "weight": 6}, {"name": "b", "weight": 3}]
WEIGHTED = {"by": "rack", "type": "Weighted", "overrides": WEIGHTS}
CLIENTS = count(int(ip_address("100.64.0.1")))


class Racks:
    """The group `""` has no label."""

    def __init__(self, sandbox):
        self.sandbox, self.placer, self.zoning = sandbox, Placer(), Zoning()
        self.name = f"service-{next(CLIENTS)}"  # Sessions outlive a Service, under its name.
        self.now, self.down, self.backends = 0.0, set(), {}

    def serve(self, sizes, **policy):
        backends = [
            {
                "name": f"x{rack}{n}",
                "addresses": [ip_address("10.0.0.1") + sum(rack.encode()) * 1000 + n],
                "labels": {"rack": rack} if rack else {},
            }
            for rack, size in sizes.items()
            for n in range(size)
        ]
        keys = {"name": self.name, "vips": [VIP], "ports": [{"port": 80}], "backends": backends}
        roster = self.sandbox.put(Service(**keys, policy=policy))
        self.backends = {each.row: each.backend for each in roster.members}
        self.placer.watch(roster)
        self.zoning.watch(roster)
        self.tick()

    def rack(self, row):
        return self.backends[row].labels.get("rack", "") if row else None

    def tick(self):
        self.now += 0.1
        counts = self.sandbox.catalog.rows.counts()
        up = np.ones(len(counts.sessions), bool)
        up[[row for row in self.backends if self.rack(row) in self.down]] = False
        plan = self.placer.tick(self.now, Loads.unknown(len(up)), counts, up)
        self.sandbox.catalog.publish(self.zoning.steer(plan, counts, counts.sessions))

    def call(self, sessions, *, tick_every=10**9, flags=(ACK,)):
        """How many went to each rack; None for those refused."""
        self.rows = Counter()
        for n in range(1, sessions + 1):
            client = next(CLIENTS)
            row = self.sandbox.send(client, 1234, VIP, 80, SYN)
            self.rows[row] += 1
            for each in flags if row else ():
                self.sandbox.send(client, 1234, VIP, 80, each)
            if n % tick_every == 0:
                self.tick()
        return Counter(map(self.rack, self.rows.elements()))


@pytest.fixture(scope="module")
def sandbox():
    return asyncio.run(Sandbox.create(seed=7))


@pytest.fixture
def racks(sandbox):
    racks = Racks(sandbox)
    yield racks
    sandbox.catalog.remove(racks.name)


@pytest.mark.parametrize("algorithm", Algorithm)
@pytest.mark.parametrize("sizes", [(1, 3, 8), (2, 30, 300)], ids=["small", "large"])
def test_a_burst_follows_the_weights_whatever_the_sizes(racks, algorithm, sizes):
    racks.serve(dict(zip("abc", sizes, strict=True)), distribution=WEIGHTED, algorithm=algorithm)
    assert racks.call(1000) == {"a": 600, "b": 300, "c": 100}


@pytest.mark.parametrize("tick_every", [1, 3, 17, 1000])
@pytest.mark.parametrize("weighted", [True, False])
def test_sessions_that_end_at_once_take_turns_too(racks, tick_every, weighted):
    racks.serve({"a": 1, "b": 3, "c": 2}, distribution=WEIGHTED if weighted else {"by": "rack"})
    found = racks.call(300, tick_every=tick_every, flags=(ACK, RST))
    expected = (180, 90, 30) if weighted else (100, 100, 100)
    assert [found[rack] for rack in "abc"] == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("algorithm", ["Balance", "LeastSessions", "RoundRobin", "Hash"])
def test_the_algorithm_works_within_the_group(racks, algorithm):
    racks.serve({"a": 4, "b": 4}, distribution={"by": "rack"}, algorithm=algorithm)
    racks.call(800)
    assert list(racks.rows.values()) == pytest.approx(
        [100] * 8, abs=35 if algorithm == "Hash" else 1
    )


def test_ordered_fills_each_group_and_then_those_with_no_label(racks):
    order = {"by": "rack", "type": "Ordered", "order": ["c", "a"]}
    racks.serve({"": 1, "a": 2, "b": 1, "c": 1}, distribution=order, maxSessions=3)
    expected = [*"cccaaaaaabbb", "", "", "", None]
    assert [next(iter(racks.call(1))) for _ in expected] == expected


def test_bounds_hold_during_a_burst(racks):
    bounds = {"type": "LimitRange", "limitRange": {"min": 5, "max": 20}}
    racks.serve({"a": 2, "b": 2, "c": 2}, distribution=WEIGHTED, balance=bounds)
    assert racks.call(15) == {"a": 5, "b": 5, "c": 5}
    assert racks.call(50) == {"a": 15, "b": 15, "c": 15, None: 5}


def test_a_bound_holds_when_every_handshake_starts_before_any_ends(racks):
    bounds = {"type": "Classful", "classful": {"hardLimit": 4}}
    racks.serve({"a": 2, "b": 2}, distribution={"by": "rack"}, balance=bounds)
    clients = [next(CLIENTS) for _ in range(30)]
    for flag in (SYN, ACK):
        for client in clients:
            racks.sandbox.send(client, 1234, VIP, 80, flag)
    assert racks.sandbox.catalog.rows.counts().sessions[list(racks.backends)].sum() == 8


def test_a_group_that_joins_or_returns_catches_up(racks):
    racks.serve({"a": 1, "b": 1}, distribution={"by": "rack"})
    racks.call(10)
    racks.serve({"a": 1, "b": 1, "c": 1}, distribution={"by": "rack"})
    assert racks.call(5) == {"c": 5}
    racks.down = {"a"}
    racks.tick()
    assert racks.call(4) == {"b": 2, "c": 2}
    racks.down = set()
    racks.tick()
    assert racks.call(2) == {"a": 2}


def test_bounds_go_with_the_policy(racks):
    bounds = {"type": "LimitRange", "limitRange": {"max": 1}}
    racks.serve({"a": 1}, distribution={"by": "rack"}, balance=bounds)
    assert racks.call(2) == {"a": 1, None: 1}
    racks.serve({"a": 1})
    assert racks.call(2) == {"a": 2}
