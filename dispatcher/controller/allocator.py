"""Who has which address, in which node pool. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from itertools import chain

from dispatcher.model.errors import ConflictError, InvalidError, NoRoomError
from dispatcher.model.kubernetes import AddressPoolSpec, address_span
from dispatcher.model.service import Address


@dataclass(frozen=True, slots=True)
class Request:
    """What a Service asks for."""

    key: str
    namespace: str
    ports: tuple[tuple[str, int, int], ...]
    """Protocol, first and last."""
    families: tuple[int, ...] = (4,)
    needs_every_family: bool = False
    addresses: tuple[Address, ...] = ()
    address_pool: str | None = None
    sharing_key: str | None = None

    def objection_to(self, other: "Request") -> str | None:
        """Why the two can't share an address. It goes to a tenant, so it names no other's."""
        if self.namespace != other.namespace and not self.shares_key_with(other):
            return "belongs to a Service in another namespace"
        for protocol, first, last in self.ports:
            for theirs, low, high in other.ports:
                if protocol == theirs and first <= high and low <= last:
                    return f"has {protocol} port {max(first, low)} in use by another Service"
        return None

    def shares_key_with(self, other: "Request") -> bool:
        return self.sharing_key is not None and self.sharing_key == other.sharing_key


class Range:
    """An AddressPool."""

    def __init__(self, name: str, spec: AddressPoolSpec) -> None:
        self.name, self.spec = name, spec
        spans = map(address_span, spec.addresses)
        self._spans = [(first.version, int(first), int(last)) for first, last in spans]

    def __contains__(self, address: Address) -> bool:
        number = int(address)
        return any(v == address.version and low <= number <= high for v, low, high in self._spans)

    def offers(self, family: int) -> Iterator[Address]:
        """Leaves out what is likely to be a subnet's own, broadcast or anycast address."""
        for version, low, high in self._spans:
            for number in range(low, high + 1) if version == family else ():
                if family == 4 and (low == high or number % 256 not in (0, 255)):
                    yield IPv4Address(number)
                elif family == 6 and (low == high or number % 2**64):
                    yield IPv6Address(number)


Grants = Mapping[str, Sequence[Address]]
"""One Service's addresses, by node pool."""


class Allocator:
    def __init__(self) -> None:
        self.ranges: list[Range] = []
        self._holders: defaultdict[Address, dict[tuple[str, str], Request]] = defaultdict(dict)
        """By Service and node pool."""
        self._held: defaultdict[str, set[tuple[str, Address]]] = defaultdict(set)
        self._reserved: defaultdict[Address, set[str]] = defaultdict(set)
        self._reservations: dict[str, Sequence[Address]] = {}

    def reserve(self, owner: str, addresses: Sequence[Address]) -> None:
        """Keep out of the addresses of a node, or of another balancer's Service."""
        for address in set(self._reservations.pop(owner, ())):
            self._reserved[address].remove(owner)
            if not self._reserved[address]:
                del self._reserved[address]
        for address in addresses:
            self._reserved[address].add(owner)
        if addresses:
            self._reservations[owner] = addresses

    def hold(self, request: Request, grants: Grants) -> None:
        """Take addresses that the Service has already, unless they clash with an earlier one's."""
        for node_pool, addresses in grants.items():
            for address in addresses:
                if not self._rival(request, node_pool, address):
                    self._take(request, node_pool, address)

    def keep_only(self, key: str, grants: Grants) -> bool:
        """Free the rest of a Service's addresses, and say whether there were any."""
        kept = {(pool, address) for pool, addresses in grants.items() for address in addresses}
        freed = self._held[key] - kept
        for node_pool, address in freed:
            del self._holders[address][key, node_pool]
            if not self._holders[address]:
                del self._holders[address]
        self._held[key] -= freed
        if not self._held[key]:
            del self._held[key]
        return bool(freed)

    def assigned(self, within: Range) -> int:
        return sum(address in within for address in self._holders.keys() | self._reserved.keys())

    def node_pools_of(self, key: str) -> set[str]:
        return {pool for pool, _ in self._held.get(key, ())}

    def keep(self, request: Request, node_pool: str) -> list[Address]:
        """What a Service may go on using when its request can't be met."""
        held = sorted(self._held.get(request.key, ()), key=str)
        kept = {
            address.version: address
            for pool, address in held
            if pool == node_pool and not self._rival(request, pool, address)
        }
        for address in kept.values():
            self._take(request, node_pool, address)
        return [kept[family] for family in request.families if family in kept]

    def assign(self, request: Request, node_pool: str) -> list[Address]:
        """The Service's addresses in a node pool. It holds its former ones until `keep_only`."""
        ranges = self._ranges_for(request, node_pool)
        self._check(request)
        found, failures = [], []
        for family in request.families:
            try:
                found.append(self._choose(request, node_pool, family, ranges))
            except NoRoomError as error:
                failures.append(error)
        if failures and (request.needs_every_family or not found):
            raise failures[0]
        for address in found:
            self._take(request, node_pool, address)
        return found

    def _ranges_for(self, request: Request, node_pool: str) -> list[Range]:
        """Those that name the node pool come first."""
        ranges = (each for each in self.ranges if each.spec.serves(node_pool))
        named = (each for each in ranges if request.address_pool in (None, each.name))
        return sorted(named, key=lambda each: (not each.spec.node_pools, each.name))

    def _check(self, request: Request) -> None:
        held = {address for _, address in self._held.get(request.key, ())}
        for address in request.addresses:
            if address.version not in request.families:
                raise InvalidError(f"{address} is not of one of the Service's ipFamilies")
            ranges = (each for each in self.ranges if request.address_pool in (None, each.name))
            if address not in held and not any(address in each for each in ranges):
                raise InvalidError(f"{address} is not in {_describe(request)}")

    def _choose(
        self, request: Request, node_pool: str, family: int, ranges: Sequence[Range]
    ) -> Address:
        def usable(address: Address) -> bool:
            return (
                address.version == family
                and any(address in each for each in ranges)
                and not self._obstacle(request, node_pool, address)
            )

        held = sorted(
            (pool, each) for pool, each in self._held.get(request.key, ()) if each.version == family
        )
        here = [each for pool, each in held if pool == node_pool]
        elsewhere = [each for pool, each in held if pool != node_pool]
        asked = [each for each in request.addresses if each.version == family]
        if found := next(filter(usable, sorted(asked, key=lambda a: a not in here)), None):
            return found
        for address in asked:
            obstacle = self._obstacle(request, node_pool, address)
            if address in here and not obstacle:
                return address
            if obstacle and address not in elsewhere and any(address in each for each in ranges):
                raise ConflictError(f"{address} {obstacle}")
        automatic = [each for each in ranges if each.spec.auto_assign or request.address_pool]
        # Where it has a choice, kube-proxy must not see one address on two Services.
        reusable = chain(elsewhere, self._shared_with(request, node_pool))
        candidates = chain(
            here,
            (address for address in reusable if any(address in each for each in automatic)),
            (each for each in _offers(automatic, family) if each not in self._holders),
            (each for each in _offers(automatic, family) if not self._in_use(each, node_pool)),
        )
        if found := next(filter(usable, candidates), None):
            return found
        for address in here:  # Its AddressPool has gone: better the old address than none.
            if not self._obstacle(request, node_pool, address):
                return address
        raise NoRoomError(f"no IPv{family} address is free in {_describe(request)}")

    def _shared_with(self, request: Request, node_pool: str) -> Iterator[Address]:
        for address, holders in self._holders.items() if request.sharing_key else ():
            for (_, pool), other in holders.items():
                if pool == node_pool and request.shares_key_with(other):
                    yield address

    def _in_use(self, address: Address, node_pool: str) -> bool:
        return any(pool == node_pool for _, pool in self._holders.get(address, ()))

    def _obstacle(self, request: Request, node_pool: str, address: Address) -> str | None:
        is_ours = (node_pool, address) in self._held.get(request.key, ())
        if address in self._reserved and not is_ours:
            return "belongs to a node or to another balancer"
        for _, pool in self._holders.get(address, ()):
            if pool != node_pool and not is_ours and not self._is_apart(address, node_pool, pool):
                return "is in use in another node pool"
        return self._rival(request, node_pool, address)

    def _is_apart(self, address: Address, *node_pools: str) -> bool:
        """Only by naming a node pool does an AddressPool say that it is a network of its own."""
        return any(
            address in each and pool in each.spec.node_pools
            for each in self.ranges
            for pool in node_pools
        )

    def _rival(self, request: Request, node_pool: str, address: Address) -> str | None:
        for (key, pool), other in self._holders.get(address, {}).items():
            if pool == node_pool and key != request.key and (why := request.objection_to(other)):
                return why
        return None

    def _take(self, request: Request, node_pool: str, address: Address) -> None:
        self._holders[address][request.key, node_pool] = request
        self._held[request.key].add((node_pool, address))


def _offers(ranges: Iterable[Range], family: int) -> Iterator[Address]:
    return (address for each in ranges for address in each.offers(family))


def _describe(request: Request) -> str:
    return f"AddressPool {request.address_pool}" if request.address_pool else "any AddressPool"
