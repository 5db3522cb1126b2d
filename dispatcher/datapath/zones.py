"""The kernel's record of each zone: its ladder, and the sessions that it counts against it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.maps import Maps
from dispatcher.datapath.numbers import Numbers
from dispatcher.model.plan import Rung, Zones

FIXED_POINT = 1 << 16


class ZoneTable:
    def __init__(self, maps: Maps) -> None:
        self._array = maps.zones.as_numpy(maps.zones.share())
        self._numbers = Numbers([], len(self._array), "zones")
        self._number_of = np.zeros(maps.backends.capacity, np.uint16)
        self._of_row = np.zeros(0, np.uint16)

    def publish(self, zones: Zones | None, backends: NDArray[Any]) -> None:
        """`backends` are the kernel's records, by row."""
        of_row = zones.of_row if zones else np.zeros(len(backends), np.uint16)
        is_regrouped = not np.array_equal(of_row, self._of_row)
        if is_regrouped:
            self._of_row = of_row.copy()
            for zone in np.setdiff1d(np.flatnonzero(self._number_of), of_row).tolist():
                self._numbers.give_back(int(self._number_of[zone]))
                self._number_of[zone] = 0
        for zone, ladder in zones.ladders.items() if zones else ():
            self._write_ladder(zone, ladder)
        if zones:
            self._recount(self._number_of[of_row], backends)
            in_use = np.flatnonzero(self._number_of[: len(of_row)])
            self._array["handicap"][self._number_of[in_use]] = zones.handicap[in_use] * FIXED_POINT
        if is_regrouped or (zones and zones.ladders):
            backends["zone"] = self._number_of[of_row]

    def _write_ladder(self, zone: int, ladder: tuple[Rung, ...]) -> None:
        if not self._number_of[zone] and self._numbers.left:
            self._number_of[zone] = self._numbers.take()
        rungs = [
            (until, round(base * FIXED_POINT), round(step * FIXED_POINT))
            for until, base, step in ladder
        ]
        rungs = rungs or [(0, 0, 0)]
        record = self._array["ladder"][self._number_of[zone]]
        record[:] = rungs + rungs[-1:] * (len(record) - len(rungs))

    def _recount(self, numbers: NDArray[np.uint16], backends: NDArray[Any]) -> None:
        """A session that starts during this is miscounted until the next tick."""
        zones = self._array[: self._numbers.top]
        taken = backends["sessions"].astype(np.int64) + backends["reserved"] + backends["elsewhere"]
        pending = backends["pending"]
        for name, by_row in ("sessions", taken), ("pending", pending), ("placed", taken + pending):
            zones[f"{name}_offset"] = np.bincount(numbers, by_row, len(zones)) - zones[name]
