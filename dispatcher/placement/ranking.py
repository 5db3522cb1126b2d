"""Which backend should take the next session: the one that it would strain least."""

from dataclasses import dataclass

import numpy as np

from dispatcher.placement.columns import Columns, Flags, Floats, column
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.headroom import Headroom

SLOW_START = 30.0
_SMALLNESS = 3.0
"""Load swings by the square root of the sessions, so a small backend needs more slack."""
_LEAST_FILL = 0.3
"""Lighter sessions are ranked as if they filled this much, or all would go to one backend."""
_FEW_SESSIONS = 6
_TIE_BREAK = 0.03
_OWN_SAY = 0.25
"""How much a backend's own load counts when its node is the scarcer."""
_SILENCE_PENALTY = 0.1


@dataclass(frozen=True, slots=True)
class Ranking:
    strain: Floats
    """How full one more session would leave the backend. The least wins."""
    step: Floats
    """What each further session adds."""
    appetite: Floats
    """In proportion to the sessions that it could take."""


def rank(
    fleet: Fleet, headroom: Headroom, held: Floats, brief: Floats, usable: Flags, silent: Flags
) -> Ranking:
    """`brief` counts recent sessions that are already over; `silent` rows have lost a source."""
    own, node, weight = headroom.own, headroom.node, fleet.weight
    sighted = own.seen & ~silent & usable
    peer_cost = fleet.mean(own.cost, sighted)

    # Unknown is never idle: such a backend is as full as its peers would be with its sessions.
    fill, cost = own.fill, own.cost
    if (usable & ~sighted).any():
        excess = held / weight - fleet.mean(held / weight, sighted)
        assumed = fleet.mean(fill, sighted) + peer_cost * excess + _SILENCE_PENALTY * silent
        fill = np.where(sighted, fill, np.maximum(fill, assumed))
        cost = np.where(sighted, cost, peer_cost / weight)

    # A weight that only restates a backend's measured size must not count twice.
    unexplained = weight * (cost + 1e-3) / (peer_cost + 1e-3)
    favour = np.clip(unexplained, np.minimum(weight, 1), np.maximum(weight, 1))
    caution = (1 + _SMALLNESS * np.sqrt(cost)) / (1 + _SMALLNESS * np.sqrt(peer_cost)) / favour
    strain, step = (fill + cost) * caution, cost * own.sharers * caution
    node_binds = (node.fill > fill) * np.float32(1 - _OWN_SAY)
    strain += node_binds * (node.fill - fill)

    sessions = fleet.mean(held, usable)
    crowd = np.maximum(sessions, _FEW_SESSIONS)
    lacking = np.maximum(_LEAST_FILL - peer_cost * crowd, _TIE_BREAK)
    nominal = lacking / crowd / weight
    strain += nominal * (held + 1) + lacking * brief / weight / (fleet.mean(brief, usable) + crowd)
    step += nominal
    spare = np.maximum(1 - np.maximum(fill, node.fill), 0.01)
    return Ranking(
        strain=np.where(fleet.counts_only, (held + 1) / crowd / weight, strain),
        step=np.where(fleet.counts_only, 1 / crowd / weight, step),
        appetite=np.where(fleet.counts_only, weight, spare / step),
    )


class SlowStart(Columns):
    """A backend that joins or returns is the emptiest, and would get every new session.

    So most of its lead over its peers is held back, and released over `SLOW_START` seconds.
    """

    cold = column(0)
    """Falls from 1 to 0."""
    lead = column(0)
    was_usable = column(False, dtype=bool)

    def handicap(self, fleet: Fleet, strain: Floats, usable: Flags, elapsed: float) -> Floats:
        self.cold = np.maximum(self.cold - np.float32(elapsed / SLOW_START), 0)
        joined = usable & ~self.was_usable
        if joined.any():
            peers = usable & self.was_usable
            self.cold[joined] = (fleet.total(peers) > 0)[fleet.service[joined]]
            self.lead[joined] = 0.8 * np.maximum(fleet.mean(strain, peers) - strain, 0)[joined]
        self.was_usable = usable.copy()
        return self.cold * self.lead
