"""One tick: readings and counts in, a Plan out."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts, Plan, Roster
from dispatcher.model.status import BackendState, Verdict
from dispatcher.placement import memory
from dispatcher.placement.columns import OWN, Flags
from dispatcher.placement.eligibility import Health, first_choice, tiers
from dispatcher.placement.explain import Outcome, explain
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.headroom import measure
from dispatcher.placement.learner import Learner
from dispatcher.placement.ranking import SlowStart, rank
from dispatcher.placement.rebalance import Rebalancer
from dispatcher.placement.sharing import Sharing
from dispatcher.placement.tables import Tables

_MERIT_SCALE = 256
"""Spreads a strain over the range and precision that the kernel keeps."""
_DOWN_PENALTY = 1000
"""Keeps a last resort of one group behind the full but healthy backends of another."""
_UNCLAIMED_FOR = 3600
"""Seconds for which what was learned of a Service waits for it to be configured again."""


class Placer:
    """Decides where the next sessions of every Service should go."""

    def __init__(self, learned: Mapping[str, Any] | None = None) -> None:
        self._memories = memory.parse(learned)
        self._services: dict[str, Watched] = {}
        self._numbered: dict[int, Watched] = {}
        self._changed: dict[str, Roster | None] = {}
        self._fleet, self._health, self._tables = Fleet(), Health(), Tables()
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
        sharing = self._sharing
        self._follow_health(up)
        alive = up | self._health.last_resort
        usable = fleet.willing & alive
        held = (counts.sessions + counts.reserved).astype(np.float32)

        learner.observe(now, elapsed, loads, counts, sharing)
        readings = learner.readings
        headroom = measure(fleet, learner, sharing, loads, held, usable)
        silent = np.logical_or.reduce(readings.missing[OWN])
        ranking = rank(fleet, headroom, held, learner.brief, usable, silent)
        ranking = self._slow_start.advance(fleet, ranking, held, usable, elapsed)

        # The kernel debits rows, not devices. So the rows on one device take turns: each stands a
        # session behind the one before it, and pays for a whole round when it is chosen.
        places = sharing.siblings.places(
            np.where(usable & ~headroom.strained, ranking.strain, np.inf)
        )
        turn = np.minimum((places * headroom.own.binding).max(0), ranking.sharers - 1)
        strain = ranking.strain + turn * ranking.step + _DOWN_PENALTY * ~up
        step = np.minimum((ranking.step * ranking.sharers).astype(float) * _MERIT_SCALE, 2**15 - 1)

        capacity, tier = headroom.capacity(fleet, held, places), tiers(fleet, readings, up)
        has_room = usable & (held < capacity)
        wanted = ranking.appetite * first_choice(fleet, has_room, tier)
        plan = Plan(
            usable=usable,
            failed=~alive & (fleet.service > 0),
            capacity=capacity,
            tier=tier,
            merit=(step * held - strain * _MERIT_SCALE).clip(-(2**30), 2**30),
            step=step,
            tables=self._tables.rebuild(wanted, usable, up),
        )
        cold = self._slow_start.cold
        self._outcome = Outcome(plan, headroom, held, up.copy(), has_room, ranking.appetite, cold)
        self._rebalancer.observe(now, headroom.strained)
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
        lags = self._learner.lags.settled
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
            self._learner.begin_service(name, number, remembered)
        added = {each.backend.name: each.row for each in roster.members if each.row not in kept}
        self._learner.begin_rows(added, remembered, counts)
        self._health.review(watched, self._fleet.willing)
        self._tables.watch(roster)

    def _follow_health(self, up: Flags) -> None:
        changed = self._fleet.service[up != self._health.up]
        self._health.up[:] = up
        for number in set(changed.tolist()) - {0}:
            self._health.review(self._numbered[number], self._fleet.willing)
            self._tables.review(self._numbered[number].roster)


def _same_rows(old: Roster, new: Roster) -> set[int]:
    names = {member.row: member.backend.name for member in old.members}
    return {member.row for member in new.members if names.get(member.row) == member.backend.name}
