"""What a Service's backends have taught, which seeds those that come later under new names."""

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.placement.columns import GAUGES, Columns, Floats, column
from dispatcher.placement.fleet import Fleet

PRIOR = 4
"""A Service's experience counts for this many sessions on each of its backends."""


class Experience(Columns):
    """By gauge and Service."""

    cost = column(0, GAUGES)
    """Of a session, on a backend of size `unit`."""
    evidence = column(0, GAUGES)
    unit = column(0, GAUGES)
    """In cores, bytes or GPUs: the mean of the first backends that stated a size."""

    def sizes(self, fleet: Fleet, loads: Loads) -> Floats:
        """Each cell's size in units. Where nothing says, its weight stands in."""
        sizes = np.tile(fleet.weight, (GAUGES, 1))
        stated = loads.size[:, :GAUGES].T > 0
        for gauge in np.flatnonzero(stated.any(axis=1)):
            size, unit = np.fmax(loads.size[:, gauge], 0), self.unit[gauge]
            if not unit[fleet.service[stated[gauge]]].all():
                mean = fleet.total(size) / np.maximum(fleet.total(stated[gauge]), 1)
                np.copyto(unit, mean, where=unit == 0)
            np.divide(size, unit[fleet.service], out=sizes[gauge], where=stated[gauge])
        return sizes

    def absorb(self, fleet: Fleet, cost: Floats, say: Floats) -> None:
        """Pool the costs of today's backends. What is older lasts until they have enough to say."""
        for gauge in np.flatnonzero(say.any(axis=1)):
            evidence = fleet.total(say[gauge])
            inherited = np.maximum(np.minimum(self.evidence[gauge], PRIOR) - evidence, 0)
            total = fleet.total(say[gauge] * cost[gauge]) + inherited * self.cost[gauge]
            np.divide(total, evidence + inherited, out=self.cost[gauge], where=evidence > 0)
            self.evidence[gauge] = evidence + inherited
