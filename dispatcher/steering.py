"""The loop's body: readings, health and counts in; a plan out, to the kernel."""

import asyncio
import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dispatcher.datapath import Datapath
from dispatcher.health import HealthMonitor
from dispatcher.load import LoadMonitor
from dispatcher.load.sites import SiteMonitor
from dispatcher.model.errors import ConflictError, HostError
from dispatcher.model.load import Loads, Report
from dispatcher.model.plan import Counts, Delivery, Member, Plan, Roster
from dispatcher.model.service import Override
from dispatcher.model.status import BackendState, BackendStatus, Verdict
from dispatcher.placement import Placer
from dispatcher.placement.overflow import Overflow, without_sites
from dispatcher.placement.zones import Zoning
from dispatcher.pool import PoolNode
from dispatcher.pool.reports import pooled_shares
from dispatcher.state import StateFile

log = logging.getLogger(__name__)

_LEARNED_VERSION = 1
_MOST_LOAD_PROBLEMS = 10
_BLIND_TICKS = 30  # every source takes a moment to give its first reading


class Steering:
    counts: Counts
    _loads: Loads
    _plan: Plan

    def __init__(self, datapath: Datapath, pool: PoolNode, state_dir: Path) -> None:
        self._datapath, self._pool = datapath, pool
        self._unready: dict[str, list[int]] = {}
        self._learned = StateFile(state_dir / "learned.json", _LEARNED_VERSION)
        self.load, self.health, self.sites = LoadMonitor(), HealthMonitor(), SiteMonitor()
        self._overflow, self._zoning = Overflow(), Zoning()
        self._placer = Placer(self._learned.load())
        self.problem = self._learned.problem
        self.is_behind = True
        """A Service has changed since the last tick."""
        self.ticked_at = 0.0
        self._blind_ticks = np.zeros(0, np.int64)

    def watch(self, roster: Roster) -> None:
        # A peer measures and checks its own backends.
        ours = tuple(each for each in roster.members if each.delivery is not Delivery.PEER)
        self.health.watch(replace(roster, members=ours))
        self.load.watch(without_sites(replace(roster, members=ours)))
        self._placer.watch(without_sites(roster))
        for watcher in (self._pool, self.sites, self._overflow, self._zoning):
            watcher.watch(roster)
        self._unready.pop(roster.service.name, None)
        if unready := [each.row for each in roster.members if not each.backend.ready]:
            self._unready[roster.service.name] = unready
        self.is_behind = True

    def forget(self, service: str) -> None:
        monitors = self.load, self.health, self.sites
        for watcher in (*monitors, self._placer, self._pool, self._overflow, self._zoning):
            watcher.forget(service)
        self._unready.pop(service, None)
        self.is_behind = True

    def push(self, member: Member, report: Report) -> None:
        if member.delivery is Delivery.PEER:
            name, node = member.backend.name, member.backend.node
            raise ConflictError(f"{name} lives behind {node}: push its load to that node")
        if member.backend.site:
            raise ConflictError(f"{member.backend.name} is another site: it reports its own room")
        self.load.push(member.row, report)

    def tick(self, now: float) -> None:
        self.counts = self._datapath.catalog.rows.counts()
        self._loads = self.load.sample(len(self.counts.sessions), now)
        is_blind = (self._loads.expected & np.isnan(self._loads.usage)).any(axis=1)
        self._blind_ticks.resize(len(self.counts.sessions), refcheck=False)
        self._blind_ticks = (self._blind_ticks + 1) * is_blind
        up = self.health.sample(self.counts, now)
        for rows in self._unready.values():
            up[rows] = False
        place = functools.partial(self._placer.tick, now, self._loads)
        plan = self._pool.decide(place, self.counts, self._loads, up, now)
        assert plan.elsewhere is not None
        taken = self.counts.sessions + self.counts.reserved + plan.elsewhere
        plan = self._overflow.steer(plan, taken, up, self.sites.sample(now), now)
        self._plan = self._zoning.steer(plan, self.counts, taken)
        self._datapath.publish(self._plan)
        self._pool.review()
        self.is_behind, self.ticked_at = False, now
        for row in self._placer.evictions(now):
            service, member = self._datapath.catalog.owners[row]
            log.info("rebalancing: ending a session of %s on %s", service, member.backend.name)
            self._datapath.sessions.evict_one(row)

    def load_problems(self) -> dict[str, str]:
        """Why readings are missing, for the first few backends that have lacked one for a while."""
        rows = np.flatnonzero(self._blind_ticks > _BLIND_TICKS)
        owners = self._datapath.catalog.owners
        return {
            f"the load of {owners[row][0]}/{owners[row][1].backend.name}": "; ".join(causes)
            for row in rows[:_MOST_LOAD_PROBLEMS].tolist()
            if row in owners and (causes := self.load.problems(row))
        }

    async def save(self) -> None:
        try:
            await asyncio.to_thread(self._learned.save, self._placer.learned())
        except HostError as error:
            self.problem = str(error)
        else:
            self.problem = None

    def describe(self, roster: Roster, overrides: dict[str, Override]) -> list[BackendStatus]:
        """As of the last tick, but for the sessions, which are as of now."""
        verdicts = self._placer.verdicts(roster.service.name)
        shares = {row: each.share * bool(self._plan.usable[row]) for row, each in verdicts.items()}
        if any(each.delivery is Delivery.PEER for each in roster.members):
            shares = dict(
                zip(verdicts, pooled_shares(self._plan, self.counts, list(verdicts)), strict=True)
            )
        total = sum(shares.values()) or 1
        verdicts |= self._overflow.verdicts(roster.service.name)
        rules = list(enumerate(roster.service.policy.rules, 1))
        statuses = {}
        oldest = self._loads.oldest([each.row for each in roster.members])
        for member, read_at in zip(roster.members, oldest, strict=True):
            row, backend = member.row, member.backend
            facts = vars(verdicts[row]) | self._observed(member, verdicts[row], read_at)
            statuses[row] = BackendStatus(
                **facts | {"share": shares.get(row, 0) / total},
                name=backend.name,
                addresses=tuple(map(str, backend.addresses)),
                delivery=member.delivery,
                weight=backend.weight,
                override=overrides.get(backend.name),
                sessions=self._datapath.catalog.rows.sessions(row),
                rules=tuple(n for n, rule in rules if rule.selects(backend.labels)),
            )
        for adviser in (self._overflow, self._zoning):
            adviser.amend(roster.service.name, statuses)
        return list(statuses.values())

    def _observed(self, member: Member, verdict: Verdict, read_at: float) -> dict[str, Any]:
        row = member.row
        if member.delivery is Delivery.PEER:
            unknown: dict[str, Any] = {"load": {}, "load_age": None, "load_problems": ()}
            told = unknown | self._pool.describe(row, member.backend.node or "")
            is_ours_to_say = verdict.state is BackendState.DRAINING or told["health"] == "failing"
            return (
                told | {"state": verdict.state, "reason": verdict.reason}
                if is_ours_to_say
                else told
            )
        facts = {
            "load": self._loads.known(row),
            "load_age": round(max(0, self.ticked_at - read_at), 2) if read_at < math.inf else None,
            "load_problems": self.load.problems(row),
            "health": self.health.describe(row) if member.backend.ready else "not ready",
        }
        if self._pool.register.draining and member.delivery is Delivery.LOCAL:
            return facts | {"state": BackendState.DRAINING, "reason": "this node is draining"}
        return facts
