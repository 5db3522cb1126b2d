"""Which cells read one device, such as a GPU under three pods or the CPUs of a node."""

import numpy as np

from dispatcher.placement.columns import GAUGES, Floats, Ints


class Sets:
    """The sets of cells that have equal keys. Any other cell stands alone."""

    def __init__(self, cells: Ints, keys: Ints, rows: int) -> None:
        order = np.argsort(keys, kind="stable")
        _, sizes = np.unique(keys, return_counts=True)
        self._cells = cells[order][(sizes > 1).repeat(sizes)]
        self._rows = self._cells % max(rows, 1)
        self._sizes = sizes[sizes > 1]
        self._firsts = self._sizes.cumsum() - self._sizes

    def total(self, values: Floats) -> Floats:
        """Give each cell the sum over its set."""
        if not len(self._cells):
            return values
        totals = values.copy()
        sums = np.add.reduceat(values.take(self._cells), self._firsts)
        totals.reshape(-1)[self._cells] = sums.repeat(self._sizes)
        return totals

    def mean(self, values: Floats) -> Floats:
        return self.total(values) / self.total(np.ones_like(values)) if len(self._cells) else values

    def places(self, order: Floats) -> Floats:
        """Give each cell its place in its set, from 0, with the rows sorted by `order`."""
        places = np.zeros((GAUGES, len(order)), np.float32)
        if len(self._cells):
            firsts = self._firsts.repeat(self._sizes)
            # One sort serves all sets, since the squeezed order can't carry a cell out of its own.
            ranked = np.argsort(firsts + np.arctan(order)[self._rows] / 4)
            places.reshape(-1)[self._cells[ranked]] = np.arange(len(ranked)) - firsts
        return places


class Sharing:
    def __init__(self, device: Ints, service: Ints) -> None:
        self.numbers = device.copy()
        by_cell = (device[:, :GAUGES].T * (service > 0)).ravel().astype(np.int64)
        cells = np.flatnonzero(by_cell > 0)
        gauge, row = np.divmod(cells, max(len(service), 1))
        keys = by_cell[cells] * GAUGES + gauge
        self.device = Sets(cells, keys, len(service))
        """All who use a device."""
        self.siblings = Sets(cells, keys << 20 | service[row], len(service))
        """Those of them that serve one Service, whose sessions are alike."""
