"""The other nodes: our streams and probes to them, and what comes back."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping

from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.colleague import Colleague
from dispatcher.pool.flow_sync import FlowSync
from dispatcher.pool.frames import Outbox
from dispatcher.pool.kernel import Journal, Vips
from dispatcher.pool.keys import Keys
from dispatcher.pool.liveness import Liveness
from dispatcher.pool.mesh import Mesh
from dispatcher.pool.messages import Flows, Message, Report, State

log = logging.getLogger(__name__)

_STARTING_SECONDS = 20.0  # nodes that boot together do not complain of each other
_STRANGER_SECONDS = 65.0  # a datapath stops answering probes a minute after its daemon does


class Company:
    """Empty in a pool of one."""

    def __init__(
        self,
        keys: Keys,
        *,
        vips: Vips,
        journal: Journal,
        greeting: Callable[[], Iterable[Message]],
        receive: Callable[[str, Message], None],
        on_change: Callable[[], None],
    ) -> None:
        self._keys, self._greeting, self._receive = keys, greeting, receive
        self._on_change = on_change
        self.peers: dict[str, Colleague] = {}
        self.liveness = Liveness(vips, self._note_change)
        self._mesh = Mesh(keys, greet=self._greet, receive=self._hear)
        self.broadcast = self._mesh.broadcast
        self.flows = FlowSync(journal, self.broadcast)
        self._joined: tuple[str, Address, int] | None = None
        self._problem: str | None = None

    async def join(self, name: str, address: Address | None, port: int | None) -> None:
        """Listen for peers, if there is a pool. Cheap when nothing has changed."""
        wanted = (name, address, port) if address and port and self._keys else None
        if wanted != self._joined:
            self.leave()
        self._problem = None
        if wanted and not self._joined:
            try:
                await self._mesh.listen(*wanted)
                self.liveness.open(*wanted[1:])
            except OSError as error:
                self.leave()
                why = os.strerror(error.errno or 0)
                self._problem = f"cannot listen for peers on {address} port {port}: {why}"
            else:
                self.flows.open()
                self._joined = wanted

    def leave(self) -> None:
        for part in (self.liveness, self._mesh, self.flows):
            part.close()
        self._joined = None

    def set_peers(self, addresses: Mapping[str, Address], now: float) -> None:
        self.liveness.set_peers(addresses)
        self._mesh.set_peers(addresses if self._joined else {})
        known = {(name, each.pulse.address): each for name, each in self.peers.items()}
        self.peers = {
            name: known.get((name, pulse.address)) or Colleague(pulse, now)
            for name, pulse in self.liveness.pulses.items()
        }
        living = (each for each in self.peers.values() if not each.is_dead(now))
        self.flows.forget_departed({each.pulse.address for each in living}, now)

    def is_introduced(self, now: float) -> bool:
        """Whether we know the claims and flows of every peer that might have any.

        A minority that answers probes but never speaks, as with a wrong key, is not waited for.
        It is the one that waits.
        """
        strangers = [each for each in self.peers.values() if each.is_stranger(now)]
        if any(now - each.since < _STRANGER_SECONDS for each in strangers):
            return False
        living = sum(not each.is_dead(now) for each in self.peers.values())
        return 2 * len(strangers) <= living

    def is_alone(self) -> bool:
        return bool(self.peers) and not any(each.pulse.is_answering for each in self.peers.values())

    def silent(self, now: float) -> set[str]:
        return {name for name, each in self.peers.items() if not each.is_active(now)}

    def living(self, now: float) -> set[str]:
        return {name for name, each in self.peers.items() if not each.has_failed(now)}

    def draining(self) -> set[str]:
        return {name for name, each in self.peers.items() if each.state.draining}

    def problems(self, now: float) -> dict[str, str]:
        unheard = {
            name: f"nothing has been heard from {each.pulse.address}: is Headroom running there,"
            " with this node among its peers, and is the pool's port open to TCP and UDP?"
            for name, each in self.peers.items()
            if (each.spoke is None or not each.pulse.has_answered)
            and now - each.since > _STARTING_SECONDS
        }
        found = {f"peer {name}": text for name, text in (unheard | self._mesh.problems).items()}
        return {"pool": self._problem} if self._problem else found

    def _note_change(self) -> None:
        now = time.monotonic()
        self._on_change()
        for name, peer in self.peers.items():
            if peer.pulse.has_answered and peer.was_dead != peer.is_dead(now):
                peer.was_dead = not peer.was_dead
                log.warning("peer %s %s", name, "does not answer" if peer.was_dead else "is back")

    async def _greet(self, outbox: Outbox) -> None:
        for message in self._greeting():
            outbox.send(messages.encode(message))
        await self.flows.keep_listing(outbox)

    def _hear(self, name: str, message: Message) -> None:
        peer, now = self.peers[name], time.monotonic()
        before = peer.view(now), peer.has_listed
        peer.spoke = now
        if isinstance(message, Flows):
            self.flows.receive(peer.pulse.address, message)
            peer.has_listed |= message.listing == "ends"
        elif isinstance(message, State):
            peer.state = message
            peer.claims = {vip: claim for vip, claim in message.claims if claim.owner == name}
        elif isinstance(message, Report):
            peer.reported, peer.interval = now, message.interval
        self._receive(name, message)
        if isinstance(message, State) or before != (peer.view(now), peer.has_listed):
            self._note_change()
