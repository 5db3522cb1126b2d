"""The other nodes: our streams and probes to them, and what each last said."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from dispatcher.model.errors import HostError
from dispatcher.model.pool import Claim, Pool
from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.flow_sync import FlowSync
from dispatcher.pool.kernel import Journal, Vips
from dispatcher.pool.keys import Keys
from dispatcher.pool.liveness import Liveness
from dispatcher.pool.mesh import Mesh, Outbox
from dispatcher.pool.messages import Flows, Message, Report, State
from dispatcher.pool.succession import View

_LEAST_SILENCE = 0.6
_MISSED_REPORTS = 3
_FAILED_AFTER = 0.6  # a needless failover must not move a peer's UDP sessions
_FORGOTTEN_AFTER = 600.0
_UNINTRODUCED_SECONDS = 65.0  # a datapath stops answering probes a minute after its daemon does


@dataclass(slots=True)
class Heard:
    """What one peer has told us."""

    since: float = field(default_factory=time.monotonic)
    state: State | None = None
    claims: dict[Address, Claim] = field(default_factory=dict)
    at: float = 0.0
    reported: float | None = None
    interval: float = 0.0
    is_forgotten: bool = False

    def is_fresh(self, now: float) -> bool:
        patience = max(_LEAST_SILENCE, _MISSED_REPORTS * self.interval)
        return self.reported is not None and now - self.reported < patience


class Company:
    def __init__(
        self,
        name: str,
        keys: Keys,
        address: Address,
        pool: Pool,
        *,
        vips: Vips,
        journal: Journal,
        greeting: Callable[[], Iterable[Message]],
        receive: Callable[[str, Message], None],
        on_change: Callable[[], None],
    ) -> None:
        self.address, self.port, self._journal = address, pool.port, journal
        self._greeting, self._receive, self._on_change = greeting, receive, on_change
        self.heard: dict[str, Heard] = {}
        try:
            self.liveness = Liveness(vips, address, pool.port, on_change)
        except OSError as error:
            raise self._cannot_listen(error) from None
        self.mesh = Mesh(name, keys, greet=self._greet, receive=self._hear)
        self._flows = FlowSync(journal, self.mesh.broadcast)

    async def listen(self) -> None:
        try:
            await self.mesh.listen(self.address, self.port)
        except OSError as error:
            self.close()
            raise self._cannot_listen(error) from None

    def close(self) -> None:
        for part in (self.liveness, self.mesh, self._flows):
            part.close()

    def set_peers(self, peers: Mapping[str, Address]) -> None:
        for name, pulse in self.liveness.pulses.items():
            if peers.get(name) != pulse.address:
                self._journal.forget(pulse.address, older_than=_FORGOTTEN_AFTER)
                del self.heard[name]
        self.heard = {name: self.heard.get(name) or Heard() for name in peers}
        self.liveness.set_peers(peers)
        self.mesh.set_peers(peers)

    def views(self, now: float) -> dict[str, View]:
        return {
            name: View(
                is_dead=self._is_dead(name, now),
                is_active=heard.is_fresh(now),
                wants_vips=bool(heard.state and heard.state.wants_vips),
                networks=heard.state.networks if heard.state else (),
                claims=heard.claims,
            )
            for name, heard in self.heard.items()
        }

    def is_introduced(self, now: float) -> bool:
        """Whether we know the claims of every peer that might have any."""
        return all(
            (heard.state and heard.reported)
            or self._is_dead(name, now)
            or now - heard.since > _UNINTRODUCED_SECONDS
            for name, heard in self.heard.items()
        )

    def is_alone(self) -> bool:
        pulses = self.liveness.pulses.values()
        return bool(pulses) and not any(pulse.is_answering for pulse in pulses)

    def silent(self, now: float) -> set[str]:
        return {
            name
            for name, each in self.heard.items()
            if not each.is_fresh(now) or self._is_dead(name, now)
        }

    def failed(self, now: float, *, after: float = _FAILED_AFTER) -> set[str]:
        pulses = self.liveness.pulses.items()
        return {
            name for name, each in pulses if self._is_dead(name, now) and now - each.since >= after
        }

    def draining(self) -> set[str]:
        return {name for name, each in self.heard.items() if each.state and each.state.draining}

    def forget_long_dead(self, now: float) -> None:
        gone = self.failed(now, after=_FORGOTTEN_AFTER)
        for name, heard in self.heard.items():
            if name in gone and not heard.is_forgotten:
                self._journal.forget(self.liveness.pulses[name].address, older_than=0)
            heard.is_forgotten = name in gone

    def _is_dead(self, name: str, now: float) -> bool:
        """A peer that has come back may speak before our next probe finds it."""
        pulse, spoke = self.liveness.pulses[name], self.heard[name].at
        return pulse.is_alive is False and not (
            spoke > pulse.since and now - spoke < _LEAST_SILENCE
        )

    async def _greet(self, outbox: Outbox) -> None:
        for message in self._greeting():
            outbox.send(messages.encode(message))
        await self._flows.keep_listing(outbox)

    def _hear(self, name: str, message: Message) -> None:
        heard = self.heard[name]
        now = heard.at = time.monotonic()
        if isinstance(message, Flows):
            self._flows.receive(self.liveness.pulses[name].address, message)
        elif isinstance(message, State):
            heard.state = message
            heard.claims = {vip: claim for vip, claim in message.claims if claim.owner == name}
            self._on_change()
        else:
            self._receive(name, message)
        if isinstance(message, Report):
            was_fresh = heard.is_fresh(now)
            heard.reported, heard.interval = now, message.interval
            if not was_fresh:
                self._on_change()

    def _cannot_listen(self, error: OSError) -> HostError:
        why = os.strerror(error.errno or 0)
        return HostError(f"cannot listen for peers on {self.address} port {self.port}: {why}")
