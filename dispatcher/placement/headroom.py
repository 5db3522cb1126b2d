"""How many more sessions fit on each backend, and how full that makes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import UNLIMITED
from dispatcher.placement.columns import IS_MEMORY, IS_NODE, NODE, Flags, Floats
from dispatcher.placement.costs import Costs
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.learner import Learner
from dispatcher.placement.sharing import Sharing

GRACE = 30.0
"""Seconds for which a silent source's last reading stands."""
_LEAST_COST = 1e-7
_ROUNDING = 1e-3
# When sessions seem to cost nothing, processors are still likelier to run out than memory.
_NOMINAL_COST = np.where(IS_MEMORY, 0.0005, 0.003).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Pressure:
    """The scarcest of a backend's own resources, by row."""

    fill: Floats
    """0 when idle and 1 at the limit, counting debits."""
    cost: Floats
    """What a session adds to that."""
    hope: Floats
    """See `Costs.hope`."""
    seen: Flags
    binding: Flags
    """By cell: which resource it is."""
    sharers: Floats
    """How many usable backends of the Service take turns on it."""
    weight: Floats
    """Their mean."""


@dataclass(frozen=True, slots=True)
class Headroom:
    fits: Floats
    """By cell: how many more sessions its device holds. Infinite where nothing says."""
    sharers: Floats
    """By cell: how many usable backends of the Service divide those."""
    over: Flags
    """A reading is past its limit."""
    off_target: Flags
    own: Pressure
    node_fill: Floats
    node_seen: Flags

    @property
    def strained(self) -> Flags:
        return self.over | self.off_target

    def capacity(self, fleet: Fleet, held: Floats, places: Floats) -> NDArray[np.int32]:
        """Deal each device's room out among its backends, in the order of their `places`."""
        room = np.floor((self.fits + self.sharers - 1 - places) / self.sharers).min(0)
        by_load = np.where(self.strained, 0, np.maximum(held + room.astype(float), 0))
        by_load[~fleet.heeds_load] = UNLIMITED
        capacity: NDArray[np.int32] = np.minimum(by_load, fleet.max_sessions).astype(np.int32)
        return capacity


def measure(
    fleet: Fleet,
    learner: Learner,
    sharing: Sharing,
    loads: Loads,
    held: Floats,
    usable: Flags,
) -> Headroom:
    """`held` is each row's sessions and reservations."""
    readings, costs = learner.readings, learner.costs
    current = readings.live | (readings.missing & (readings.silence < GRACE))
    counted = current | (readings.missing & costs.known)
    # With no reading to go by, every session is a debit.
    unshown = held - readings.shown * current
    debits = sharing.device.total(unshown * costs.cost)
    # Until the lag is known, debits outlast it. That must not turn away sessions that would fit.
    lenient = (fleet.refuses | fleet.acts_on_guess) & ~fleet.waits & ~learner.knows_lag
    if lenient.any():
        debits -= np.maximum(np.minimum(costs.unexplained(readings, sharing), debits), 0) * lenient
    left = fleet.limit - readings.usage * current - debits

    fits = left / np.maximum(costs.cost, _LEAST_COST)
    if fleet.waits.any():
        noise = (readings.peak - readings.usage) * current
        fits = np.where(fleet.waits, _surely_fits(left - noise, unshown, costs, sharing), fits)
    # However much a session costs, an unused device takes one. That also corrects a wrong cost.
    unused = sharing.siblings.total(held * counted) == 0
    np.maximum(fits, 1, out=fits, where=unused)
    binds = counted & (costs.known | (fleet.acts_on_guess & ~fleet.states_cost))

    over = np.logical_or.reduce(current & (readings.usage > fleet.limit))
    metric = loads.usage[:, Gauge.TARGET]
    # An idle backend shows no frames, and must not be shut out for that.
    off_target = ((metric < fleet.at_least) | (metric > fleet.at_most)) & (held > 0)
    takers = counted & usable & ~over & ~off_target
    sharers = sharing.siblings.total(takers.astype(np.float32))
    weights = sharing.siblings.total(takers * fleet.weight)

    # A node stands in for a backend that has no readings, if the Service has no other there.
    is_own = counted & ~IS_NODE
    is_own |= counted & (sharers <= 1) & ~np.logical_or.reduce(is_own)
    spare, cost = left / fleet.limit, costs.cost / fleet.limit
    own_fill, own_cost, binding = _scarcest(spare, cost, is_own, slice(None))
    own_sharers, own_weights = (sharers * binding).max(0), (weights * binding).max(0)
    return Headroom(
        fits=np.where(binds, fits + _ROUNDING, np.inf),
        sharers=np.maximum(sharers, 1),
        over=over,
        off_target=off_target,
        own=Pressure(
            fill=own_fill,
            cost=own_cost,
            hope=np.minimum.reduce(costs.hope, where=binding, initial=1),
            seen=np.logical_or.reduce(is_own),
            binding=binding,
            sharers=np.maximum(own_sharers, 1),
            weight=np.where(
                own_sharers > 1, own_weights / np.maximum(own_sharers, 1), fleet.weight
            ),
        ),
        node_fill=_scarcest(spare, cost, counted, NODE)[0],
        node_seen=np.logical_or.reduce(counted[NODE]),
    )


def _surely_fits(left: Floats, unshown: Floats, costs: Costs, sharing: Sharing) -> Floats:
    """Admit a batch that fits even at the feared cost, and then see what it really cost."""
    unshown = np.maximum(unshown, 0)
    feared = sharing.device.total(unshown * (costs.bound - costs.cost))
    in_flight = sharing.siblings.total(unshown)
    batch = np.minimum(
        (left - feared) / np.maximum(costs.bound, _LEAST_COST), costs.batch - in_flight
    )
    # Fear alone must not keep the last places empty for ever, so those go one at a time.
    one = np.minimum(left / np.maximum(costs.cost, _LEAST_COST), 1 - in_flight)
    fits: Floats = np.maximum(batch, one)
    return fits


def _scarcest(
    spare: Floats, cost: Floats, counted: Flags, gauges: slice
) -> tuple[Floats, Floats, Flags]:
    """Compare resources by the sessions that they hold, in units of the costliest.

    Returns the fill, the cost and the binding cell of each row.
    """
    spare, counted = spare[gauges], counted[gauges]
    cost = cost[gauges] * counted
    padded = cost + _NOMINAL_COST[gauges]
    dearest = (padded * counted).max(0)
    worth = np.maximum(spare * np.minimum(dearest / padded, 10), spare)
    np.copyto(worth, np.inf, where=~counted)
    least = worth.min(0)
    return np.maximum(1 - least, 0), cost.max(0), counted & (worth == least)
