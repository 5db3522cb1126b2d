"""Which backend should take the next session: the one that it would strain least."""

from dataclasses import dataclass, replace

import numpy as np

from dispatcher.placement.columns import OWN, Columns, Flags, Floats, column
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.headroom import Headroom

SLOW_START = 30.0
_OVERLOAD = 1.12
"""The fill at which sessions suffer: about 100%, under the default limits."""
_SIZE_POWER = 0.7
"""The same slack is safer on a larger backend: by the square root of its size against the swings
of many sessions, and in proportion against one heavy one."""
_SLIGHT_COST = 0.01
"""Costs well below this differ mostly by noise."""
_LEAST_FILL = 0.3
"""Lighter sessions are ranked as if they filled this much, or all would go to one backend."""
_FEW_SESSIONS = 6
_TIE_BREAK = 0.005
_NODE_SAY = 0.75
"""When a node is the scarcer, the rest still tells its backends apart."""
_SILENCE_PENALTY = 0.1


@dataclass(frozen=True, slots=True)
class Ranking:
    strain: Floats
    """How near the backend is to overload. The least wins."""
    step: Floats
    """What each session on its device adds."""
    sharers: Floats
    """How many backends take turns on that device."""
    appetite: Floats
    """In proportion to the sessions that it could take."""


def rank(
    fleet: Fleet, headroom: Headroom, held: Floats, brief: Floats, usable: Flags, silent: Flags
) -> Ranking:
    """`brief` counts recent sessions that are already over; `silent` rows have lost a source."""
    own, weight = headroom.own, fleet.weight
    peer_cost = fleet.mean(own.cost, own.seen & usable)
    cost = np.where(own.seen, own.cost, peer_cost / weight)
    fill, node_fill = _fills(fleet, headroom, held / weight, peer_cost, usable, silent)

    # A weight that only restates a backend's measured size must not count twice.
    unexplained = weight * (cost + 1e-3) / (peer_cost + 1e-3)
    favour = np.clip(unexplained, np.minimum(weight, 1), np.maximum(weight, 1))
    worth = ((peer_cost + _SLIGHT_COST) / (cost + _SLIGHT_COST)) ** _SIZE_POWER
    strain = _OVERLOAD - (_OVERLOAD - fill / favour) * worth
    strain += _NODE_SAY * np.maximum(node_fill - fill, 0) + headroom.off_target

    crowd = np.maximum(fleet.mean(held, usable), _FEW_SESSIONS)
    lacking = np.maximum(_LEAST_FILL - peer_cost * crowd, _TIE_BREAK) / weight
    strain += lacking * ((held + 1) / crowd + brief / (fleet.mean(brief, usable) + crowd))
    step = cost * worth / favour + lacking / crowd
    sharers = np.maximum((headroom.sharers[OWN] * own.binding).max(0), 1)
    spare = np.maximum(1 - np.maximum(fill, node_fill), 0.01)

    by_count = fleet.counts_only
    return Ranking(
        strain=np.where(by_count, (held + 1) / crowd / weight, strain),
        step=np.where(by_count, 1 / crowd / weight, step),
        sharers=np.where(by_count, 1, sharers),
        appetite=np.where(by_count, weight, spare / step / sharers),
    )


def _fills(
    fleet: Fleet, headroom: Headroom, sessions: Floats, cost: Floats, usable: Flags, silent: Flags
) -> tuple[Floats, Floats]:
    """Unknown is never idle: such a backend is as full as its peers would be with its sessions."""
    own, node = headroom.own, headroom.node
    sighted = own.seen & ~silent & usable
    if (sighted == usable).all():
        return own.fill, node.fill
    assumed = fleet.mean(own.fill - cost * sessions, sighted) + cost * sessions
    assumed += _SILENCE_PENALTY * silent
    has_peers = (fleet.total(sighted) > 0)[fleet.service]
    return (
        np.where(has_peers & ~sighted, np.maximum(own.fill, assumed), own.fill),
        np.where(own.seen | node.seen, node.fill, fleet.mean(node.fill, node.seen & usable)),
    )


class SlowStart(Columns):
    """A backend that joins or returns is the emptiest, and would get every new session.

    So most of its lead over its peers is held back, and released over `SLOW_START` seconds.
    """

    cold = column(0)
    """Falls from 1 to 0."""
    lead = column(0)
    was_usable = column(False, dtype=bool)

    def advance(
        self, fleet: Fleet, ranking: Ranking, held: Floats, usable: Flags, elapsed: float
    ) -> Ranking:
        self.cold = np.maximum(self.cold - elapsed / SLOW_START, 0)
        joined = usable & ~self.was_usable & (held == 0)
        if joined.any():
            peers = usable & self.was_usable
            lead = np.maximum(fleet.mean(ranking.strain, peers) - ranking.strain, 0)
            self.cold[joined] = (fleet.mean(held, peers) > 0)[joined]
            self.lead[joined] = 0.8 * lead[joined]
        self.was_usable = usable
        # In a few steps, since each makes a new table.
        held_back = 0.75 * np.ceil(self.cold * 6) / 6 * fleet.counts_only
        return replace(
            ranking,
            strain=ranking.strain + self.cold * self.lead,
            appetite=ranking.appetite * (1 - held_back),
        )
