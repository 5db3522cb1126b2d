"""State kept as arrays, so that a tick costs a fixed number of NumPy calls.

The last axis is the row (or the Service). A *cell* is one gauge of one row.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dispatcher.model.load import Gauge

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]

GAUGES = int(Gauge.TARGET)
"""The gauges before TARGET are fractions of a resource."""
GAUGE_NAMES = [Gauge(index).label for index in range(GAUGES)]
OWN = slice(Gauge.NODE_CPU)
NODE = slice(Gauge.NODE_CPU, GAUGES)
IS_NODE = np.arange(GAUGES)[:, None] >= Gauge.NODE_CPU
IS_MEMORY = np.array([["MEMORY" in Gauge(index).name] for index in range(GAUGES)])


def column(blank: ArrayLike, *shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Declare an array of a `Columns` class, and what a new entry holds."""
    return np.full((*shape, 1), blank, dtype)


class Columns:
    """Arrays that grow together, and whose entries are reset together."""

    def __init__(self) -> None:
        declared = vars(type(self)).items()
        self._blanks = {name: blank for name, blank in declared if isinstance(blank, np.ndarray)}
        self.length = 0
        for name, blank in self._blanks.items():
            setattr(self, name, blank[..., :0])

    def grow(self, length: int) -> None:
        if length > self.length:
            for name, blank in self._blanks.items():
                added = blank.repeat(length - self.length, axis=-1)
                setattr(self, name, np.concatenate([getattr(self, name), added], axis=-1))
            self.length = length

    def reset(self, entries: Ints | list[int]) -> None:
        for name, blank in self._blanks.items():
            getattr(self, name)[..., entries] = blank
