"""A live copy of the kernel's interfaces, routes and neighbours."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface, ip_network
from typing import Any, NamedTuple

from pyroute2 import AsyncIPRoute, NetlinkError
from pyroute2.netlink import rtnl
from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

from dispatcher.model.service import Address, Network

# linux/if_arp.h, linux/rtnetlink.h and linux/neighbour.h
_ETHERNET = 1
_LOWER_UP = 0x10000
_MAIN_TABLE = 254
_UNICAST, _LOCAL = 1, 2
_NUD_STATIC = 0xC0  # NOARP or PERMANENT
_NUD_VALID = 0xDE
_NTF_USE = 1

_EVERYWHERE: dict[int, str] = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
_GROUPS = (
    rtnl.RTMGRP_LINK
    | rtnl.RTMGRP_NEIGH
    | rtnl.RTMGRP_IPV4_IFADDR
    | rtnl.RTMGRP_IPV6_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE
    | rtnl.RTMGRP_IPV6_ROUTE
)


class Link(NamedTuple):
    ifindex: int
    name: str
    mac: bytes
    mtu: int
    kind: str | None
    has_carrier: bool


class Route(NamedTuple):
    network: Network
    ifindexes: tuple[int, ...]
    gateways: tuple[Address, ...]


class Neighbour(NamedTuple):
    ifindex: int
    address: Address


class Path(NamedTuple):
    """The kernel's way to an address."""

    neighbour: Neighbour
    source: Address | None
    is_own: bool


class Resolved(NamedTuple):
    mac: bytes
    is_static: bool


class Host:
    """Netlink calls run in the event loop, so a busy API can delay them but never tangle them."""

    def __init__(self, on_neighbour: Callable[[Neighbour], None]) -> None:
        self.links: dict[int, Link] = {}
        """Ethernet interfaces alone."""
        self.routes: list[Route] = []
        """The main table, with the most preferred route to a network last."""
        self.addresses: list[tuple[int, IPv4Interface | IPv6Interface]] = []
        self.own_addresses: set[Address] = set()
        self.neighbours: dict[Neighbour, Resolved] = {}
        self.is_stale = True
        self._on_neighbour = on_neighbour
        self._prefixes: dict[tuple[int, int], set[int]] = {}
        self._paths: dict[tuple[int, int, int], Path | None] = {}
        self.netlink, self._events = AsyncIPRoute(), AsyncIPRoute()

    async def open(self) -> None:
        await self._events.bind(groups=_GROUPS)
        await self._read_neighbours()

    def close(self) -> None:
        self.netlink.close()
        self._events.close()

    async def follow(self) -> None:
        while True:
            try:
                async for message in self._events.get():
                    if message["event"].endswith("NEIGH"):
                        self._note_neighbour(message)
                    else:
                        self.is_stale = True
            except (NetlinkError, OSError):  # the socket overflowed, and events were lost
                self._events.close()
                self._events = AsyncIPRoute()
                await asyncio.sleep(0.1)
                await self.open()
                self.is_stale = True

    async def refresh(self) -> None:
        """Read links and routes whole: the kernel removes IPv4 routes with no event."""
        self.is_stale = False
        links, routes, addresses = [await _dump(kind) for kind in ("link", "route", "addr")]
        self.addresses = [
            (
                each["index"],
                ip_interface((each.get("local") or each.get("address"), each["prefixlen"])),
            )
            for each in addresses
            if each["family"] in _EVERYWHERE
        ]
        self.links = {
            each["index"]: Link(
                each["index"],
                each.get("ifname"),
                _parse_mac(each.get("address")),
                min(each.get("mtu"), 0xFFFF),
                each.get(("linkinfo", "kind")),
                bool(each["flags"] & _LOWER_UP),
            )
            for each in links
            if each["ifi_type"] == _ETHERNET
        }
        self.routes, self.own_addresses, self._paths = [], set(), {}
        prefixes: dict[tuple[int, int], set[int]] = {}
        for route in sorted(routes, key=lambda each: -each.get("priority", 0)):
            if route["family"] not in _EVERYWHERE:
                continue
            network = ip_network(
                (route.get("dst") or _EVERYWHERE[route["family"]], route["dst_len"])
            )
            shift = network.max_prefixlen - network.prefixlen
            first = int(network.network_address)
            prefixes.setdefault((network.version, shift), set()).add(first >> shift)
            if route["type"] == _LOCAL and not shift:
                self.own_addresses.add(network.network_address)
            elif route["type"] == _UNICAST and route["table"] == _MAIN_TABLE:
                hops = route.get("multipath") or [route]
                ifindexes = (hop.get("oif") for hop in hops)
                gateways = (ip_address(each) for hop in hops if (each := hop.get("gateway")))
                self.routes.append(Route(network, tuple(filter(None, ifindexes)), tuple(gateways)))
        self._prefixes = dict(sorted(prefixes.items()))

    async def path(self, address: Address) -> Path | None:
        """The kernel is asked once for each route, however many backends lie behind it."""
        route = self._longest_match(address)
        if route is None:
            return None
        if route not in self._paths:
            self._paths[route] = await self._ask_route(address)
        path = self._paths[route]
        if path and path.neighbour.address.is_unspecified:  # on the link itself
            return path._replace(neighbour=Neighbour(path.neighbour.ifindex, address))
        return path

    async def resolve(self, neighbours: Iterable[Neighbour]) -> None:
        """Have the kernel resolve these, as if a packet were waiting for each."""
        for ifindex, address in neighbours:
            with contextlib.suppress(NetlinkError):  # the link has gone, or the table is full
                await self.netlink.neigh(
                    "replace", ifindex=ifindex, dst=str(address), state=0, flags=_NTF_USE
                )

    def _longest_match(self, address: Address) -> tuple[int, int, int] | None:
        number = int(address)
        for (version, shift), networks in self._prefixes.items():
            if version == address.version and number >> shift in networks:
                return version, shift, number >> shift
        return None

    async def _ask_route(self, address: Address) -> Path | None:
        try:
            [route] = await self.netlink.route("get", dst=str(address))
        except NetlinkError:
            return None
        gateway = route.get("gateway") or route.get(("via", "addr")) or "::"
        source = route.get("prefsrc")
        neighbour = Neighbour(route.get("oif"), ip_address(gateway))
        return Path(neighbour, ip_address(source) if source else None, route["type"] == _LOCAL)

    async def _read_neighbours(self) -> None:
        messages = await _dump("neigh")
        self.neighbours.clear()
        for message in messages:
            self._note_neighbour(message)

    def _note_neighbour(self, message: Any) -> None:
        if message["family"] not in _EVERYWHERE or not message.get("dst"):
            return
        neighbour = Neighbour(message["ifindex"], ip_address(message.get("dst")))
        mac, state = message.get("lladdr"), message["state"]
        if message["event"] == "RTM_NEWNEIGH" and state & _NUD_VALID and mac and len(mac) == 17:
            self.neighbours[neighbour] = Resolved(_parse_mac(mac), bool(state & _NUD_STATIC))
        else:
            self.neighbours.pop(neighbour, None)
        self._on_neighbour(neighbour)


async def _dump(kind: str) -> list[Any]:
    """A change during a dump spoils it, and leaves its socket unfit for another."""
    while True:
        with contextlib.suppress(NetlinkDumpInterrupted):
            async with AsyncIPRoute() as netlink:
                return [each async for each in await getattr(netlink, kind)("dump")]
        await asyncio.sleep(0.05)


def _parse_mac(text: str) -> bytes:
    return bytes.fromhex(text.replace(":", ""))
