"""One peer, as this node sees it: whether it answers, and what it last said."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dispatcher.model.pool import Claim
from dispatcher.model.service import Address
from dispatcher.model.status import PeerStatus
from dispatcher.pool.liveness import Pulse
from dispatcher.pool.messages import State
from dispatcher.pool.succession import View

_LEAST_SILENCE = 0.6
_MISSED_REPORTS = 3
_FAILED_AFTER = 0.6  # a needless failover must not move a peer's UDP sessions


@dataclass(slots=True)
class Colleague:
    pulse: Pulse
    since: float
    """When we began to look for it."""
    state: State = field(default_factory=State)
    claims: dict[Address, Claim] = field(default_factory=dict)
    spoke: float | None = None
    reported: float | None = None
    interval: float = 0.0
    """Between its reports."""
    has_listed: bool = False
    """Whether we have had a whole list of its flows."""
    was_dead: bool = False

    def is_dead(self, now: float) -> bool:
        """One that has come back may speak before our next probe finds it."""
        is_back = self.spoke and self.spoke > max(self.pulse.since, now - _LEAST_SILENCE)
        return self.pulse.is_alive is False and not is_back

    def has_failed(self, now: float) -> bool:
        """Has been dead for long enough that its sessions should be placed afresh."""
        return self.is_dead(now) and now - self.pulse.since >= _FAILED_AFTER

    def is_active(self, now: float) -> bool:
        """Its daemon is reporting."""
        patience = max(_LEAST_SILENCE, _MISSED_REPORTS * self.interval)
        is_fresh = self.reported is not None and now - self.reported < patience
        return is_fresh and not self.is_dead(now)

    def is_stranger(self, now: float) -> bool:
        """It might hold VIPs or flows that we know nothing of."""
        return not (self.has_listed or self.is_dead(now))

    def could_take_over(self, now: float) -> bool:
        return self.state.wants_vips and not self.is_dead(now)

    def view(self, now: float) -> View:
        return View(
            is_dead=self.is_dead(now),
            is_active=self.is_active(now),
            wants_vips=self.state.wants_vips,
            networks=self.state.networks,
            claims=self.claims,
        )

    def status(
        self, name: str, handoff: str | None, latest: Mapping[Address, Claim], now: float
    ) -> PeerStatus:
        held = () if self.is_dead(now) else self.claims.items()
        return PeerStatus(
            name=name,
            address=str(self.pulse.address),
            state="dead" if self.is_dead(now) else "alive" if self.is_active(now) else "silent",
            draining=self.state.draining,
            report_age=None if self.reported is None else round(now - self.reported, 2),
            handoff=handoff,
            vips=tuple(str(vip) for vip, claim in held if latest.get(vip, claim) == claim),
        )
