"""Sessions as operators see them: listed, ended, and placed on request."""

import socket
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.bindings import NO_ADDRESS
from dispatcher.datapath.catalog import PROTOCOL_NUMBERS, Catalog
from dispatcher.datapath.flows import FlowTable
from dispatcher.datapath.layouts import pack_address, raw, unpack_address
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.routing import digest
from dispatcher.model.errors import InvalidError, NoRoomError
from dispatcher.model.service import Address, Affinity
from dispatcher.model.status import Flow, FlowPage, Placement

_PROTOCOLS = {number: protocol for protocol, number in PROTOCOL_NUMBERS.items()}
_ABORT_TRIES = 3  # a flow that changes between being seen and being ended is spared
_MOST_NUDGES = 4096  # the rest are reset when their clients next speak


class Sessions:
    nudge: Callable[[Address, int, Address, int], None] | None = None

    def __init__(self, maps: Maps, catalog: Catalog, table: FlowTable) -> None:
        self._maps, self._catalog, self.table = maps, catalog, table
        self.peer_names: dict[bytes, str] = {}

    def page(
        self, *, service: str | None, client: Address | None, cursor: int, limit: int
    ) -> FlowPage:
        owners = self._catalog.bindings.array["service"]
        found = self.table.find(
            owners == digest(service) if service else owners > 0,
            client=pack_address(client) if client else None,
            start=cursor,
            limit=limit + 1,
        )
        shown, has = found[:limit], self.table.has
        states = np.select(
            [self.table.is_closed(shown), ~has(shown, "CONFIRMED"), has(shown, "IDLE")],
            ["closed", "pending", "idle"],
            "active",
        )
        flows = map(self._describe, shown, states.tolist(), self.table.ages(shown).tolist())
        following = int(found["slot"][limit]) if len(found) > limit else None
        return FlowPage(flows=tuple(filter(None, flows)), next=following)

    def evict_client(self, service: str, client: Address) -> int:
        """Returns its flows, with those that peers hold: each peer must end its own."""
        self._forget(digest(service), pack_address(client))
        bindings = self._catalog.bindings
        wanted, held_here = bindings.array["service"] == digest(service), bindings.held_here()
        elsewhere = len(self._open_flows(wanted & ~held_here, client))
        return elsewhere + self._abort(wanted & held_here, client)

    def evict_all(self, row: int) -> int:
        bindings = self._catalog.bindings.array
        theirs = (
            (bindings["row"] == row) & (bindings["flows"] > 0) & self._catalog.bindings.held_here()
        )
        return self._abort(theirs) if theirs.any() else 0

    def evict_one(self, row: int) -> None:
        """End one active session of a backend, whichever comes first."""
        found = self._open_flows(
            (self._catalog.bindings.array["row"] == row) & self._catalog.bindings.held_here()
        )
        found = found[self.table.has(found, "CONFIRMED") & ~self.table.has(found, "IDLE")]
        leading = found[self.table.has(found, "LEADS")]
        if len(leading):
            self._end(leading[:1])
        elif self.table.has(found[:1], "JOINS").any():
            client = unpack_address(found["client"][0].tobytes())
            self.evict_client(self._catalog.owners[row][0], client)
        else:
            self._end(found[:1])

    def place(
        self, service: str, *, client: Address | None, port: int | None, now: float
    ) -> Placement:
        """Choose as the kernel would for a new flow, and debit the backend for a while."""
        listing = self._catalog.listings[service]
        routing, ranges = listing.routing, listing.roster.service.source_ranges
        if client and ranges and not any(client in each for each in ranges):
            raise InvalidError(f"client: {client} is outside the sourceRanges of {service}")
        frontends = [
            each
            for each in routing.frontends
            if (port is None or each.first <= port <= each.last)
            and (client is None or client.version == each.vip.version)
        ]
        if not frontends:
            raise InvalidError(f"{service} has no VIP for that port and the client's family")
        frontend = frontends[0]
        port, protocol = port or frontend.first, frontend.port.protocol
        number = self.table.pick(
            pack_address(frontend.vip),
            PROTOCOL_NUMBERS[protocol],
            port,
            client=pack_address(client) if client else NO_ADDRESS,
            route=(0, 0) if client else (routing.default_group(frontend), frontend.lane),
        )
        binding = self._catalog.bindings[number]
        if binding is None:
            raise NoRoomError(f"no backend of {service} can take this session now")
        self._catalog.rows.reserve(binding.row, now)
        backend = self._catalog.owners[binding.row][1].backend
        return Placement(
            backend=backend.name,
            address=str(backend.address_of(frontend.vip.version)),
            port=(port + binding.port_shift) % 65536,
            protocol=protocol,
        )

    def expire_affinities(self) -> None:
        """Make space. The kernel already ignores an affinity that has timed out."""
        keys, values = self._maps.affinities.read()
        if not len(keys):
            return
        services = (listing.roster.service for listing in self._catalog.listings.values())
        timeouts = {
            digest(each.name): each.affinity_timeout
            for each in services
            if each.session_affinity is Affinity.CLIENT_IP
        }
        owners, owner_of = np.unique(keys["owner"], return_inverse=True)
        limits = np.array([timeouts.get(owner, -1) for owner in owners.tolist()])[owner_of]
        now = np.uint32(self.table.clock() // self._maps.constants["SECOND"])
        is_old = (now - values["seen"]).view(np.int32) > limits
        for key, row in zip(keys[is_old], values["row"][is_old].tolist(), strict=True):
            visit = self._maps.visits.key(raw(key["client"].tobytes()), row)
            if not self._maps.visits.get(bytes(visit)):
                self._maps.affinities.discard(key.tobytes())

    def _forget(self, owner: int, client: bytes) -> None:
        for remembered in (self._maps.newcomers, self._maps.affinities):
            remembered.discard(bytes(remembered.key(raw(client), owner)))

    def _open_flows(
        self, bindings: NDArray[np.bool_], client: Address | None = None
    ) -> NDArray[Any]:
        found = self.table.find(bindings, client=pack_address(client) if client else None)
        return found[~self.table.is_closed(found)]

    def _abort(self, bindings: NDArray[np.bool_], client: Address | None = None) -> int:
        total = 0
        for _ in range(_ABORT_TRIES):
            found = self._open_flows(bindings, client)
            ended = self._end(found)
            total += ended
            if ended == len(found):
                break
        return total

    def _end(self, found: NDArray[Any]) -> int:
        ended = self.table.abort(found)
        for sighting in found[self.table.has(found, "TCP")][:_MOST_NUDGES]:
            flow = sighting["flow"]
            if self.nudge and (binding := self._catalog.bindings[int(flow["binding"])]):
                self.nudge(
                    unpack_address(binding.vip),
                    socket.ntohs(int(flow["service_port"])),
                    unpack_address(sighting["client"].tobytes()),
                    socket.ntohs(int(flow["client_port"])),
                )
        return ended

    def _describe(self, sighting: Any, state: str, age: float) -> Flow | None:
        flow = sighting["flow"]
        binding = self._catalog.bindings[int(flow["binding"])]
        if binding is None:
            return None
        _, member = self._catalog.owners.get(binding.row, (None, None))
        is_peers = binding.delivery == self._maps.constants["DELIVERY_PEER"]
        return Flow(
            service=self._catalog.names.get(binding.service),
            backend=member.backend.name if member and not is_peers else None,
            node=self.peer_names.get(binding.backend) if is_peers else None,
            protocol=_PROTOCOLS[binding.protocol],
            client=str(unpack_address(sighting["client"].tobytes())),
            client_port=socket.ntohs(int(flow["client_port"])),
            vip=str(unpack_address(binding.vip)),
            port=socket.ntohs(int(flow["service_port"])),
            state=state,
            idle=round(age, 1),
        )
