"""One tick: readings and counts in, a Plan out."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import UNLIMITED, Counts, Plan, Roster
from dispatcher.model.status import BackendState, Verdict
from dispatcher.placement import memory
from dispatcher.placement.columns import OWN, Columns, Flags, Floats, Ints, column
from dispatcher.placement.explain import Outcome, explain
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.headroom import Headroom, measure
from dispatcher.placement.learner import Learner
from dispatcher.placement.ranking import SlowStart, rank
from dispatcher.placement.rebalance import Rebalancer
from dispatcher.placement.sharing import Sharing
from dispatcher.placement.tables import Tables

_MERIT_SCALE = 1024
"""Spreads a strain over the range and precision that the kernel keeps."""
_TIERS_A_DEVICE = 4096
"""One for each backend that a Service may have."""
_LAST_TIER = 0xFFFF
_UNCLAIMED_FOR = 3600
"""Seconds for which what was learned of a Service waits for it to be configured again."""


class _Health(Columns):
    up = column(True, dtype=bool)
    last_resort = column(False, dtype=bool)
    """Is in a group with no healthy backend. The check is then likelier wrong than they all are."""

    def review(self, watched: Watched, willing: Flags) -> None:
        self.last_resort[watched.rows] = False
        for members in watched.roster.groups.values():
            rows = list(members)
            if not (self.up[rows] & willing[rows]).any():
                self.last_resort[rows] = True


class Placer:
    """Decides where the next sessions of every Service should go."""

    def __init__(self, learned: Mapping[str, Any] | None = None) -> None:
        self._memories = memory.parse(learned)
        self._services: dict[str, Watched] = {}
        self._numbered: dict[int, Watched] = {}
        self._changed: dict[str, Roster | None] = {}
        self._fleet, self._health, self._tables = Fleet(), _Health(), Tables()
        self._slow_start, self._rebalancer = SlowStart(), Rebalancer()
        self._learner = Learner(self._fleet)
        self._sharing: Sharing | None = None
        self._outcome: Outcome | None = None
        self._now: float | None = None
        self._uptime = 0.0

    def watch(self, roster: Roster) -> None:
        """Add or replace a Service, from the next tick on."""
        self._changed[roster.service.name] = roster

    def forget(self, service: str) -> None:
        self._changed[service] = None

    def tick(self, now: float, loads: Loads, counts: Counts, up: Flags) -> Plan:
        elapsed = 0.0 if self._now is None else max(now - self._now, 0.0)
        self._now, self._uptime = now, self._uptime + elapsed
        fleet, learner = self._fleet, self._learner
        if self._changed or len(up) != fleet.length or self._outcome is None:
            self._apply_changes(counts)
        if self._sharing is None or not np.array_equal(self._sharing.numbers, loads.device):
            self._sharing = Sharing(loads.device, fleet.service)
        self._follow_health(up)
        alive = up | self._health.last_resort
        usable = fleet.willing & alive
        held = (counts.sessions + counts.reserved).astype(np.float32)

        learner.observe(now, elapsed, loads, counts, self._sharing)
        readings = learner.readings
        headroom = measure(fleet, readings, learner.costs, self._sharing, loads, held, usable)
        ranking = rank(fleet, headroom, held, learner.brief, usable, readings.missing[OWN].any(0))
        strain = ranking.strain + self._slow_start.handicap(fleet, ranking.strain, usable, elapsed)
        strain += (headroom.off_target & fleet.heeds_load) + np.float32(100) * ~up
        capacity = self._capacity(headroom, held, strain, usable)
        has_room = usable & (held < capacity)
        tier = np.where(up, self._tiers(), _LAST_TIER).astype(np.uint16)

        cold = self._slow_start.cold
        appetite = ranking.appetite * (1 - np.float32(0.75) * cold * fleet.counts_only)
        step = np.minimum(ranking.step.astype(float) * _MERIT_SCALE, 2**15 - 1)
        plan = Plan(
            usable=usable,
            failed=~alive & (fleet.service > 0),
            capacity=capacity.astype(np.int32),
            tier=tier,
            merit=(step * held - strain * _MERIT_SCALE).clip(-(2**30), 2**30),
            step=step,
            tables=self._tables.rebuild(appetite * self._first_choice(has_room, tier), usable, up),
        )
        self._outcome = Outcome(plan, headroom, held, up.copy(), has_room, appetite, cold)
        self._rebalancer.observe(now, self._outcome)
        return plan

    def verdicts(self, service: str) -> dict[int, Verdict]:
        """By row, as of the last tick."""
        verdicts = {}
        if self._outcome and (watched := self._services.get(service)):
            verdicts = explain(watched, self._outcome, self._fleet, self._learner)
        if roster := self._changed.get(service):
            new = Verdict(state=BackendState.READY, share=0, reason="just added")
            return {member.row: verdicts.get(member.row, new) for member in roster.members}
        return verdicts

    def evictions(self, now: float) -> list[int]:
        """The rows that should each lose one session now, under a policy's `rebalance`."""
        if not self._outcome:
            return []
        lags = self._learner.lags.start
        chosen = (
            self._rebalancer.choose(now, watched, self._outcome, float(lags[watched.number]))
            for name, watched in self._services.items()
            if watched.roster.service.policy.rebalance and name not in self._changed
        )
        return [row for row in chosen if row is not None]

    def learned(self) -> dict[str, Any]:
        """What to give the next Placer after a reboot, as JSON types."""
        unclaimed = self._memories if self._uptime < _UNCLAIMED_FOR else {}
        current = {name: self._learner.remember(each) for name, each in self._services.items()}
        return memory.dump(unclaimed | current)

    def _apply_changes(self, counts: Counts) -> None:
        by_row = (self._fleet, self._health, self._slow_start, self._rebalancer)
        for columns in by_row:
            columns.grow(len(counts.sessions))
        self._learner.grow(len(counts.sessions), self._fleet.services)

        # Rows and groups pass between Services, so all must let go before any takes hold.
        kept: dict[str, set[int]] = {}
        for name, roster in self._changed.items():
            if old := self._services.get(name):
                kept[name] = _same_rows(old.roster, roster) if roster else set()
                gone = np.array([row for row in old.rows if row not in kept[name]], np.intp)
                for state in (*by_row, self._learner):
                    state.reset(gone)
                self._tables.forget(old.roster)
            if not roster:
                self._memories.pop(name, None)
                if old:
                    del self._services[name], self._numbered[old.number]
        for name, roster in self._changed.items():
            if roster:
                self._adopt(roster, kept.get(name, set()), counts)
        self._changed.clear()
        self._sharing = None

    def _adopt(self, roster: Roster, kept: set[int], counts: Counts) -> None:
        name = roster.service.name
        old = self._services.get(name)
        number = old.number if old else next(n for n in count(1) if n not in self._numbered)
        watched = Watched(roster, number, np.array([each.row for each in roster.members], np.intp))
        self._services[name] = self._numbered[number] = watched
        self._fleet.configure(watched)
        self._learner.grow(self._fleet.length, self._fleet.services)
        remembered = self._memories.get(name) or memory.ServiceMemory()
        if not old:
            self._learner.begin_service(number, remembered)
        added = {each.row: each.backend.name for each in roster.members if each.row not in kept}
        self._learner.begin_rows(added, remembered, counts)
        self._health.review(watched, self._fleet.willing)
        self._tables.watch(roster)

    def _follow_health(self, up: Flags) -> None:
        changed = self._fleet.service[up != self._health.up]
        self._health.up[:] = up
        for number in set(changed.tolist()) - {0}:
            self._health.review(self._numbered[number], self._fleet.willing)
            self._tables.review(self._numbered[number].roster)

    def _capacity(self, headroom: Headroom, held: Floats, strain: Floats, usable: Flags) -> Ints:
        fleet = self._fleet
        assert self._sharing is not None
        strained = headroom.over | headroom.off_target
        room = headroom.whole_sessions(self._sharing, np.where(usable & ~strained, strain, np.inf))
        capacity = np.maximum(held.astype(np.int64) + room.astype(np.int64), 0) * ~strained
        return np.minimum(np.where(fleet.heeds_load, capacity, UNLIMITED), fleet.max_sessions)

    def _tiers(self) -> Ints:
        """A backend counts as the most preferred device that it has."""
        fleet, readings = self._fleet, self._learner.readings
        gpu, vpu, cpu = fleet.preference
        unlisted = fleet.preference.max(0)
        has_gpu, has_vpu = (
            readings.live[gauge] | readings.missing[gauge] for gauge in (Gauge.GPU, Gauge.VPU)
        )
        device = np.minimum(np.where(has_gpu, gpu, unlisted), np.where(has_vpu, vpu, unlisted))
        device = np.where(has_gpu | has_vpu, device, cpu)
        return device.astype(np.int32) * _TIERS_A_DEVICE + fleet.turn

    def _first_choice(self, has_room: Flags, tier: Any) -> Flags:
        """The backends with room in the best tier of their Service that has any."""
        service = self._fleet.service
        best = np.full(self._fleet.services, _LAST_TIER, np.uint16)
        np.minimum.at(best, service[has_room], tier[has_room])
        first: Flags = has_room & (tier == best[service])
        return first


def _same_rows(old: Roster, new: Roster) -> set[int]:
    names = {member.row: member.backend.name for member in old.members}
    return {member.row for member in new.members if names.get(member.row) == member.backend.name}
