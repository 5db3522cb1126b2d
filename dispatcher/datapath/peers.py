"""The way to each peer: its MAC on one segment, or else a tunnel."""

import contextlib
import hashlib
import os
import random
import secrets
import socket
from collections.abc import Callable, Collection, Mapping

from pyroute2 import AsyncIPRoute, NetlinkError

from dispatcher.datapath import neighbours
from dispatcher.datapath.bindings import Hop
from dispatcher.datapath.catalog import Catalog
from dispatcher.datapath.host import Host, Path
from dispatcher.datapath.layouts import pack_address
from dispatcher.datapath.maps import Maps
from dispatcher.model.config import NodeSettings
from dispatcher.model.pool import Handoff, Segment
from dispatcher.model.service import Address

TUNNEL = "headroom0"
_HAND_OFF_PREFIX = bytes.fromhex("024852")  # see is_hand_off_mac in bpf/packet.h
_TUNNEL_OVERHEAD = {4: 50, 6: 70}
_TUNNEL_MTU = 9216
_WITNESSES = 4


async def remove_tunnel(netlink: AsyncIPRoute) -> None:
    with contextlib.suppress(OSError, NetlinkError):  # there is none
        await netlink.link("del", index=socket.if_nametoindex(TUNNEL))


class Peers:
    def __init__(
        self, maps: Maps, catalog: Catalog, host: Host, takes_xdp: Callable[[int], bool]
    ) -> None:
        self._catalog, self._host, self._takes_xdp = catalog, host, takes_xdp
        self._constants = maps.constants
        [self._kernel] = maps.settings.share()
        if not any(self._kernel.tunnel_token):
            # It is a frame's destination, so it must look like a unicast MAC.
            self._kernel.tunnel_token[:] = (
                secrets.randbits(16) & ~1 | 2,
                secrets.randbits(16),
                secrets.randbits(16),
            )
        self.addresses: dict[str, Address] = {}
        self.own_address: Address | None = None
        self.handoffs: dict[str, str] = {}
        """`mac` or `tunnel`, for each peer that can be reached."""
        self.tunnel: int | None = None
        self._tunnel_fault: str | None = None
        self._paths: dict[str, Path] = {}
        self._always_tunnel = False
        self._source_mac = b""

    @property
    def token(self) -> bytes:
        """What a peer must know to use our tunnel."""
        return bytes(self._kernel.tunnel_token)

    @property
    def interfaces(self) -> set[int]:
        return {path.neighbour.ifindex for path in self._paths.values()}

    @property
    def problem(self) -> str | None:
        return self._tunnel_fault if not all(map(self._is_next_door, self._paths)) else None

    async def configure(self, settings: NodeSettings, uplinks: Collection[int]) -> None:
        pool = settings.pool
        addresses = {peer.name: peer.address for peer in pool.peers} if pool else {}
        listed = addresses.pop(settings.node, None)
        paths = {
            name: path
            for name, address in addresses.items()
            if (path := await self._host.path(address) or self._paths.get(name))
        }
        self.addresses, self._paths = addresses, paths  # together, since `steer` may run meanwhile
        self._set_own_address(listed or next((path.source for path in self._paths.values()), None))
        self.handoffs = {name: how for name, how in self.handoffs.items() if name in self._paths}
        self._always_tunnel = bool(pool and pool.handoff is Handoff.TUNNEL)
        # Switches learn a source MAC, so each node needs its own.
        self._source_mac = _HAND_OFF_PREFIX + hashlib.sha256(settings.node.encode()).digest()[:3]
        self._kernel.tunnel_exit = min(uplinks, default=0)
        port = socket.htons(pool.port) if pool else 0
        if port != self._kernel.pool_port:
            await remove_tunnel(self._host.netlink)
            self._kernel.pool_port = port
        self.tunnel = await self._open_tunnel(pool.port + 1) if pool else None

    def steer(self, tokens: Mapping[str, bytes], dead: Collection[str]) -> None:
        """Point hand-offs at each peer. A way that is unknown for now stays as it was."""
        bindings = self._catalog.bindings
        for name, path in self._paths.items():
            if hop := self._hop(name, path, tokens.get(name)):
                bindings.peer.set_hop(pack_address(self.addresses[name]), hop)
                self.handoffs[name] = "tunnel" if hop.ifindex == self.tunnel else "mac"
        living = {pack_address(each) for name, each in self.addresses.items() if name not in dead}
        bindings.set_dead_peers(frozenset(bindings.peer.numbers.keys() - living))

    def ask_around(self, segment: Segment) -> None:
        """Have the gateways speak up, and a few other hosts in case those are down."""
        known = {each.address for each in self._host.neighbours if each.address in segment.network}
        others = list(known.difference(self.addresses.values(), segment.gateways))
        for host in (*segment.gateways, *random.sample(others, min(len(others), _WITNESSES))):
            neighbours.ask(segment.interface, segment.mac, segment.source, host)

    def _is_next_door(self, name: str) -> bool:
        return (
            not self._always_tunnel and self._paths[name].neighbour.address == self.addresses[name]
        )

    def _hop(self, name: str, path: Path, token: bytes | None) -> Hop | None:
        link = self._host.links.get(path.neighbour.ifindex)
        if link and self._is_next_door(name):
            resolved = self._host.neighbours.get(path.neighbour)
            state = self._constants["HOP_READY" if self._takes_xdp(link.ifindex) else "HOP_STACK"]
            return (
                Hop(resolved.mac + self._source_mac, link.ifindex, link.mtu, state, link.mac)
                if resolved
                else None
            )
        if link and token and self.tunnel:
            mtu = min(link.mtu - _TUNNEL_OVERHEAD[self.addresses[name].version], _TUNNEL_MTU)
            return Hop(token + self._source_mac, self.tunnel, mtu, self._constants["HOP_TUNNEL"])
        return None

    def _set_own_address(self, address: Address | None) -> None:
        roles, role = self._catalog.roles, self._constants["ROLE_POOL"]
        if address:
            roles.acquire(pack_address(address), role)
        if self.own_address:
            roles.release(pack_address(self.own_address), role)
        self.own_address = address

    async def _open_tunnel(self, port: int) -> int | None:
        netlink = self._host.netlink
        self._tunnel_fault = None
        try:
            if not await netlink.link_lookup(ifname=TUNNEL):
                await netlink.link(
                    "add",
                    ifname=TUNNEL,
                    kind="vxlan",
                    vxlan_port=port,
                    vxlan_collect_metadata=True,
                    vxlan_learning=False,
                    mtu=_TUNNEL_MTU,
                )
            return socket.if_nametoindex(TUNNEL)
        except NetlinkError as error:
            self._tunnel_fault = (
                f"cannot make the VXLAN device that routed peers need: {os.strerror(error.code)}"
            )
            return None

    async def start_tunnel(self) -> None:
        """Only once its program is attached: without that, it would let anyone's frames in."""
        if self.tunnel and not (
            self.tunnel in self._host.links and self._host.links[self.tunnel].has_carrier
        ):
            try:
                await self._host.netlink.link("set", index=self.tunnel, state="up")
            except NetlinkError as error:
                self._tunnel_fault = f"cannot start {TUNNEL}: {os.strerror(error.code)}"
