"""Each group's table, rebuilt when its weights have really moved."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.plan import Roster
from dispatcher.model.policy import Algorithm
from dispatcher.placement.columns import Flags, Floats, Ints
from dispatcher.placement.maglev import maglev, name_hashes, rotation, table_size

_COMPARED_WHOLE = 16
"""The kernel compares every member of a `Balance` group up to this size, and needs no table."""
_SLOTS_A_TICK = 8000
_LOOKS_A_TICK = 16
_DRIFT = {Algorithm.BALANCE: 0.15, Algorithm.RANDOM: 1e-4, Algorithm.ROUND_ROBIN: 1e-4}
"""The part of a table that may be in the wrong hands."""


@dataclass(slots=True)
class _Group:
    algorithm: Algorithm
    rows: Ints
    hashes: NDArray[np.uint64]
    weights: NDArray[np.float64]
    shares: NDArray[np.float64] | None = None
    """Those of the kernel's table. None when it needs a new one."""

    def wanted(self, appetite: Floats, usable: Flags, up: Flags) -> NDArray[np.float64]:
        members = usable[self.rows]
        if (healthy := members & up[self.rows]).any():
            members = healthy
        weights = self.weights * members
        if self.algorithm is not Algorithm.HASH and (keen := appetite[self.rows] * members).any():
            weights = keen.astype(float)
        return weights / weights.sum() if weights.any() else weights

    def build(self, shares: NDArray[np.float64]) -> NDArray[np.uint16]:
        self.shares, size = shares, table_size(len(self.rows))
        if not shares.any():
            # The kernel passes over unusable rows, so any will do.
            return self.rows.astype(np.uint16)
        if self.algorithm is Algorithm.ROUND_ROBIN:
            return self.rows[rotation(shares, size)].astype(np.uint16)
        return self.rows[maglev(self.hashes, shares, size)].astype(np.uint16)


class Tables:
    def __init__(self) -> None:
        self._groups: dict[int, _Group] = {}
        # Ordered sets of group numbers.
        self._urgent: dict[int, None] = {}
        self._drifting: dict[int, None] = {}

    def watch(self, roster: Roster) -> None:
        algorithm = roster.service.policy.algorithm
        backends = {member.row: member.backend for member in roster.members}
        for number, members in roster.groups.items():
            if not members:
                continue
            rows = sorted(members, key=lambda row: backends[row].name)
            hashes = name_hashes([backends[row].name for row in rows])
            weights = np.array([backends[row].weight for row in rows], float)
            self._groups[number] = _Group(algorithm, np.array(rows), hashes, weights)
            self._urgent[number] = None
            compared = algorithm is Algorithm.BALANCE and len(rows) <= _COMPARED_WHOLE
            if algorithm in _DRIFT and not compared:
                self._drifting[number] = None

    def forget(self, roster: Roster) -> None:
        for number in roster.groups:
            for groups in (self._groups, self._urgent, self._drifting):
                groups.pop(number, None)

    def review(self, roster: Roster) -> None:
        """Look at a Service's groups at once, because its usable members have changed."""
        for number in roster.groups:
            group = self._groups.get(number)
            if group and (group.algorithm is Algorithm.HASH or number in self._drifting):
                self._urgent[number] = None

    def rebuild(self, appetite: Floats, usable: Flags, up: Flags) -> dict[int, NDArray[np.uint16]]:
        """The tables that have changed. Only those of `Hash` are never put off to a later tick."""
        tables = {}
        budget = _SLOTS_A_TICK
        for number in [*self._urgent, *list(self._drifting)[:_LOOKS_A_TICK]]:
            group = self._groups[number]
            if budget <= 0 and group.algorithm is not Algorithm.HASH:
                continue
            drift = 0 if number in self._urgent else _DRIFT[group.algorithm]
            self._urgent.pop(number, None)
            if number in self._drifting:
                self._drifting[number] = self._drifting.pop(number)  # to the back of the queue
            shares = group.wanted(appetite, usable, up)
            if group.shares is None or abs(shares - group.shares).sum() / 2 > drift:
                tables[number] = group.build(shares)
                budget -= len(tables[number])
        return tables
