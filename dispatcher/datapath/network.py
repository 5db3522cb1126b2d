"""Fits the datapath to its host, and keeps it fitted as interfaces and routes change."""

import pathlib
from collections.abc import Mapping

from dispatcher.datapath.catalog import Catalog, Reach, prefix_length
from dispatcher.datapath.hops import Hops
from dispatcher.datapath.host import Host, Path
from dispatcher.datapath.layouts import MAPPED_V4, pack_address, raw, unpack_address
from dispatcher.datapath.ledger import Ledger
from dispatcher.datapath.maps import Maps, number_key
from dispatcher.datapath.peers import Peers
from dispatcher.datapath.uplinks import Uplinks
from dispatcher.model.config import NodeSettings
from dispatcher.model.plan import Delivery
from dispatcher.model.pool import Segment
from dispatcher.model.service import Address, Backend

_SYSCTL = pathlib.Path("/proc/sys/net")
_LOWEST_PORT, _ALL_PORTS = 1024, 65536 - 1024
_FEWEST_NAT_PORTS = 8192


def nat_port_range(low: int, high: int) -> tuple[int, int]:
    """The first NAT port and their number: all but the ephemeral ones, if enough are left."""
    count = _ALL_PORTS - max(0, high + 1 - max(low, _LOWEST_PORT))
    if count < _FEWEST_NAT_PORTS or count == _ALL_PORTS:
        return _LOWEST_PORT, _ALL_PORTS
    return (high + 1 if high < 65535 else _LOWEST_PORT), count


class Network:
    def __init__(self, maps: Maps, catalog: Catalog, settings: NodeSettings) -> None:
        self.settings = settings
        self.host = Host(on_neighbour=lambda neighbour: self.hops.refresh(neighbour))
        self.uplinks = Uplinks(maps.links)
        self.hops: Hops = Hops(self.host, catalog, maps.constants, self.uplinks.takes_xdp)
        self.peers = Peers(maps, catalog, self.host, self.uplinks.takes_xdp)
        self.segments: tuple[Segment, ...] = ()
        self._catalog = catalog
        [self._kernel_settings] = maps.settings.share()
        self._exits = Ledger(maps.exits)
        self._exit_entries: dict[bytes, bytes] = {}
        self._uplink_indexes: set[int] = set()
        self._had_default_route: set[int] = set()

    @property
    def has_uplink(self) -> bool:
        attachments = self.uplinks.attachments
        return any(
            attachments[each].mode != "none" for each in self._uplink_indexes & attachments.keys()
        )

    async def refresh(self) -> None:
        await self.host.refresh()
        links, routes = self.host.links, self.host.routes
        # An interface that loses its default route for a moment still has sessions on it.
        defaults = (route for route in routes if not route.network.prefixlen)
        self._had_default_route.update(each for route in defaults for each in route.ifindexes)
        self._had_default_route &= links.keys()
        named = {link.ifindex for link in links.values() if link.name in self.settings.interfaces}
        self._uplink_indexes = named if self.settings.interfaces else set(self._had_default_route)
        extra = self.settings.extra_interfaces
        self._uplink_indexes |= {link.ifindex for link in links.values() if link.name in extra}
        self._copy_routes()
        self.segments = self._find_segments()
        await self.peers.configure(self.settings, self._uplink_indexes)
        await self.refresh_hops()

    async def refresh_hops(self) -> None:
        for backend in list(self._catalog.bindings.nat.numbers):
            if path := await self.host.path(unpack_address(backend)) or self.hops.paths.get(
                backend
            ):
                self.hops.set_path(backend, path)

    async def attach(self) -> None:
        """Cheap when nothing has changed, so it also mends what another tool has removed."""
        low, high = map(int, (_SYSCTL / "ipv4/ip_local_port_range").read_text().split())
        ports = nat_port_range(low, high)
        self._kernel_settings.first_nat_port, self._kernel_settings.nat_ports = ports
        self.hops.prune()
        others = self.hops.interfaces | self.peers.interfaces
        wanted = self._uplink_indexes, others, self.settings.attach
        if self.peers.tunnel and self.uplinks.attach_tunnel(self.peers.tunnel):
            await self.peers.start_tunnel()
        if await self.uplinks.reconcile(self.host.links, *wanted):
            await self.refresh_hops()

    async def reach(
        self, backend: Backend, former: Reach | None
    ) -> tuple[Reach, dict[Address, Path]]:
        """How to reach a backend, with the paths for full NAT. A lost route changes nothing."""
        local = Reach(Delivery.LOCAL, dict.fromkeys(backend.addresses))
        if backend.node == self.settings.node:
            return local, {}
        if peer := self.peers.addresses.get(backend.node or ""):
            return Reach(Delivery.PEER, dict.fromkeys(backend.addresses), peer), {}
        paths = {}
        for address in backend.addresses:
            path = await self.host.path(address) or self.hops.paths.get(pack_address(address))
            if path and path.source:
                paths[address] = path
        if any(self._is_behind_us(backend, path) for path in paths.values()):
            return local, {}
        if former == local and not paths:
            return local, {}
        paths = {a: path for a, path in paths.items() if path.neighbour.ifindex in self.host.links}
        return Reach(Delivery.NAT, {address: path.source for address, path in paths.items()}), paths

    def problems(self, reaches: Mapping[str, Mapping[str, Reach]]) -> dict[str, str]:
        names = {link.name for link in self.host.links.values()}
        found = {
            f"interface {name}": "there is no Ethernet interface of this name"
            for name in self.settings.interfaces
            if name not in names
        }
        if not self.settings.interfaces and not self._uplink_indexes:
            found["interfaces"] = (
                "no Ethernet interface has a default route: name one in `interfaces`"
            )
        for attachment in self.uplinks.attachments.values():
            if attachment.mode == "none":
                found[f"interface {attachment.interface}"] = f"cannot attach: {attachment.reason}"
        if self.peers.problem:
            found["tunnel"] = self.peers.problem
        closed = {version for version in (4, 6) if not self._forwards(version)}
        for service, backends in reaches.items():
            for name, reach in backends.items():
                if not reach.sources:
                    found[f"{service}/{name}"] = "no route over Ethernet leads to this backend"
                elif closed and reach.delivery is Delivery.LOCAL:
                    for address in reach.sources.keys() - self.host.own_addresses:
                        if address.version in closed:
                            found[f"IPv{address.version} forwarding"] = (
                                f"is off, so packets cannot reach local backends such as {address}:"
                                f" run `sysctl net.ipv{address.version}.conf.all.forwarding=1`"
                            )
        return found

    def _find_segments(self) -> tuple[Segment, ...]:
        host = self.host
        defaults = [route for route in host.routes if not route.network.prefixlen]
        return tuple(
            Segment(
                network=address.network,
                interface=link.name,
                ifindex=ifindex,
                mac=link.mac,
                source=address.ip,
                gateways=tuple(
                    gateway
                    for route in defaults
                    for gateway in route.gateways
                    if ifindex in route.ifindexes and gateway.version == address.version
                ),
                has_carrier=link.has_carrier,
            )
            for ifindex, address in host.addresses
            if ifindex in self._uplink_indexes and not address.is_link_local
            for link in [host.links[ifindex]]
        )

    def _is_behind_us(self, backend: Backend, path: Path) -> bool:
        if path.is_own or backend.node:
            return path.is_own
        return bool(self._uplink_indexes) and path.neighbour.ifindex not in self._uplink_indexes

    def _forwards(self, version: int) -> bool:
        names = [self.host.links[each].name for each in self._uplink_indexes]
        files = [_SYSCTL / f"ipv{version}/conf/{name}/forwarding" for name in names]
        return not any(each.exists() and each.read_text() == "0\n" for each in files)

    def _copy_routes(self) -> None:
        exits = self._exits.map
        broadest = sorted(self.host.routes, key=lambda route: route.network.prefixlen)
        entries = {
            bytes(exits.key(prefix_length(network), raw(pack_address(network.network_address)))): (
                number_key(ifindexes[0])
            )
            for network, ifindexes, _ in broadest[: exits.capacity // 2 - 1]
            if ifindexes
        }
        # Or IPv6's default route would cover IPv4 too.
        entries.setdefault(bytes(exits.key(96, raw(MAPPED_V4 + bytes(4)))), bytes(4))
        self._exits.write(self._exit_entries, entries)
        self._exits.erase(self._exit_entries, entries)
        self._exits.prune()
        self._exit_entries = entries
