"""Which node each backend lives behind, by row."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.plan import Delivery, Roster

_OURS, _NAT = -1, -2


def grown(array: NDArray[Any], length: int) -> NDArray[Any]:
    missing = length - len(array)
    return np.concatenate([array, np.zeros(missing, array.dtype)]) if missing > 0 else array


class Rows:
    def __init__(self) -> None:
        self._rosters: dict[str, Roster] = {}
        self._numbers: dict[str, int] = {}
        self._homes = np.zeros(0, np.int32)
        """A peer's number, `_OURS` or `_NAT`; 0 where the row is not in use."""
        self.identities = np.zeros(0, np.uint64)
        self._order: NDArray[np.intp] | None = None
        self._memberships: NDArray[np.intp] | None = None

    @property
    def are_ours(self) -> NDArray[np.bool_]:
        return np.equal(self._homes, _OURS)

    @property
    def are_remote(self) -> NDArray[np.bool_]:
        return self._homes > 0

    def are_on(self, peers: Collection[str]) -> NDArray[np.bool_]:
        marked = np.zeros(len(self._numbers) + 3, np.bool_)  # the last two are `_OURS` and `_NAT`
        marked[[self._numbers[name] for name in peers if name in self._numbers]] = True
        return marked[self._homes]

    def grow(self, length: int) -> None:
        if length > len(self._homes):
            self._homes, self._order = grown(self._homes, length), None
            self.identities = grown(self.identities, length)

    def watch(self, roster: Roster) -> None:
        self.forget(roster.service.name)
        self.grow(max((each.row for each in roster.members), default=0) + 1)
        self._rosters[roster.service.name] = roster
        for member in roster.members:
            if member.delivery is Delivery.PEER:
                home = self._numbers.setdefault(member.backend.node or "", len(self._numbers) + 1)
            else:
                home = _OURS if member.delivery is Delivery.LOCAL else _NAT
            self._homes[member.row], self.identities[member.row] = home, member.identity

    def forget(self, service: str) -> None:
        self._order = self._memberships = None
        if roster := self._rosters.pop(service, None):
            rows = [each.row for each in roster.members]
            self._homes[rows] = self.identities[rows] = 0

    def find(self, identities: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Each backend's row; for one that we do not know, row 0, which is never in use."""
        if self._order is None:
            self._order = np.argsort(self.identities)
        places = np.searchsorted(self.identities, identities, sorter=self._order)
        rows = self._order[places % len(self._order)]
        return np.where(self.identities[rows] == identities, rows, 0)

    def lack_an_alternative(self, alternatives: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Marks the members of each group that has none of these rows."""
        if self._memberships is None:
            groups = (rows for each in self._rosters.values() for rows in each.groups.values())
            pairs = [(number, row) for number, rows in enumerate(groups) for row in rows]
            self._memberships = np.array(pairs, np.intp).reshape(-1, 2).T
        group, row = self._memberships
        marked = np.zeros(len(self._homes), np.bool_)
        marked[row[np.bincount(group, alternatives[row])[group] == 0]] = True
        return marked
