"""How many more sessions fit on each backend, and how full that makes it."""

from dataclasses import dataclass

import numpy as np

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import UNLIMITED
from dispatcher.placement.columns import IS_MEMORY, NODE, OWN, Flags, Floats
from dispatcher.placement.costs import Costs
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.readings import Readings
from dispatcher.placement.sharing import Sharing

GRACE = 30.0
"""Seconds for which a silent source's last reading stands."""
_LEAST_COST = np.float32(1e-7)
# When sessions seem to cost nothing, processors are still likelier to run out than memory.
_NOMINAL_COST = np.where(IS_MEMORY, 0.0005, 0.003).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Pressure:
    """The scarcest of several resources."""

    fill: Floats
    """0 when idle and 1 at the limit, counting debits."""
    cost: Floats
    """What a session adds to that."""
    sharers: Floats
    seen: Flags


@dataclass(frozen=True, slots=True)
class Headroom:
    fits: Floats
    """By cell: how many more sessions its device holds. UNLIMITED where nothing says."""
    sharers: Floats
    """By cell: how many usable backends of the Service divide those."""
    over: Flags
    """A reading is past its limit."""
    off_target: Flags
    own: Pressure
    node: Pressure

    def whole_sessions(self, sharing: Sharing, order: Floats) -> Floats:
        """Each backend's room. What a device has left over goes to the first in `order`."""
        fits = np.floor(self.fits)
        parts = np.floor(fits / self.sharers)
        cells, place = sharing.siblings.places(order)
        left_over = fits.take(cells) - parts.take(cells) * self.sharers.take(cells)
        parts.reshape(-1)[cells] += place < left_over
        room: Floats = parts.min(0)
        return room


def measure(
    fleet: Fleet,
    readings: Readings,
    costs: Costs,
    sharing: Sharing,
    loads: Loads,
    held: Floats,
    usable: Flags,
) -> Headroom:
    """`held` is each row's sessions and reservations."""
    current = readings.live | (readings.missing & (readings.silence < GRACE))
    counted = current | (readings.missing & costs.known)
    # With no reading to go by, every session is a debit.
    unshown = held - readings.shown * current
    debits = sharing.device.total(unshown * costs.cost)
    level = readings.usage * current + debits
    sharers = np.maximum(sharing.siblings.total((counted & usable).astype(np.float32)), 1)

    left, cost = fleet.limit - level, costs.cost
    if fleet.waits.any():
        cost = np.where(fleet.waits, costs.bound, cost)
        feared = sharing.device.total(np.maximum(unshown, 0) * (cost - costs.cost))
        margin = feared + (readings.peak - readings.usage) * current
        left -= margin * fleet.waits
    binds = counted & (costs.known | (fleet.acts_on_guess & ~fleet.states_cost))
    fits = np.minimum(left / np.maximum(cost, _LEAST_COST) + np.float32(1e-3), UNLIMITED)
    np.copyto(fits, UNLIMITED, where=~binds)
    # However much a session costs, an unused device takes one. That also corrects a wrong cost.
    unused = sharing.siblings.total(held * counted) == 0
    np.maximum(fits, 1, out=fits, where=unused)

    metric = loads.usage[:, Gauge.TARGET]
    spare = 1 - level / fleet.limit
    share = costs.cost / fleet.limit
    return Headroom(
        fits=fits,
        sharers=np.where(binds, sharers, np.float32(1)),
        over=(current & (readings.usage > fleet.limit)).any(0),
        # An idle backend shows no frames, and must not be shut out for that.
        off_target=((metric < fleet.at_least) | (metric > fleet.at_most)) & (held > 0),
        own=_scarcest(spare, share, sharers, counted, OWN),
        node=_scarcest(spare, share, sharers, counted, NODE),
    )


def _scarcest(
    spare: Floats, cost: Floats, sharers: Floats, counted: Flags, gauges: slice
) -> Pressure:
    """Compare resources by the sessions that they hold, in units of the costliest."""
    spare, counted = spare[gauges], counted[gauges]
    cost = cost[gauges] * counted
    padded = cost + _NOMINAL_COST[gauges]
    dearest = (padded * counted).max(0)
    worth = np.maximum(spare * np.minimum(dearest / padded, 10), spare)
    np.copyto(worth, np.inf, where=~counted)
    least, seen = worth.min(0), counted.any(0)
    return Pressure(
        fill=np.where(seen, np.maximum(1 - least, 0), np.float32(0)),
        cost=cost.max(0),
        sharers=np.maximum((sharers[gauges] * (counted & (worth == least))).max(0), 1),
        seen=seen,
    )
