"""A Placer with backends whose load follows their sessions, stepped by hand."""

from collections import deque

import numpy as np

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import Counts, Delivery, Member, Roster
from dispatcher.model.service import Service
from dispatcher.placement import Placer

TICK = 0.1


def roster(backends, *, name="app", rows=None, groups=None, **policy):
    """`backends` is a count, or each one's own keys."""
    specs = [{}] * backends if isinstance(backends, int) else backends
    rows = list(rows or range(len(specs)))
    service = Service.model_validate(
        {
            "name": name,
            "vips": ["192.0.2.1"],
            "ports": [{"port": 80}],
            "policy": policy,
            "backends": [
                {"name": f"pod-{index}", "address": f"10.0.0.{index + 1}"} | spec
                for index, spec in enumerate(specs)
            ],
        }
    )
    members = [Member(*each, Delivery.NAT) for each in zip(rows, service.backends, strict=True)]
    return Roster(service, tuple(members), groups or {rows[0]: tuple(rows)})


class Bench:
    def __init__(self, *rosters, rows=None, learned=None, lag=0.0, noise=0.0):
        rows = rows or 1 + max(member.row for each in rosters for member in each.members)
        shape = (rows, len(Gauge))
        self.placer, self.rosters, self.tables = Placer(learned), {}, {}
        self.base = np.full(shape, np.nan)
        """Usage with no sessions."""
        self.cost = np.zeros(shape)
        self.loads = Loads.unknown(rows)
        self.counts, self.up = Counts(*np.zeros((7, rows), np.int64)), np.ones(rows, bool)
        self.sessions = self.counts.sessions
        self.now, self.random, self._noise = 1000.0, np.random.default_rng(7), noise
        self._past = deque(maxlen=round(lag / TICK) + 1)
        for each in rosters:
            self.watch(each)

    def watch(self, roster):
        self.rosters[roster.service.name] = roster
        self.placer.watch(roster)

    def set(self, gauge, base, cost=0.0, device=0):
        self.base[:, gauge], self.cost[:, gauge], self.loads.device[:, gauge] = base, cost, device
        self.loads.expected[:, gauge] |= ~np.isnan(self.base[:, gauge])
        return self

    def usage(self):
        """The true figures, which readings show later."""
        work = self.cost * self.sessions[:, None]
        for gauge in np.flatnonzero(self.loads.device.any(0)):
            device = self.loads.device[:, gauge]
            shared = np.bincount(device, work[:, gauge])[device]
            work[:, gauge] = np.where(device > 0, shared, work[:, gauge])
        return self.base + work

    def run(self, seconds=TICK):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self._past.append(self.usage())
            noise = self.random.normal(0, self._noise, self.base.shape)
            self.loads.usage[:] = np.maximum(self._past[0] + noise, 0)
            self.loads.taken[:] = self.now
            self.plan = self.placer.tick(self.now, self.loads, self.counts, self.up)
            self.tables |= self.plan.tables
        return self

    def open(self, count=1, service="app"):
        """Place sessions by the rule that Plan states, and return how many each row got."""
        plan, roster, before = self.plan, self.rosters[service], self.sessions.copy()
        rows = [member.row for member in roster.members if plan.usable[member.row]]
        for _ in range(count):
            taken = self.sessions + self.counts.reserved
            tier = {row: -int(plan.tier[row]) for row in rows if taken[row] < plan.capacity[row]}
            if not tier and roster.service.policy.when_full == "Spread":
                tier = dict.fromkeys(rows, 0)
            if tier:
                score = plan.merit - plan.step * taken
                self.start(max(tier, key=lambda row: (tier[row], score[row])))
        return (self.sessions - before).tolist()

    def start(self, row, count=1):
        self.sessions[row] += count
        self.counts.started[row] += count

    def teach(self, rounds=6, seconds=2):
        """Start and end sessions everywhere, so that lags and costs are learned."""
        self.run(1)
        for _ in range(rounds):
            for change in (1, 1, -2):
                for row in range(len(self.up)):
                    self.sessions[row] += change
                    self.counts.started[row] += max(change, 0)
                    self.run(self.random.uniform(0, 1))
                self.run(seconds)
        return self.run(16)

    def verdicts(self, service="app"):
        return list(self.placer.verdicts(service).values())

    def shares(self, group=0):
        table = self.tables[group]
        return np.bincount(table, minlength=len(self.up)) / len(table)
