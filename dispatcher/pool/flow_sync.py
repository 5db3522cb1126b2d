"""Every node knows which peer holds each session, so any node can take over as its entry."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.pool import FLOW_KEY_SIZE, SESSION_FLOW
from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.frames import Outbox
from dispatcher.pool.kernel import Journal
from dispatcher.pool.messages import Flows, Message

_RELIST_SECONDS = 600  # mends what a full ring or table has lost
_STAMP_SECONDS = 2.0  # an idle flow's age is known to a second
_FORGOTTEN_AFTER = 600.0
_SETTLING_SECONDS = 0.1  # for clients to hear that a VIP has moved
_HANDSHAKE_SECONDS = 15.0  # an unconfirmed flow lasts no longer: see bpf/flow_state.h


def keys_of(flows: NDArray[Any]) -> NDArray[Any]:
    parts = [("key", f"V{FLOW_KEY_SIZE}"), ("", f"V{flows.itemsize - FLOW_KEY_SIZE}")]
    return flows.view(parts)["key"]


def without(flows: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    return flows[~np.isin(keys_of(flows), keys_of(others))]


def net_changes(flows: NDArray[Any]) -> NDArray[Any]:
    """Each flow's last word, without those that both began and ended here."""
    _, first = np.unique(keys_of(flows), return_index=True)
    _, from_end = np.unique(keys_of(flows)[::-1], return_index=True)
    last = flows[len(flows) - 1 - from_end]
    changes: NDArray[Any] = last[last["is_open"] | ~flows["is_open"][first]]
    return changes


class FlowSync:
    def __init__(self, journal: Journal, broadcast: Callable[[Message], None]) -> None:
        self._journal, self._broadcast = journal, broadcast
        self._listing_since: dict[Address, float] = {}
        self._last_alive: dict[Address, float] = {}
        self._has_moved = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._unconfirmed: list[tuple[float, NDArray[Any]]] = []
        """Flows that we have told of early, and when to take that back."""

    def open(self) -> None:
        self._journal.listeners.append(self._tell_changes)
        self._task = asyncio.create_task(self._keep_telling_unconfirmed())

    def close(self) -> None:
        if self._task:
            self._journal.listeners.remove(self._tell_changes)
            self._task.cancel()
            self._task = None

    def note_move(self) -> None:
        """A VIP's packets are about to come in by another node."""
        self._has_moved.set()

    async def keep_listing(self, outbox: Outbox) -> None:
        with contextlib.suppress(OSError):  # the stream has broken, and its successor starts over
            while True:
                outbox.send(messages.encode(Flows(listing="begins")))
                for flows in self._journal.held():
                    outbox.send(messages.encode(Flows(flows=flows.tobytes())))
                    await outbox.drain()
                    await asyncio.sleep(0)
                outbox.send(messages.encode(Flows(listing="ends")))
                await asyncio.sleep(_RELIST_SECONDS)

    def receive(self, peer: Address, message: Flows) -> None:
        if count := len(message.flows) // SESSION_FLOW.itemsize:
            self._journal.note(peer, np.frombuffer(message.flows, SESSION_FLOW, count))
        if message.listing == "begins":
            self._listing_since[peer] = time.monotonic()
        elif message.listing == "ends" and peer in self._listing_since:
            took = time.monotonic() - self._listing_since.pop(peer)
            self._journal.forget(peer, older_than=took + _STAMP_SECONDS)

    def forget_departed(self, living: Collection[Address], now: float) -> None:
        """A peer that is dead, or no longer listed, has a while in which to come back."""
        self._last_alive.update(dict.fromkeys(living, now))
        for peer, when in list(self._last_alive.items()):
            if now - when > _FORGOTTEN_AFTER:
                self._journal.forget(peer, older_than=0)
                del self._last_alive[peer]

    def _tell(self, flows: NDArray[Any]) -> None:
        if len(flows):
            self._broadcast(Flows(flows=flows.tobytes()))

    def _tell_changes(self, flows: NDArray[Any]) -> None:
        changes = net_changes(flows)
        self._tell(changes)
        self._unconfirmed = [(due, without(early, changes)) for due, early in self._unconfirmed]

    async def _keep_telling_unconfirmed(self) -> None:
        """A handshake that straddles a move could never end: its new entry does not know it.

        At other times peers hear only of confirmed flows, so that a flood stays on one node.
        """
        loop = asyncio.get_running_loop()
        while True:
            next_lapse = self._unconfirmed[0][0] if self._unconfirmed else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(next_lapse):
                    await self._has_moved.wait()
            if self._has_moved.is_set():
                self._has_moved.clear()
                self._tell_unconfirmed(loop.time())
                await asyncio.sleep(_SETTLING_SECONDS)
                self._tell_unconfirmed(loop.time())
            while self._unconfirmed and self._unconfirmed[0][0] <= loop.time():
                _, lapsed = self._unconfirmed.pop(0)
                lapsed["is_open"] = False
                self._tell(lapsed)

    def _tell_unconfirmed(self, now: float) -> None:
        flows = self._journal.unconfirmed()
        for _, early in self._unconfirmed:
            flows = without(flows, early)
        if len(flows):
            self._tell(flows)
            self._unconfirmed.append((now + _HANDSHAKE_SECONDS, flows))
