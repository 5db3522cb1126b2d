"""Other sites as backends: they take what the local pool has no room for.

The Placer never sees them. They stand in a tier behind every local backend, with the room that
they report, so the kernel spills at the very session that finds the pool full.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from dispatcher.model.plan import UNLIMITED, Plan, Roster
from dispatcher.model.sites import SiteReport
from dispatcher.model.status import BackendState, BackendStatus, Verdict
from dispatcher.placement.columns import Flags, Ints
from dispatcher.placement.eligibility import LAST_TIER

SETTLING = 2.0
"""Seconds for which a pool that load had filled must show room, before sessions come home."""
_EXCUSED = 10.0
"""A full site may refuse our probes too, and takes a few more to pass again."""
_UNSTATED_ROOM = 64
_MOST_ROOM = 10**6
_MERIT = -(2.0**29)
"""Below any local backend's: when all are full, a session stays."""


@dataclass(slots=True)
class _Site:
    is_willing: bool
    report: SiteReport = field(default_factory=SiteReport)
    capacity: int = 0
    taken: int = UNLIMITED
    is_up: bool = False
    full_at: float = -inf

    @property
    def room(self) -> int:
        return max(self.capacity - self.taken, 0) if self.is_willing and self.is_up else 0

    def update(self, report: SiteReport, taken: int, is_up: bool, now: float) -> None:
        if report is not self.report:
            # What we sent since the last tick may not be in the report yet.
            room = _UNSTATED_ROOM if report.room is None else min(report.room, _MOST_ROOM)
            self.capacity = min(self.taken, taken) + room if room else 0
        if report.room == 0 and not report.problem:
            self.full_at = now
        self.report, self.taken = report, taken
        self.is_up = is_up or now - self.full_at < _EXCUSED


@dataclass(slots=True)
class _Pool:
    rows: Ints
    max_sessions: int
    sites: dict[int, _Site]
    overloaded_at: float = -inf
    is_settling: bool = False
    is_spilling: bool = False


def without_sites(roster: Roster) -> Roster:
    if not (sites := {each.row for each in roster.members if each.backend.site}):
        return roster
    return replace(
        roster,
        members=tuple(each for each in roster.members if each.row not in sites),
        groups={n: tuple(r for r in rows if r not in sites) for n, rows in roster.groups.items()},
    )


class Overflow:
    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    def watch(self, roster: Roster) -> None:
        service = roster.service
        former = self._pools.pop(service.name, None)
        sites = {
            each.row: _Site(each.backend.weight > 0 and not each.backend.drain)
            for each in roster.members
            if each.backend.site
        }
        if sites:
            rows = np.array([each.row for each in roster.members if each.row not in sites], np.intp)
            cap = service.policy.max_sessions or UNLIMITED
            self._pools[service.name] = _Pool(
                rows, cap, sites, former.overloaded_at if former else -inf
            )

    def forget(self, service: str) -> None:
        self._pools.pop(service, None)

    def steer(
        self, plan: Plan, taken: Ints, up: Flags, reports: Mapping[int, SiteReport], now: float
    ) -> Plan:
        """Fill in the rows of sites, in a plan for the local pool. `taken` is pool-wide."""
        if not self._pools:
            return plan
        names = ("usable", "failed", "capacity", "tier", "merit", "step")
        plan = replace(plan, **{name: getattr(plan, name).copy() for name in names})
        for pool in self._pools.values():
            for row, site in pool.sites.items():
                site.update(reports[row], int(taken[row]), bool(up[row]), now)
                plan.usable[row] = site.room > 0
                # Its sessions outlive its daemon, so silence alone does not move them.
                plan.failed[row] = not site.is_up and site.report.problem is not None
                plan.capacity[row], plan.tier[row] = site.capacity, LAST_TIER - 1
                plan.merit[row], plan.step[row] = _MERIT + site.capacity, 1
            _make_way(pool, plan, taken, now)
        return plan

    def verdicts(self, service: str) -> dict[int, Verdict]:
        """Of the sites, by row. `amend` gives them their shares."""
        sites = self._pools[service].sites if service in self._pools else {}
        return {row: _verdict(site) for row, site in sites.items()}

    def amend(self, service: str, statuses: dict[int, BackendStatus]) -> None:
        pool = self._pools.get(service)
        if not pool or not pool.is_spilling:
            return
        total = sum(site.room for site in pool.sites.values())
        for row, status in statuses.items():
            if site := pool.sites.get(row):
                share = site.room / total
                reason = "takes what the full pool can't" if share else status.reason
                statuses[row] = status.model_copy(update={"share": share, "reason": reason})
            elif status.state is BackendState.READY and pool.is_settling:
                reason = "was full a moment ago"
                changes = {"state": BackendState.FULL, "share": 0.0, "room": 0.0, "reason": reason}
                statuses[row] = status.model_copy(update=changes)
            else:
                reason = status.reason.replace(", but so are the others", "")
                statuses[row] = status.model_copy(update={"share": 0.0, "reason": reason})


def _make_way(pool: _Pool, plan: Plan, taken: Ints, now: float) -> None:
    """While a site has room, call full what is down, and what may only seem to have room."""
    is_down = plan.tier[pool.rows] == LAST_TIER
    rows = pool.rows[plan.usable[pool.rows] & ~is_down]
    is_full = bool((taken[rows] >= plan.capacity[rows]).all())
    if is_full and (taken[rows] < pool.max_sessions).any():  # A count, unlike a reading, is exact.
        pool.overloaded_at = now
    can_spill = any(site.room for site in pool.sites.values())
    pool.is_settling = can_spill and now - pool.overloaded_at < SETTLING
    pool.is_spilling = can_spill and (is_full or pool.is_settling)
    if can_spill:
        plan.capacity[pool.rows if pool.is_settling else pool.rows[is_down]] = 0


def _verdict(site: _Site) -> Verdict:
    if not site.is_willing:
        state, reason = BackendState.DRAINING, "draining"
    elif site.report.problem:
        state, reason = BackendState.DOWN, f"a silent site gets no sessions: {site.report.problem}"
    elif not site.is_up:
        state, reason = BackendState.DOWN, "fails its health check"
    elif not site.room:
        state, reason = BackendState.FULL, "the site is full"
    else:
        state, reason = BackendState.READY, "in reserve until the local pool is full"
    room = None if site.room and site.report.room is None else site.room
    return Verdict(state=state, share=0, room=room, reason=reason)
