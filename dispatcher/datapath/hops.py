"""Keeps the next hop of every backend behind full NAT resolved, before a packet needs it."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath import neighbours
from dispatcher.datapath.bindings import Hop
from dispatcher.datapath.catalog import Catalog
from dispatcher.datapath.host import Host, Neighbour, Path

_ASK_AGAIN_SECONDS = 0.5
_MOST_ASKS = 32  # each round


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
        for backend in self.paths.keys() - self._catalog.bindings.nat.numbers.keys():
            self._forget(backend)
            self._catalog.bindings.nat.forget_hop(backend)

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
            link, source = self._host.links.get(neighbour.ifindex), paths[neighbour].source
            if link and source:
                neighbours.ask(link.name, link.mac, source, neighbour.address)

    def _due(self, candidates: set[Neighbour], now: float) -> list[Neighbour]:
        waiting = sorted(candidates, key=lambda each: self._asked.get(each, 0))[:_MOST_ASKS]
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
            self._catalog.bindings.nat.set_hop(backend, hop)

    def _forget(self, backend: bytes) -> None:
        if path := self.paths.pop(backend, None):
            self._behind[path.neighbour].discard(backend)
            if not self._behind[path.neighbour]:
                del self._behind[path.neighbour]
                self._unresolved.discard(path.neighbour)
                self._asked.pop(path.neighbour, None)
