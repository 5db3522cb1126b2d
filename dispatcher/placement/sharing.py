"""Which cells read one device, such as a GPU under three pods or the CPUs of a node."""

import numpy as np

from dispatcher.placement.columns import GAUGES, Floats, Ints


class Sets:
    """Disjoint sets of cells. A cell in none of them stands alone."""

    def __init__(self, cells: Ints, keys: Ints) -> None:
        order = np.argsort(keys, kind="stable")
        self._cells = cells[order]
        _, self._firsts, self._sizes = np.unique(keys[order], return_index=True, return_counts=True)

    def total(self, values: Floats) -> Floats:
        """Give each cell the sum over its set."""
        if not len(self._cells):
            return values
        totals = values.copy()
        sums = np.add.reduceat(values.take(self._cells), self._firsts)
        totals.reshape(-1)[self._cells] = sums.repeat(self._sizes)
        return totals

    def places(self, order: Floats) -> tuple[Ints, Ints]:
        """The cells that are in a set, and the place of each in it when sorted by `order`."""
        firsts = self._firsts.repeat(self._sizes)
        # One sort on one key: each set's `order` is squeezed in after its number.
        key = order.take(self._cells % len(order))
        ranked = np.argsort(firsts + np.arctan(key) / 4)
        return self._cells[ranked], np.arange(len(ranked)) - firsts


class Sharing:
    def __init__(self, device: Ints, service: Ints) -> None:
        self.numbers = device.copy()
        by_cell = (device[:, :GAUGES].T * (service > 0)).ravel().astype(np.int64)
        cells = np.flatnonzero(by_cell > 0)
        gauge, row = np.divmod(cells, max(len(service), 1))
        keys = by_cell[cells] * GAUGES + gauge
        self.device = Sets(cells, keys)
        """All who use a device."""
        self.siblings = Sets(cells, keys << 20 | service[row])
        """Those of them that serve one Service, whose sessions are alike."""
