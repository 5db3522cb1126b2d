"""Which flows this node holds, and which its peers do."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.bindings import NO_ADDRESS, Binding
from dispatcher.datapath.catalog import PROTOCOL_NUMBERS, Catalog
from dispatcher.datapath.layouts import pack_address, raw
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.ring import Ring
from dispatcher.datapath.sessions import Sessions
from dispatcher.model.plan import Counts
from dispatcher.model.pool import ENDINGS, SESSION_FLOW
from dispatcher.model.service import Address

_BATCH = 4096
_BATCH_SECONDS = 0.02  # peers must know of a session well within 100 ms
_WHILE_HELD_SECONDS = 25 * 3600

Flows = NDArray[Any]
"""Of `SESSION_FLOW`."""


class Journal:
    def __init__(self, maps: Maps, catalog: Catalog, sessions: Sessions) -> None:
        self._maps, self._catalog, self._sessions = maps, catalog, sessions
        self._event = np.dtype(maps.build.layouts.by_name("flow_event"))
        self.listeners: list[Callable[[Flows], None]] = []
        """Each is given the flows that have begun or ended here, in order."""

    async def run(self) -> None:
        with contextlib.closing(Ring(self._maps.flow_events, batch=_BATCH)) as ring:
            while True:
                await ring.wait()
                started = time.monotonic()
                events = np.frombuffer(b"".join(ring.read()), self._event)
                flows = self._describe(events["sighting"])
                flows["is_open"], flows["ending"] = events["has_begun"], self._endings(events)
                for listener in self.listeners:
                    listener(flows)
                await asyncio.sleep(max(_BATCH_SECONDS, 4 * (time.monotonic() - started)))

    def counts(self) -> Counts:
        return self._catalog.rows.counts()

    def held(self) -> Iterator[Flows]:
        """Every established flow that this node translates, a batch at a time."""
        table = self._sessions.table
        for found in table.scan(self._catalog.bindings.held_here(), _BATCH):
            is_answered = table.has(found, "ACCEPTED") | ~table.has(found, "TCP")
            yield self._describe(
                found[table.has(found, "CONFIRMED") & is_answered & ~table.is_closed(found)]
            )

    def unconfirmed(self) -> Flows:
        """Up to a batch of those that a backend has answered, and whose client has yet to."""
        table, flows = self._sessions.table, np.zeros(0, SESSION_FLOW)
        if table.totals.flows == table.totals.held:
            return flows
        for found in table.scan(self._catalog.bindings.held_here()):
            is_waiting = table.has(found, "ACCEPTED") & ~table.has(found, "CONFIRMED")
            more = self._describe(found[is_waiting & ~table.is_closed(found)])
            flows = np.concatenate([flows, more], dtype=SESSION_FLOW)  # or ports would be swapped
            if len(flows) >= _BATCH:
                break
        flows["has_affinity"] = False
        return flows[:_BATCH]

    def note(self, peer: Address, flows: Flows) -> None:
        """Take in flows that a peer has begun or ended, each named once."""
        table, bindings = self._sessions.table, self._catalog.bindings
        flows = flows[np.isin(flows["protocol"], list(PROTOCOL_NUMBERS.values()))]
        sightings = table.new_sightings(len(flows))
        sightings["client"] = flows["client"].copy().view(np.uint8).reshape(-1, 16)
        flow = sightings["flow"]
        flow["client_port"], flow["service_port"] = (
            flows[name].view("<u2") for name in ("client_port", "port")
        )
        ends = pack_address(peer), NO_ADDRESS
        delivery = self._maps.constants["DELIVERY_PEER"]
        frontends, frontend_of = np.unique(
            flows[["vip", "protocol", "service"]], return_inverse=True
        )
        numbers = [
            bindings.borrow(Binding(vip, *ends, protocol, delivery, 0, 0, service))
            if bindings.numbers.left
            else 0
            for vip, protocol, service in frontends.tolist()
        ]
        flow["binding"] = np.array(numbers, np.uint16)[frontend_of]
        table.submit(sightings[flows["is_open"] & (flow["binding"] > 0)], "ERRAND_VOUCH")
        table.submit(sightings[~flows["is_open"]], "ERRAND_RETRACT")
        self._note_affinities(flows[flows["has_affinity"]])

    def forget(self, peer: Address, *, older_than: float) -> None:
        """Close a peer's flows that neither it nor a packet has mentioned for so many seconds."""
        table, bindings = self._sessions.table, self._catalog.bindings
        theirs = np.zeros(len(bindings.array), np.bool_)
        theirs[list(bindings.peer.numbers.get(pack_address(peer), ()))] = True
        for found in table.scan(theirs):
            table.submit(
                found[table.has(found, "VOUCHED") & (table.ages(found) > older_than)],
                "ERRAND_RETRACT",
            )

    def _note_affinities(self, flows: Flows) -> None:
        if not len(flows):
            return
        affinities = self._maps.affinities
        now = self._sessions.table.clock() // self._maps.constants["SECOND"]
        flows = flows[np.argsort(flows["is_open"], kind="stable")]
        fields = flows[["client", "service", "backend", "is_open", "ending"]]
        for client, service, backend, is_open, ending in fields.tolist():
            key, row = bytes(affinities.key(raw(client), service)), self._catalog.rows.find(backend)
            current = affinities.get(key)
            if ending == ENDINGS.index("evicted"):  # so that it is placed afresh, on any node
                affinities.discard(key)
                self._maps.newcomers.discard(key)
            elif row and (is_open or (current and current.row == row)):
                seen = now + _WHILE_HELD_SECONDS * is_open
                with contextlib.suppress(OSError):  # the map is full
                    affinities.put(key, bytes(affinities.value(backend, row, seen)))

    def _describe(self, sightings: NDArray[Any]) -> Flows:
        flow, flows = sightings["flow"], np.zeros(len(sightings), SESSION_FLOW)
        bindings = self._catalog.bindings.array[flow["binding"]]
        flows["client"], flows["vip"] = (
            each.copy().view("V16")[:, 0] for each in (sightings["client"], bindings["vip"])
        )
        flows["client_port"], flows["port"] = (
            flow[name].view(">u2") for name in ("client_port", "service_port")
        )
        flows["protocol"], flows["service"] = bindings["protocol"], bindings["service"]
        flows["backend"] = self._catalog.rows.identities()[bindings["row"]]
        flows["has_affinity"] = self._sessions.table.has(sightings, "JOINS", "LEADS")
        flows["is_open"] = True
        return flows

    def _endings(self, events: NDArray[Any]) -> NDArray[Any]:
        table, found = self._sessions.table, events["sighting"]
        reasons = {
            "open": events["has_begun"] > 0,
            "evicted": table.has(found, "ABORTED"),
            "reset by the client": table.has(found, "CLIENT_RESET"),
            "reset by the backend": table.has(found, "BACKEND_RESET"),
            "closed": table.is_closed(found),
            "timed out": events["has_expired"] > 0,
        }
        return np.select(
            list(reasons.values()), list(map(ENDINGS.index, reasons)), ENDINGS.index("moved")
        )
