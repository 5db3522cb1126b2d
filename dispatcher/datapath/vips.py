"""How traffic for a VIP is drawn to this node: by ARP and NDP, or by a route that others export."""

import contextlib
import socket
from collections.abc import Collection, Mapping
from ipaddress import ip_address
from typing import Any

from pyroute2 import AsyncIPRoute, NetlinkError

from dispatcher.datapath import neighbours
from dispatcher.datapath.layouts import pack_address, unpack_address
from dispatcher.datapath.maps import Maps
from dispatcher.model.pool import Claim, Segment
from dispatcher.model.service import Address

ROUTE_PROTOCOL = 72
"""Marks our routes."""
_NTF_PROXY = 8
_NUD_PERMANENT = 0x80


class Vips:
    """All of it is kept in the kernel, and outlives the daemon."""

    def __init__(self, maps: Maps, netlink: AsyncIPRoute) -> None:
        self._map, self._netlink, self._constants = maps.vips, netlink, maps.constants
        [self._kernel] = maps.settings.share()
        self._signal = maps.build.layouts.by_name("signal")
        self._links = {vip: record.ifindex for vip, record in self._records().items()}

    @property
    def neighbours_heard(self) -> int:
        return int(self._kernel.neighbours_heard)

    @property
    def yields(self) -> int:
        return int(self._kernel.yields)

    def claims(self, node: str) -> dict[Address, Claim]:
        """Those that the kernel is answering for."""
        return {
            vip: Claim(each.epoch, node, each.nonce, each.is_provisional)
            for vip, each in self._records().items()
            if each.is_owned
        }

    def own(self, vip: Address, claim: Claim, yield_token: int) -> None:
        record = self._map.value(
            claim.epoch, claim.nonce, yield_token, self._links[vip], True, claim.is_provisional
        )
        self._map.put(pack_address(vip), bytes(record))

    def disown(self, vip: Address) -> None:
        if record := self._map.get(pack_address(vip)):
            record.is_owned = False
            self._map.put(pack_address(vip), bytes(record))

    def announce(self, vip: Address, segment: Segment) -> None:
        neighbours.announce(segment.interface, segment.mac, vip)

    def signal(self, kind: str, token: int, vip: Address | None = None) -> bytes:
        """A datagram for a peer's datapath."""
        address = tuple(pack_address(vip)) if vip else ()
        return bytes(self._signal(self._constants[f"SIGNAL_{kind}"], token, address))

    def token_of_echo(self, datagram: bytes) -> int | None:
        with contextlib.suppress(ValueError):  # too short
            signal = self._signal.from_buffer_copy(datagram)
            if signal.kind == self._constants["SIGNAL_ECHO"]:
                return int(signal.token)
        return None

    async def place(self, links: Mapping[Address, int]) -> None:
        """Say which VIPs are on a subnet of ours, and on which interface."""
        for vip, ifindex in list(self._links.items()):
            if links.get(vip) != ifindex:
                self._map.discard(pack_address(vip))
                await self._listen_for(vip, self._links.pop(vip), "del")
        for vip in links.keys() - self._links.keys():
            self._links[vip] = links[vip]
            self._map.put(pack_address(vip), bytes(self._map.value(ifindex=links[vip])))
            await self._listen_for(vip, links[vip], "replace")

    async def listen_again(self) -> None:
        """The kernel drops its proxy entries when an interface goes down."""
        for vip, ifindex in list(self._links.items()):
            await self._listen_for(vip, ifindex, "replace")

    async def route(self, vips: Collection[Address], table: int | None) -> None:
        """Keep exactly these VIPs in a routing table."""
        if (table or 0) != self._kernel.route_table:
            await self._change_routes("del", await self._read_routes())
            self._kernel.route_table = table or 0
        if table:
            routed = await self._read_routes()
            await self._change_routes("del", routed.difference(vips))
            await self._change_routes("replace", set(vips) - routed)

    def _records(self) -> dict[Address, Any]:
        keys, values = self._map.read()
        return {
            unpack_address(key.tobytes()): self._map.value.from_buffer_copy(value.tobytes())
            for key, value in zip(keys, values, strict=True)
        }

    async def _listen_for(self, vip: Address, ifindex: int, command: str) -> None:
        """A proxy entry joins the solicited-node group, so that NICs and switches let it in."""
        if vip.version == 6:
            with contextlib.suppress(NetlinkError):  # the interface has gone
                await self._netlink.neigh(
                    command,
                    ifindex=ifindex,
                    dst=str(vip),
                    family=socket.AF_INET6,
                    flags=_NTF_PROXY,
                    state=_NUD_PERMANENT,
                )

    async def _read_routes(self) -> set[Address]:
        if not self._kernel.route_table:
            return set()
        routes = await self._netlink.route(
            "dump", table=self._kernel.route_table, proto=ROUTE_PROTOCOL
        )
        return {ip_address(each.get("dst")) async for each in routes}

    async def _change_routes(self, command: str, vips: set[Address]) -> None:
        for vip in vips:
            with contextlib.suppress(NetlinkError):  # the next call finds what is left to do
                await self._netlink.route(
                    command,
                    dst=f"{vip}/{vip.max_prefixlen}",
                    type="blackhole",
                    table=self._kernel.route_table,
                    proto=ROUTE_PROTOCOL,
                )
