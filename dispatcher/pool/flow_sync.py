"""Every node knows which peer holds each session, so any node can take over as its entry."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.pool import FLOW_KEY_SIZE, SESSION_FLOW
from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.kernel import Journal
from dispatcher.pool.mesh import Outbox
from dispatcher.pool.messages import Flows, Message

_RELIST_SECONDS = 600  # mends what a full ring or table has lost
_STAMP_SECONDS = 2.0  # an idle flow's age is known to a second


def net_changes(flows: NDArray[Any]) -> NDArray[Any]:
    """Each flow's last word, without those that both began and ended here."""
    keys = flows.view([("key", f"V{FLOW_KEY_SIZE}"), ("", f"V{flows.itemsize - FLOW_KEY_SIZE}")])[
        "key"
    ]
    _, first = np.unique(keys, return_index=True)
    _, from_end = np.unique(keys[::-1], return_index=True)
    last = flows[len(flows) - 1 - from_end]
    changes: NDArray[Any] = last[last["is_open"] | ~flows["is_open"][first]]
    return changes


class FlowSync:
    def __init__(self, journal: Journal, broadcast: Callable[[Message], None]) -> None:
        self._journal, self._broadcast = journal, broadcast
        self._listing_since: dict[Address, float] = {}
        journal.listeners.append(self._tell)

    def close(self) -> None:
        self._journal.listeners.remove(self._tell)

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

    def _tell(self, flows: NDArray[Any]) -> None:
        if len(changes := net_changes(flows)):
            self._broadcast(Flows(flows=changes.tobytes()))
