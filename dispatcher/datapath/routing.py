"""What a Service means for a first packet: from a VIP, a port and a client to a group. No I/O."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_network

from dispatcher.model.policy import Rule
from dispatcher.model.service import Address, Backend, Network, Port, Service

DENIED = 0
_EVERYWHERE = {4: ip_network("0.0.0.0/0"), 6: ip_network("::/0")}


def digest(*parts: object) -> int:
    """A number for the kernel that is the same after a restart. Never 0."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) or 1


def port_prefixes(first: int, last: int) -> Iterator[tuple[int, int]]:
    """Cover a range of ports with (port, prefix length) pairs."""
    while first <= last:
        size = min(first & -first, 1 << (last - first + 1).bit_length() - 1)
        yield first, 17 - size.bit_length()
        first += size


@dataclass(frozen=True, slots=True)
class Frontend:
    """Ports of a VIP that are all treated alike."""

    vip: Address
    port: Port
    first: int
    last: int
    lane: int
    sources: int
    """Names an entry of `Routing.source_groups`."""
    leads_sessions: bool


class Routing:
    def __init__(self, service: Service, reachable: Mapping[str, Iterable[Address]]) -> None:
        """`reachable` gives, by backend name, the addresses that packets can be sent to."""
        self._service = service
        self._versions = {name: {each.version for each in reachable[name]} for name in reachable}
        sites = filter(None, (each.site for each in service.backends))
        self._relayers = {network for site in sites for network in site.senders}
        """Where other sites send from. What they pass to us is never passed on."""
        self.groups: dict[int, tuple[Backend, ...]] = {}
        self.source_groups: dict[int, dict[Network, int]] = {}
        """The longest prefix that holds a client gives its group. The first holds everyone."""
        self.frontends = [
            frontend
            for vip in service.vips
            for port in service.ports
            for frontend in self._split(vip, port)
        ]

    def default_group(self, frontend: Frontend) -> int:
        """For a client that no rule names, whatever `sourceRanges` says."""
        rules = self._rules_for(frontend.first)
        rule = next((each for each in rules.values() if not each.match.sources), None)
        return self._group(rule, frontend.vip.version, frontend.port)

    def groups_of(self, frontend: Frontend) -> set[int]:
        groups = {*self.source_groups[frontend.sources].values(), self.default_group(frontend)}
        return groups - {DENIED}

    def _split(self, vip: Address, port: Port) -> Iterator[Frontend]:
        policy = self._service.policy
        named = {*policy.session_ports, *(n for rule in policy.rules for n in rule.match.ports)}
        edges = {edge for n in named if port.port <= n <= port.last for edge in (n, n + 1)}
        starts = sorted({port.port, port.last + 1, *edges})
        lane = digest(self._service.name, vip.packed, port.protocol.value, port.port)
        for first, after in itertools.pairwise(starts):
            sources = self._sources(vip.version, port, self._rules_for(first))
            yield Frontend(
                vip, port, first, after - 1, lane, sources, first in policy.session_ports
            )

    def _rules_for(self, port: int) -> dict[int, Rule]:
        rules = enumerate(self._service.policy.rules)
        return {n: rule for n, rule in rules if not rule.match.ports or port in rule.match.ports}

    def _sources(self, version: int, port: Port, rules: Mapping[int, Rule]) -> int:
        """Flatten sourceRanges and first-match rules into one longest-match table."""
        number = digest(self._service.name, version, _port_name(port), *rules)
        if number in self.source_groups:
            return number
        everywhere = _EVERYWHERE[version]
        allowed = set(self._service.source_ranges or [everywhere])
        first_rule: dict[Network, int] = {}
        for position, rule in rules.items():
            for network in rule.match.sources or [everywhere]:
                first_rule.setdefault(network, position)
        named = (everywhere, *allowed, *first_rule, *self._relayers)
        networks = {each for each in named if each.version == version}

        groups: dict[tuple[int | None, bool], int] = {}
        table = self.source_groups[number] = {}
        enclosing: list[Network] = []
        for network in sorted(networks, key=lambda each: (each.network_address, each.prefixlen)):
            enclosing = [each for each in enclosing if network.network_address in each] + [network]
            if allowed.isdisjoint(enclosing):
                table[network] = DENIED
                continue
            first = min(
                (first_rule[each] for each in enclosing if each in first_rule), default=None
            )
            stays = not self._relayers.isdisjoint(enclosing)
            if (first, stays) not in groups:
                chosen = None if first is None else rules[first]
                groups[first, stays] = self._group(chosen, version, port, stays=stays)
            table[network] = groups[first, stays]
        return number

    def _group(self, rule: Rule | None, version: int, port: Port, *, stays: bool = False) -> int:
        labels = rule.backends.items() if rule else ()
        selected = [
            each for each in self._service.backends if not rule or rule.selects(each.labels)
        ]
        selected = [each for each in selected if not (stays and each.site)]
        able = [
            backend
            for backend in selected
            if version in self._versions[backend.name] and backend.port_for(port) is not None
        ]
        # Where every selected backend can serve, families and ports share one group.
        narrowed_by = () if len(able) == len(selected) else (version, _port_name(port))
        number = digest(self._service.name, sorted(labels), *narrowed_by, *["stays"] * stays)
        self.groups[number] = tuple(able)
        return number


def _port_name(port: Port) -> str | None:
    return port.target_port if isinstance(port.target_port, str) else None
