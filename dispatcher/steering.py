"""The loop's body: readings, health and counts in; a plan out, to the kernel."""

import asyncio
import logging
from pathlib import Path

import numpy as np

from dispatcher.datapath import Datapath
from dispatcher.health import HealthMonitor
from dispatcher.load import LoadMonitor
from dispatcher.model.errors import HostError
from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts, Member, Roster
from dispatcher.model.service import Override
from dispatcher.model.status import BackendStatus, Verdict
from dispatcher.placement import Placer
from dispatcher.state import StateFile

log = logging.getLogger(__name__)

_LEARNED_VERSION = 1


class Steering:
    counts: Counts
    _loads: Loads

    def __init__(self, datapath: Datapath, state_dir: Path) -> None:
        self._datapath = datapath
        self._learned = StateFile(state_dir / "learned.json", _LEARNED_VERSION)
        self.load, self.health = LoadMonitor(), HealthMonitor()
        self._placer = Placer(self._learned.load())
        self.problem = self._learned.problem
        self.is_behind = True
        """A Service has changed since the last tick."""
        self.ticked_at = 0.0

    def watch(self, roster: Roster) -> None:
        for watcher in (self.load, self.health, self._placer):
            watcher.watch(roster)
        self.is_behind = True

    def forget(self, service: str) -> None:
        for watcher in (self.load, self.health, self._placer):
            watcher.forget(service)
        self.is_behind = True

    def tick(self, now: float) -> None:
        self.counts = self._datapath.catalog.rows.counts()
        self._loads = self.load.sample(len(self.counts.sessions), now)
        up = self.health.sample(self.counts, now)
        self._datapath.publish(self._placer.tick(now, self._loads, self.counts, up))
        self.is_behind, self.ticked_at = False, now
        for row in self._placer.evictions(now):
            service, member = self._datapath.catalog.owners[row]
            log.info("rebalancing: ending a session of %s on %s", service, member.backend.name)
            self._datapath.sessions.evict_one(row)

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
        return [
            self._describe(roster, each, verdicts[each.row], overrides.get(each.backend.name))
            for each in roster.members
        ]

    def _describe(
        self, roster: Roster, member: Member, verdict: Verdict, override: Override | None
    ) -> BackendStatus:
        row, backend = member.row, member.backend
        taken = self._loads.taken[row][~np.isnan(self._loads.usage[row])].tolist()
        rules = enumerate(roster.service.policy.rules, 1)
        return BackendStatus(
            **vars(verdict),
            name=backend.name,
            addresses=tuple(map(str, backend.addresses)),
            delivery=member.delivery,
            weight=backend.weight,
            override=override,
            sessions=self._datapath.catalog.rows.sessions(row),
            load=self._loads.known(row),
            load_age=round(max(0, self.ticked_at - min(taken)), 2) if taken else None,
            load_problems=self.load.problems(row),
            health=self.health.describe(row),
            rules=tuple(n for n, rule in rules if rule.backends.items() <= backend.labels.items()),
        )
