"""The latest values in flat arrays, so that a tick gathers them without a loop."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from dispatcher.load.meter import Value
from dispatcher.model.load import Gauge, Loads

NOTHING = 0
"""The cell of a gauge that no source gives."""
MISSING = 1
"""The cell of a gauge that some source should give, and never has."""

_Owner = TypeVar("_Owner")
_Item = TypeVar("_Item", bound=np.generic)


def _grown(array: NDArray[_Item], length: int, fill: float) -> NDArray[_Item]:
    if length <= len(array):
        return array
    grown = np.full_like(array, fill, shape=(max(length, 2 * len(array)), *array.shape[1:]))
    grown[: len(array)] = array
    return grown


class Numbering:
    """Small numbers for the keys that are in use."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._numbers: dict[Hashable, int] = {}
        self._uses: Counter[Hashable] = Counter()
        self._free: list[int] = []

    def take(self, key: Hashable) -> int:
        if key not in self._numbers:
            fresh = self._first + len(self._numbers)
            self._numbers[key] = self._free.pop() if self._free else fresh
        self._uses[key] += 1
        return self._numbers[key]

    def give_back(self, key: Hashable) -> None:
        self._uses[key] -= 1
        if not self._uses[key]:
            del self._uses[key]
            self._free.append(self._numbers.pop(key))


class Table(Generic[_Owner]):
    """Each value of each meter has a cell. Each gauge of each row points at one."""

    def __init__(self) -> None:
        self._cells = np.zeros((0, len(Gauge)), np.intp)
        self._usage = np.full(2, math.nan, np.float32)
        self._size = np.full(2, math.nan, np.float32)
        self._taken = np.zeros(2, np.float64)
        self._expires = np.full(2, math.inf, np.float64)
        self._device = np.zeros(2, np.int32)
        self._devices: list[Hashable] = [None, None]
        self._device_numbers = Numbering(first=1)
        self._owners: dict[int, _Owner] = {}
        self._free: list[int] = []

    def allocate(self, owner: _Owner) -> int:
        cell = self._free.pop() if self._free else self._append()
        self._owners[cell] = owner
        return cell

    def _append(self) -> int:
        self._devices.append(None)
        cells = len(self._devices)
        self._usage = _grown(self._usage, cells, math.nan)
        self._size = _grown(self._size, cells, math.nan)
        self._taken = _grown(self._taken, cells, 0)
        self._expires = _grown(self._expires, cells, math.inf)
        self._device = _grown(self._device, cells, 0)
        return cells - 1

    def release(self, cell: int) -> None:
        self.write(cell, Value(math.nan), taken=0, expires=math.inf)
        del self._owners[cell]
        self._free.append(cell)

    def write(self, cell: int, value: Value, *, taken: float, expires: float) -> None:
        self._usage[cell], self._size[cell], device = value
        self._taken[cell], self._expires[cell] = taken, expires
        if device != (before := self._devices[cell]):
            self._devices[cell] = device
            self._device[cell] = 0 if device is None else self._device_numbers.take(device)
            if before is not None:
                self._device_numbers.give_back(before)

    def clear(self, cell: int) -> None:
        """The size and the device stay: they are still the best guess."""
        self._usage[cell], self._expires[cell] = math.nan, math.inf

    def expired(self, now: float) -> list[tuple[_Owner, int]]:
        return [(self._owners[cell], cell) for cell in np.flatnonzero(self._expires < now).tolist()]

    def point(self, row: int, cells: Sequence[int] | int) -> None:
        self._cells = _grown(self._cells, row + 1, NOTHING)
        self._cells[row] = cells

    def gather(self, rows: int) -> Loads:
        self._cells = _grown(self._cells, rows, NOTHING)
        cells = self._cells[:rows]
        return Loads(
            usage=self._usage.take(cells, mode="clip"),  # skips the bounds checks
            size=self._size.take(cells, mode="clip"),
            taken=self._taken.take(cells, mode="clip"),
            device=self._device.take(cells, mode="clip"),
            expected=cells != NOTHING,
        )
