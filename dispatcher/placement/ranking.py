"""Which backend should take the next session: the one that it would strain least."""

from dataclasses import dataclass, replace

import numpy as np

from dispatcher.placement.columns import Columns, Flags, Floats, column
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.headroom import Headroom

SLOW_START = 30.0
_OVERLOAD = 1.08
"""The fill at which sessions suffer: near 100%, under the default limits."""
_SIZE_POWER = 0.9
"""The same slack is safer on a larger backend: by the square root of its size against the swings
of many sessions, and in proportion against one heavy one."""
_TYPICAL_COST = 0.07
_SLIGHT_COST = 0.01
"""Costs well below this differ mostly by noise."""
_LEAST_FILL = 0.3
"""Lighter sessions are ranked as if they filled this much, or all would go to one backend."""
_FEW_SESSIONS = 6
_TIE_BREAK = 0.005
_NODE_SAY = 0.75
_SILENCE_PENALTY = 0.1
_UNKNOWN_STRAIN = -0.4
"""Where a node knows no load at all, its peers take its backends for fairly busy."""


@dataclass(frozen=True, slots=True)
class Ranking:
    strain: Floats
    """How near the backend is to overload. The least wins, also between nodes."""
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
    unexplained = own.weight * (cost + 1e-3) / (peer_cost + 1e-3)
    favour = np.clip(unexplained, np.minimum(own.weight, 1), np.maximum(own.weight, 1))
    worth, peer_worth = _worth(cost * own.hope), _worth(peer_cost)
    strain = (np.where(own.seen, fill / favour, fill) - _OVERLOAD) * worth
    # A busy node sets all its backends back alike, so that their own load still tells them apart.
    node_excess = node_fill - fleet.mean(fill, usable & headroom.node_seen)
    strain += _NODE_SAY * np.maximum(node_excess, 0) * peer_worth
    informed = fleet.total((own.seen | headroom.node_seen) & usable) > 0
    strain = np.where(informed[fleet.service], strain, _UNKNOWN_STRAIN)
    strain += headroom.off_target * worth

    # Sessions too light to steer by are counted, against the mean so that nodes stay comparable.
    sessions = fleet.mean(held, usable)
    crowd = np.maximum(sessions, _FEW_SESSIONS)
    lacking = np.maximum(_LEAST_FILL - peer_cost * crowd, _TIE_BREAK)
    nominal = lacking * peer_worth / crowd
    strain += nominal * ((held + 1) / weight - sessions)
    strain += lacking * _worth(0) * np.log1p(brief / weight / crowd)
    step = cost * worth / favour + nominal / weight
    spare = np.maximum(1 - fill, 0.01) * np.clip(1 - node_excess, 0.01, 1)

    by_count = fleet.counts_only
    return Ranking(
        strain=np.where(by_count, (held + 1) / crowd / weight, strain),
        step=np.where(by_count, 1 / crowd / weight, step),
        sharers=np.where(by_count, 1, own.sharers),
        appetite=np.where(
            by_count, weight, spare * worth / step * weight / own.weight / own.sharers
        ),
    )


def _worth(cost: Floats | float) -> Floats:
    """What a unit of slack is worth on a backend where a session costs this."""
    worth: Floats = np.power(_TYPICAL_COST / (cost + _SLIGHT_COST), _SIZE_POWER, dtype=np.float32)
    return worth


def _fills(
    fleet: Fleet, headroom: Headroom, sessions: Floats, cost: Floats, usable: Flags, silent: Flags
) -> tuple[Floats, Floats]:
    """Each backend's own fill, and its node's."""
    own, node_seen = headroom.own, headroom.node_seen
    fill, node_fill = own.fill, headroom.node_fill
    sighted = own.seen & ~silent & usable
    if (sighted != usable).any():
        # Unknown is never idle: such a backend is as full as its peers would be with its sessions.
        assumed = fleet.mean(fill - cost * sessions, sighted) + cost * sessions
        assumed *= (fleet.total(sighted) > 0)[fleet.service]
        fill = np.where(sighted, fill, np.maximum(fill, assumed + _SILENCE_PENALTY * silent))
        node_fill = np.where(own.seen | node_seen, node_fill, fleet.mean(node_fill, node_seen))
    return fill, node_fill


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
