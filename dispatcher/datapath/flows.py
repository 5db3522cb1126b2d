"""The flow table. Python only reads it: every change is an errand that the C runs."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.layouts import MAPPED_V4
from dispatcher.datapath.libbpf import Program, open_pin
from dispatcher.datapath.maps import Maps

_ANY_FRAME = bytes(64)
_SWEEP_STRIDE = 64  # slots, as in bpf/errand.h
_SWEEP_BUDGET_SECONDS = 0.02
_CHUNK = 1 << 16


class FlowTable:
    """One build's table: a new build, or a new size, takes a new object."""

    def __init__(self, directory: Path, bindings: NDArray[Any]) -> None:
        maps = Maps(directory / "maps")
        self._constants = maps.constants
        self._flows, self._clients, self._bindings = maps.flows, maps.flow_clients, bindings
        self._errands = maps.errands.as_numpy(maps.errands.share())
        [self._queue] = maps.errand_queue.share()
        [self.totals] = maps.flow_totals.share()
        self._errand, self._sweep = (
            Program(open_pin(directory / "progs" / name)) for name in ("errand", "sweep")
        )
        self.max_flows: int = maps.build.share()[0].max_flows
        self.slots = self._clients.capacity

    def sweep(self, fraction: float) -> None:
        """Expire what is due in the next part of the table."""
        if self.totals.sweep_cursor >= self.slots:
            self.totals.sweep_cursor = 0
        end = min(self.slots, self.totals.sweep_cursor + int(self.slots * min(fraction, 1)))
        deadline = time.monotonic() + _SWEEP_BUDGET_SECONDS
        while self.totals.flows and self.totals.sweep_cursor < end and time.monotonic() < deadline:
            self._sweep.run(
                _ANY_FRAME, repeat=(end - self.totals.sweep_cursor) // _SWEEP_STRIDE + 8
            )

    def clock(self) -> int:
        """The datapath's time, in ticks."""
        self._sweep.run(_ANY_FRAME)
        return int(self.totals.swept_at)

    def find(
        self,
        bindings: NDArray[np.bool_],
        *,
        client: bytes | None = None,
        start: int = 0,
        limit: int | None = None,
    ) -> NDArray[Any]:
        """The flows whose bindings are marked, from slot `start` on, as `struct sighting`."""
        # Mapped only for now, or the table would count towards the daemon's memory.
        flows = self._flows.as_numpy(self._flows.share())["ways"].reshape(-1)
        clients = np.frombuffer(self._clients.share(), np.uint8).reshape(-1, 16)
        is_v6, wanted = self._bindings["is_v6"], bindings.copy()
        wanted[0] = False  # a free slot
        parts = [self.new_sightings(0)]
        for first in range(start, self.slots, _CHUNK):
            live = flows[first : first + _CHUNK]
            is_wanted = wanted.take(live["binding"])
            if client and client.startswith(MAPPED_V4):
                is_wanted &= live["client"] == int.from_bytes(client[12:], "little")
            elif client:
                is_wanted &= clients[first : first + _CHUNK, 15] == client[15]
            slots = np.flatnonzero(is_wanted)
            part = self.new_sightings(len(slots))
            part["flow"], part["slot"] = live.take(slots), slots + first
            part = part[wanted[part["flow"]["binding"]]]  # the kernel may have reused a slot since
            part["client"][:, 10:12] = 0xFF
            part["client"][:, 12:] = part["flow"]["client"][:, None].copy().view(np.uint8)
            wide = is_v6[part["flow"]["binding"]]
            part["client"][wide] = clients[part["slot"][wide]]
            if client:
                part = part[(part["client"] == np.frombuffer(client, np.uint8)).all(axis=1)]
            parts.append(part)
            if limit and sum(map(len, parts)) >= limit:
                break
        return np.concatenate(parts)[:limit]

    def has(self, sightings: NDArray[Any], *flags: str) -> NDArray[np.bool_]:
        """Which flows have any of these `FLOW_` flags."""
        mask = sum(self._constants[f"FLOW_{flag}"] for flag in flags)
        found: NDArray[np.bool_] = sightings["flow"]["status"] & mask > 0
        return found

    def is_closed(self, sightings: NDArray[Any]) -> NDArray[np.bool_]:
        finished = self.has(sightings, "CLIENT_FIN") & self.has(sightings, "BACKEND_FIN")
        return finished | self.has(sightings, "CLIENT_RESET", "BACKEND_RESET", "ABORTED")

    def ages(self, sightings: NDArray[Any]) -> NDArray[np.float64]:
        """Seconds since each flow's stamp: see `flow_age` in bpf/flow_state.h."""
        bits, second = self._constants["FLOW_STATE_BITS"], self._constants["SECOND"]
        unit = np.where(self.has(sightings, "IDLE"), second, 1)
        since = (self.clock() // unit - (sightings["flow"]["status"] >> bits)) % (1 << 32 - bits)
        ages: NDArray[np.float64] = since * unit / second
        return ages

    def abort(self, sightings: NDArray[Any]) -> int:
        """End flows, and return how many: one that has changed since it was seen is spared."""
        return int(self.submit(sightings, "ERRAND_ABORT").sum())

    def pick(
        self,
        vip: bytes,
        protocol: int,
        port: int,
        *,
        client: bytes,
        route: tuple[int, int] = (0, 0),
    ) -> int:
        """The binding that a new flow would get, or 0. A `route` stands in for the client's."""
        errands = self._new_errands(1, "ERRAND_PICK")
        flow = errands["tuple"]
        flow["source"], flow["destination"] = (list(each) for each in (client, vip))
        flow["source_port"] = time.perf_counter_ns() & 0xFFFF  # for `Hash`
        flow["destination_port"], flow["protocol"] = socket.htons(port), protocol
        flow["is_v6"] = not vip.startswith(MAPPED_V4)
        errands["route"] = route
        return int(self._run(errands)[0])

    def adopt_all(self, old: "FlowTable") -> bool:
        """Copy in every flow of a frozen table. False if one did not fit."""
        everything = np.ones(len(self._bindings), np.bool_)
        return all(self.submit(part, "ERRAND_ADOPT").all() for part in old.scan(everything))

    def scan(self, bindings: NDArray[np.bool_], size: int = _CHUNK) -> Iterator[NDArray[Any]]:
        """All that `find` would give, `size` at a time."""
        start = 0
        while len(sightings := self.find(bindings, start=start, limit=size)):
            yield sightings
            start = sightings["slot"][-1] + 1

    def new_sightings(self, count: int) -> NDArray[Any]:
        return np.zeros(count, self._errands.dtype["sighting"])

    def submit(self, sightings: NDArray[Any], kind: str) -> NDArray[np.uint32]:
        """Run an errand of this kind for each flow, and return the results."""
        errands = self._new_errands(len(sightings), kind)
        errands["sighting"] = sightings
        flow, tuples = sightings["flow"], errands["tuple"]
        bindings = self._bindings[flow["binding"]]
        tuples["source"], tuples["source_port"] = sightings["client"], flow["client_port"]
        tuples["destination"], tuples["destination_port"] = bindings["vip"], flow["service_port"]
        tuples["protocol"], tuples["is_v6"] = bindings["protocol"], bindings["is_v6"]
        return self._run(errands)

    def _new_errands(self, count: int, kind: str) -> NDArray[Any]:
        errands = np.zeros(count, self._errands.dtype)
        errands["kind"] = self._constants[kind]
        return errands

    def _run(self, errands: NDArray[Any]) -> NDArray[np.uint32]:
        results = np.zeros(len(errands), np.uint32)
        for first in range(0, len(errands), len(self._errands)):
            batch = errands[first : first + len(self._errands)]
            self._errands[: len(batch)] = batch
            self._queue.cursor = 0
            self._errand.run(_ANY_FRAME, repeat=len(batch))
            results[first : first + len(batch)] = self._errands["result"][: len(batch)]
        return results
