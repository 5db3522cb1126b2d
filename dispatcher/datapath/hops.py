"""Keeps the next hop of every backend behind full NAT resolved, before a packet needs it."""

import contextlib
import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.bindings import Hop
from dispatcher.datapath.catalog import Catalog
from dispatcher.datapath.host import Host, Link, Neighbour, Path

_ASK_AGAIN_SECONDS = 0.5
_MOST_ASKS = 32  # each round
_ARP = 0x0806
_NEIGHBOUR_SOLICITATION = 135
_SOLICITED_NODES = bytes.fromhex("ff02" + "00" * 9 + "01ff")


class Hops:
    def __init__(
        self,
        host: Host,
        catalog: Catalog,
        constants: Mapping[str, int],
        takes_xdp: Callable[[int], bool],
    ) -> None:
        self._host, self._catalog, self._constants = host, catalog, constants
        self._takes_xdp = takes_xdp
        self.paths: dict[bytes, Path] = {}
        self._behind: defaultdict[Neighbour, set[bytes]] = defaultdict(set)
        self._unresolved: set[Neighbour] = set()
        self._asked: dict[Neighbour, float] = {}
        self._packets = np.zeros((0, 2), np.uint64)

    @property
    def interfaces(self) -> set[int]:
        """Where these backends' replies come in."""
        return {neighbour.ifindex for neighbour in self._behind}

    def set_path(self, backend: bytes, path: Path) -> None:
        if self.paths.get(backend) != path:
            self._forget(backend)
            self.paths[backend] = path
            self._behind[path.neighbour].add(backend)
        self._write(path.neighbour, {backend})

    def refresh(self, neighbour: Neighbour) -> None:
        if neighbour in self._behind:
            self._write(neighbour, self._behind[neighbour])

    def prune(self) -> None:
        for backend in self.paths.keys() - self._catalog.bindings.by_nat_backend.keys():
            self._forget(backend)

    async def resolve(self, now: float) -> None:
        if self._unresolved:
            await self._host.resolve(self._due(self._unresolved, now))

    def question_silent(self, failed: NDArray[np.bool_], now: float) -> None:
        """Our packets bypass the kernel, which would take half a minute to miss a changed MAC."""
        if not self.paths:
            return
        packets = self._catalog.rows.traffic()[:, :, 0]
        before, self._packets = self._packets, packets
        if len(before) != len(packets):
            return
        sent, heard = (packets != before).T
        is_silent = sent & ~heard
        is_silent[: len(failed)] |= failed
        is_silent[0] = False
        bindings = self._catalog.bindings
        records = bindings.array[: bindings.numbers.top]
        backends = {each.tobytes() for each in records["backend"][is_silent[records["row"]]]}
        paths = {path.neighbour: path for each in backends if (path := self.paths.get(each))}
        known = self._host.neighbours
        suspects = {each for each in paths if each in known and not known[each].is_static}
        for neighbour in self._due(suspects, now):
            if link := self._host.links.get(neighbour.ifindex):
                with contextlib.suppress(OSError):  # the link is down
                    _ask_for_mac(link, paths[neighbour])

    def _due(self, neighbours: set[Neighbour], now: float) -> list[Neighbour]:
        waiting = sorted(neighbours, key=lambda each: self._asked.get(each, 0))[:_MOST_ASKS]
        due = [each for each in waiting if now - self._asked.get(each, 0) >= _ASK_AGAIN_SECONDS]
        self._asked.update(dict.fromkeys(due, now))
        return due

    def _write(self, neighbour: Neighbour, backends: set[bytes]) -> None:
        link, resolved = (
            self._host.links.get(neighbour.ifindex),
            self._host.neighbours.get(neighbour),
        )
        if link is None:
            hop = Hop(bytes(12), 0, 0, self._constants["HOP_UNRESOLVED"])
        elif resolved is None:  # tc hands packets to the kernel, which holds them while it asks
            hop = Hop(bytes(12), link.ifindex, link.mtu, self._constants["HOP_UNRESOLVED"])
        else:
            state = "HOP_READY" if self._takes_xdp(link.ifindex) else "HOP_STACK"
            hop = Hop(resolved.mac + link.mac, link.ifindex, link.mtu, self._constants[state])
        if link and not resolved:
            self._unresolved.add(neighbour)
        else:
            self._unresolved.discard(neighbour)
        for backend in backends:
            self._catalog.bindings.set_hop(backend, hop)

    def _forget(self, backend: bytes) -> None:
        if path := self.paths.pop(backend, None):
            self._behind[path.neighbour].discard(backend)
            if not self._behind[path.neighbour]:
                del self._behind[path.neighbour]
                self._unresolved.discard(path.neighbour)
                self._asked.pop(path.neighbour, None)


def _ask_for_mac(link: Link, path: Path) -> None:
    """Ask everyone on the link. The kernel hears the answer, and corrects its own entry."""
    target = path.neighbour.address
    if target.version == 4 and path.source:
        header = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 1)
        request = header + link.mac + path.source.packed + bytes(6) + target.packed
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as sender:
            sender.sendto(request, socket.MSG_DONTWAIT, (link.name, _ARP, 0, 0, b"\xff" * 6))
    elif target.version == 6:
        request = struct.pack("!B7x16sBB6s", _NEIGHBOUR_SOLICITATION, target.packed, 1, 1, link.mac)
        group = socket.inet_ntop(socket.AF_INET6, _SOLICITED_NODES + target.packed[-3:])
        with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
            sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            sender.sendto(request, socket.MSG_DONTWAIT, (group, 0, 0, link.ifindex))
