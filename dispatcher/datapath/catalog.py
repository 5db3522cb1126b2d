"""Writes Services into the kernel's maps, each at a cost that depends on it alone."""

import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.datapath.bindings import NO_ADDRESS, Binding, Bindings
from dispatcher.datapath.groups import Groups
from dispatcher.datapath.layouts import pack_address, raw
from dispatcher.datapath.ledger import Ledger, Roles
from dispatcher.datapath.maps import Maps, number_key
from dispatcher.datapath.routing import Frontend, Routing, digest, port_prefixes
from dispatcher.datapath.rows import Rows
from dispatcher.model.errors import NoRoomError
from dispatcher.model.plan import Delivery, Member, Plan, Roster
from dispatcher.model.service import Address, Affinity, Backend, Network, Port, Protocol, Service

PROTOCOL_NUMBERS = {Protocol.TCP: 6, Protocol.UDP: 17}
_BITS_BEFORE_PORT = 128 + 8 + 8
_BITS_BEFORE_CLIENT = 64


class Reach(NamedTuple):
    """How packets get to one backend."""

    delivery: Delivery
    sources: Mapping[Address, Address | None]
    """Each of its addresses that has a route, with this node's own if it takes full NAT."""
    peer: Address | None = None
    """The node that it lives behind."""


class _Way(NamedTuple):
    """One backend, as one frontend's group uses it."""

    lane: int
    backend: Backend
    frontend: Frontend


@dataclass(slots=True)
class Listing:
    """All that one Service holds in the kernel."""

    roster: Roster
    routing: Routing
    bindings: list[int] = field(default_factory=list)
    roles: list[tuple[bytes, int]] = field(default_factory=list)
    entries: dict[str, dict[bytes, bytes]] = field(default_factory=dict)


def prefix_length(network: Network) -> int:
    return network.prefixlen + (96 if network.version == 4 else 0)


def _zones_of(service: Service) -> int:
    division = service.policy.distribution
    return len({each.labels.get(division.by, "") for each in service.backends}) if division else 0


class Catalog:
    def __init__(self, maps: Maps) -> None:
        self._maps, self._constants = maps, maps.constants
        self.rows, self.roles, self._groups = Rows(maps), Roles(maps), Groups(maps)
        self.bindings = Bindings(maps, self.rows, self.roles)
        # In the order of writing: a frontend must find all that it refers to.
        names = ("lanes", "source_groups", "frontends")
        self._ledgers = {name: Ledger(getattr(maps, name)) for name in names}
        self.listings: dict[str, Listing] = {}
        self.owners: dict[int, tuple[str, Member]] = {}
        """The Service and the member in each row."""
        self.names: dict[int, str] = {}
        """Each Service's name, by its digest."""
        self._zones: Counter[str] = Counter()

    def put(
        self, service: Service, reach: Mapping[str, Reach], own_vips: Iterable[Address] = ()
    ) -> Roster:
        """Add or replace a Service. `own_vips` are also addresses of the node itself."""
        routing = Routing(service, {name: each.sources for name, each in reach.items()})
        ways = self._ways(routing)
        identities = {each.name: digest(service.name, each.name) for each in service.backends}
        self.rows.numbers.require(sum(not self.rows.find(each) for each in identities.values()))
        self._require_zones(service)
        self._groups.require_room(routing.groups)
        uncapped = service.policy.model_copy(update={"max_sessions": None})  # for a whole site
        rows = {
            b.name: self.rows.acquire(
                identities[b.name], uncapped if b.site else service.policy, reach[b.name].delivery
            )
            for b in service.backends
        }
        members = (
            Member(rows[b.name], b, reach[b.name].delivery, identities[b.name])
            for b in service.backends
        )
        groups = {n: tuple(rows[b.name] for b in group) for n, group in routing.groups.items()}
        new = Listing(Roster(service, tuple(members), groups), routing)
        try:
            self._fill(new, ways, rows, reach)
            for name, ledger in self._ledgers.items():
                ledger.require_room(new.entries[name])
        except NoRoomError:
            self._release(new)
            raise
        for vip in service.vips:
            roles = ("ROLE_VIP",) if vip in own_vips else ("ROLE_VIP", "ROLE_VIRTUAL")
            new.roles += [(pack_address(vip), self._constants[role]) for role in roles]
        for address, role in new.roles:
            self.roles.acquire(address, role)
        self._replace(service.name, new)
        return new.roster

    def remove(self, name: str) -> None:
        self._replace(name, None)

    def publish(self, plan: Plan) -> None:
        self.rows.publish(plan)
        self.bindings.set_failed(plan.failed)
        for group, slots in plan.tables.items():
            self._groups.put_table(group, slots)

    def prune(self) -> None:
        """Call once every Service is in: drops what is left of an earlier daemon's."""
        for ledger in reversed(self._ledgers.values()):
            ledger.prune()
        self._groups.prune()
        self.bindings.prune()
        self.rows.prune()
        self.roles.prune()

    def _ways(self, routing: Routing) -> list[_Way]:
        lanes = {
            (frontend.lane, group): frontend
            for frontend in routing.frontends
            for group in routing.groups_of(frontend)
        }
        if sum(len(routing.groups[group]) for _, group in lanes) > self._maps.lanes.capacity:
            raise NoRoomError("too many combinations of a VIP, a port, a rule and a backend")
        return [
            _Way(lane ^ group, backend, frontend)
            for (lane, group), frontend in lanes.items()
            for backend in routing.groups[group]
        ]

    def _fill(
        self, listing: Listing, ways: list[_Way], rows: dict[str, int], reach: Mapping[str, Reach]
    ) -> None:
        owner = digest(listing.roster.service.name)
        pairs = [
            self._bindings_for(way, rows[way.backend.name], owner, reach[way.backend.name])
            for way in ways
        ]
        wanted = {binding for pair in pairs for binding in pair if binding}
        self.bindings.require_room(wanted)
        numbers = {binding: self.bindings.acquire(binding) for binding in wanted}
        listing.bindings = list(numbers.values())

        lanes, frontends = {}, dict(self._vip_frontends(listing, owner))
        for way, (binding, direct) in zip(ways, pairs, strict=True):
            lanes[bytes(self._maps.lanes.key(way.lane, binding.row))] = number_key(
                numbers[binding], 2
            )
            if direct:
                keys = self._direct_keys(direct, way.frontend.port, binding.port_shift)
                value = bytes(self._maps.frontends.value(direct_binding=numbers[direct]))
                frontends.update(dict.fromkeys(keys, value))
        sources = dict(self._source_entries(listing.routing))
        listing.entries = {"lanes": lanes, "source_groups": sources, "frontends": frontends}

    def _bindings_for(
        self, way: _Way, row: int, owner: int, reach: Reach
    ) -> tuple[Binding, Binding | None]:
        """The binding from the VIP, and the one that tracks traffic straight to the backend."""
        vip, port = way.frontend.vip, way.frontend.port
        protocol = PROTOCOL_NUMBERS[port.protocol]
        delivery = self._constants[f"DELIVERY_{reach.delivery.name}"]
        shift = ((way.backend.port_for(port) or 0) - port.port) % 65536
        address = next(each for each in reach.sources if each.version == vip.version)
        backend, source = (
            pack_address(reach.peer or address),
            address if reach.peer else reach.sources[address],
        )
        ends = backend, pack_address(source) if source else NO_ADDRESS, protocol
        binding = Binding(pack_address(vip), *ends, delivery, shift, row, owner)
        if reach.peer:
            return binding, None
        direct = self._constants["DELIVERY_DIRECT_OUT" if source else "DELIVERY_DIRECT_IN"]
        return binding, Binding(backend, *ends, direct, 0, 0, 0)

    def _direct_keys(self, direct: Binding, port: Port, shift: int) -> Iterator[bytes]:
        role = "ROLE_LOCAL_BACKEND" if direct.source == NO_ADDRESS else "ROLE_NAT_BACKEND"
        first = (port.port + shift) % 65536
        return self._frontend_keys(
            direct.vip, role, port.protocol, first, first + port.last - port.port
        )

    def _vip_frontends(self, listing: Listing, owner: int) -> Iterator[tuple[bytes, bytes]]:
        service = listing.roster.service
        for frontend in listing.routing.frontends:
            groups = listing.routing.source_groups[frontend.sources]
            value = self._maps.frontends.value(
                route=(next(iter(groups.values())), frontend.lane),
                service=owner,
                sources=frontend.sources if len(groups) > 1 else 0,
                affinity_seconds=round(service.affinity_timeout),
            )
            if service.session_affinity is Affinity.CLIENT_IP:
                mode = "AFFINITY_LEAD" if frontend.leads_sessions else "AFFINITY_JOIN"
                value.affinity = self._constants[mode]
            vip, protocol = pack_address(frontend.vip), frontend.port.protocol
            for key in self._frontend_keys(
                vip, "ROLE_VIP", protocol, frontend.first, frontend.last
            ):
                yield key, bytes(value)

    def _frontend_keys(
        self, address: bytes, role: str, protocol: Protocol, first: int, last: int
    ) -> Iterator[bytes]:
        fields = raw(address), self._constants[role], PROTOCOL_NUMBERS[protocol]
        for port, length in port_prefixes(first, min(last, 65535)):
            key = self._maps.frontends.key(_BITS_BEFORE_PORT + length, *fields, socket.htons(port))
            yield bytes(key)

    def _source_entries(self, routing: Routing) -> Iterator[tuple[bytes, bytes]]:
        for sources, groups in routing.source_groups.items():
            halves = sources & 0xFFFFFFFF, sources >> 32
            for network, group in list(groups.items())[1:]:  # the first is the frontend's own
                length = _BITS_BEFORE_CLIENT + prefix_length(network)
                address = raw(pack_address(network.network_address))
                yield (
                    bytes(self._maps.source_groups.key(length, halves, address)),
                    number_key(group, 8),
                )

    def _require_zones(self, service: Service) -> None:
        if wanted := _zones_of(service):
            others = self._zones.total() - self._zones[service.name]
            if others + wanted >= (limit := self._maps.zones.capacity):
                raise NoRoomError(f"a node holds at most {limit - 1:,} groups of `distribution`")

    def _replace(self, name: str, new: Listing | None) -> None:
        old = self.listings.pop(name, None)
        before, after = (each.entries if each else {} for each in (old, new))
        for member in old.roster.members if old else ():
            del self.owners[member.row]
        self.names.pop(digest(name), None)
        del self._zones[name]
        if new:
            service = new.roster.service
            if zones := _zones_of(service):
                self._zones[name] = zones
            compares_all = bool(zones) or service.has_sites
            self.listings[name], self.names[digest(name)] = new, name
            self.owners.update((member.row, (name, member)) for member in new.roster.members)
            for map_name, ledger in self._ledgers.items():
                if map_name == "source_groups":  # after the lanes that their members need
                    for group, rows in new.roster.groups.items():
                        self._groups.put(group, rows, service.policy, compares_all=compares_all)
                ledger.write(before.get(map_name, {}), after[map_name])
        if old:
            for map_name, ledger in reversed(self._ledgers.items()):
                ledger.erase(before[map_name], after.get(map_name, {}))
            for group in old.roster.groups.keys() - (new.roster.groups if new else ()):
                self._groups.remove(group)
            self._release(old)

    def _release(self, listing: Listing) -> None:
        for number in listing.bindings:
            self.bindings.release(number)
        for member in listing.roster.members:
            self.rows.release(member.row)
        for address, role in listing.roles:
            self.roles.release(address, role)
