"""Reading a BPF ring buffer from the event loop."""

import asyncio
import ctypes
from typing import Any

from dispatcher.datapath.libbpf import library
from dispatcher.datapath.maps import Map

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Ring:
    def __init__(self, ring: Map, *, batch: int) -> None:
        self._map, self._batch = ring, batch
        self._records: list[bytes] = []
        self._callback = _CALLBACK(self._keep)
        self._reader = ctypes.c_void_p(
            library().ring_buffer__new(ring.fd, self._callback, None, None)
        )

    def close(self) -> None:
        library().ring_buffer__free(self._reader)

    async def wait(self) -> None:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._map.fd, arrived.set)
        try:
            await arrived.wait()
        finally:
            loop.remove_reader(self._map.fd)

    def read(self) -> list[bytes]:
        """At most one batch."""
        self._records = []
        library().ring_buffer__consume(self._reader)
        return self._records

    def _keep(self, _: Any, address: int, size: int) -> int:
        self._records.append(ctypes.string_at(address, size))
        return -(len(self._records) == self._batch)  # or libbpf would read for as long as they come
