"""Holds a fragment that came before its datagram's first, which BPF cannot do."""

import asyncio
import contextlib
import ctypes
import socket
import time
from collections import deque
from typing import NamedTuple

from dispatcher.datapath.maps import Maps
from dispatcher.datapath.ring import Ring

_HOLD_SECONDS = 1.0
_RETRY_SECONDS = 0.005
_MOST_HELD = 1024


class _Held(NamedTuple):
    until: float
    key: bytes
    ifindex: int
    mark: int
    frame: bytes


class EarlyFragments:
    def __init__(self, maps: Maps) -> None:
        self._notes, self._ring = maps.fragments, maps.early_fragments
        self._header = maps.build.layouts.by_name("early_fragment")
        self._mark = maps.build.share()[0].returned_mark
        self._held: deque[_Held] = deque()
        self.orphans = 0

    async def run(self) -> None:
        with (
            contextlib.closing(Ring(self._ring, batch=_MOST_HELD)) as ring,
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as sender,
        ):
            sender.setblocking(False)
            while True:
                if not self._held:
                    await ring.wait()
                started = time.monotonic()
                for record in ring.read():
                    self._hold(record)
                self._release(sender)
                # A flood of orphans gets a tenth of a core at most.
                await asyncio.sleep(max(_RETRY_SECONDS, 9 * (time.monotonic() - started)))

    def _hold(self, record: bytes) -> None:
        header = self._header.from_buffer_copy(record)
        key, frame = bytes(header.key), record[ctypes.sizeof(header) :]
        if len(self._held) == _MOST_HELD:
            self._held.popleft()
            self.orphans += 1
        mark = 0 if header.is_egress else self._mark  # which turns a frame back to ingress
        self._held.append(_Held(time.monotonic() + _HOLD_SECONDS, key, header.ifindex, mark, frame))

    def _release(self, sender: socket.socket) -> None:
        now = time.monotonic()
        for _ in range(len(self._held)):
            held = self._held.popleft()
            if self._notes.get(held.key):
                with contextlib.suppress(OSError):  # the interface has gone, or is congested
                    protocol = int.from_bytes(held.frame[12:14])
                    mark = held.mark.to_bytes(4, "little")
                    sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
                    sender.sendto(held.frame, (socket.if_indextoname(held.ifindex), protocol))
            elif now < held.until:
                self._held.append(held)
            else:
                self.orphans += 1
