"""A policy's `distribution` and `balance`, as the kernel's zones."""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from dispatcher.model.plan import UNLIMITED, Counts, Plan, Roster, Rung, Zones
from dispatcher.model.status import BackendState, BackendStatus
from dispatcher.placement.columns import Ints
from dispatcher.placement.division import UNNAMED, Ladder, ladders, priority

_TIE_BREAK = 2.0**-16
"""Zones that tied would share their draws, and upset the rotation within each."""
_ALMOST = 0.99
"""A whole turn's handicap would tie with a zone that holds one session more."""


@dataclass(slots=True)
class _Zone:
    name: str
    rows: list[int]
    ladder: Ladder
    held: int = 0
    is_open: bool = False
    """Has a backend with room."""
    handicap: float = 0

    @property
    def number(self) -> int:
        return self.rows[0]

    @property
    def rung(self) -> Rung | None:
        return next((each for each in self.ladder if self.held < each.until), None)


class Zoning:
    def __init__(self) -> None:
        self._zones: dict[str, list[_Zone]] = {}
        self._unsent: dict[str, list[_Zone]] = {}
        self._of_row = np.zeros(0, np.uint16)
        self._ended = np.zeros(0, np.int64)

    def watch(self, roster: Roster) -> None:
        name, policy = roster.service.name, roster.service.policy
        self.forget(name)
        if policy.distribution is None:
            return
        rows = defaultdict(list)
        for member in roster.members:
            rows[member.backend.labels.get(policy.distribution.by, UNNAMED)].append(member.row)
        by_group = ladders(sorted(rows), policy.distribution, policy.balance).items()
        zones = [_Zone(group, sorted(rows[group]), ladder) for group, ladder in by_group]
        self._zones[name] = self._unsent[name] = zones

    def forget(self, service: str) -> None:
        if self._zones.pop(service, None) is not None:
            self._unsent[service] = []

    def steer(self, plan: Plan, counts: Counts, taken: Ints) -> Plan:
        """`counts` are this node's, and `taken` is of the whole pool."""
        if not self._zones:
            self._unsent.clear()
            return plan
        length, total_ended = len(plan.usable), counts.started - counts.sessions
        if self._unsent or len(self._of_row) != length:
            self._of_row, self._ended = np.zeros(length, np.uint16), total_ended
            for zones in self._zones.values():
                for zone in zones:
                    self._of_row[zone.rows] = zone.number
        by_row = (
            taken,
            plan.usable & (taken < plan.capacity),
            np.maximum(total_ended - self._ended, 0),
        )
        held, roomy, ended = (np.bincount(self._of_row, each, length) for each in by_row)
        self._ended = total_ended

        handicap = np.zeros(length)
        for zones in self._zones.values():
            for zone in zones:
                zone.held, zone.is_open = int(held[zone.number]), bool(roomy[zone.number])
            if any(ended[zone.number] for zone in zones):
                _remember_turns(zones, [float(ended[zone.number]) for zone in zones])
            for place, zone in enumerate(zones):
                handicap[zone.number] = zone.handicap + place * _TIE_BREAK
        changed = {zone.number: zone.ladder for each in self._unsent.values() for zone in each}
        self._unsent.clear()
        return replace(plan, zones=Zones(self._of_row, changed, handicap))

    def amend(self, service: str, statuses: dict[int, BackendStatus]) -> None:
        """Make each backend's share and room those that its zone leaves it."""
        zones = self._zones.get(service, [])
        parts = _parts(zones)
        for zone in zones:
            members = {row: statuses[row] for row in zone.rows}
            ready = {r: each for r, each in members.items() if each.state is BackendState.READY}
            shares = {row: each.share for row, each in ready.items()}
            shares = shares if any(shares.values()) else dict.fromkeys(ready, 1.0)
            scale = parts.get(zone.number, 0) / (sum(shares.values()) or 1)
            rooms, group = _rooms(zone, ready), f"group {zone.name}" if zone.name else "no group"
            for row, status in members.items():
                changes = {
                    "share": shares.get(row, 0) * scale
                    if parts
                    else status.share * bool(zone.rung),
                    "room": rooms.get(row, status.room),
                    "reason": f"{status.reason}; in {group}, with {zone.held} sessions",
                }
                if row in ready and not zone.rung:
                    changes |= {"state": BackendState.FULL, "binding": "balance"}
                statuses[row] = status.model_copy(update=changes)


def _remember_turns(zones: list[_Zone], ended: list[float]) -> None:
    """Let sessions that are over count for up to one round, or short ones would take no turns."""
    for zone, count in zip(zones, ended, strict=True):
        zone.handicap += count * zone.ladder[0].step
    priorities = [(each, priority(each.ladder, each.held)) for each in zones if each.is_open]
    one_round = max((each.ladder[0].step for each, _ in priorities), default=0)
    horizon = min((value for _, value in priorities), default=inf) + one_round
    common = min((each.handicap for each, value in priorities if value < horizon), default=0)
    for zone in zones:
        zone.handicap = min(max(zone.handicap - common, 0), one_round * _ALMOST)


def _parts(zones: list[_Zone]) -> dict[int, float]:
    """Of the next sessions, in the long run, by the number of each zone that gets any."""
    rungs = {each.number: each.rung for each in zones if each.is_open and each.rung}
    if not rungs:
        return {}
    # Within a band, rungs that rise have one `base - step / 2`; those of `Ordered` each their own.
    level = {number: rung.base - rung.step / 2 for number, rung in rungs.items()}
    lowest = min(level.values())
    paces = {n: 1 / (rung.step or 1) for n, rung in rungs.items() if level[n] < lowest + 0.5}
    return {number: pace / sum(paces.values()) for number, pace in paces.items()}


def _rooms(zone: _Zone, ready: dict[int, BackendStatus]) -> dict[int, float]:
    """Scaled down to what the zone's bound leaves."""
    bound = zone.ladder[-1].until
    left = max(bound - zone.held, 0)
    rooms = {row: left if each.room is None else each.room for row, each in ready.items()}
    if bound == UNLIMITED or (total := sum(rooms.values())) < left:
        return {}
    return {row: round(room * left / (total or 1), 2) for row, room in rooms.items()}
