"""A steady stream of datagrams to an echo server, which shows what a failover costs a client."""

import contextlib
import select
import socket
import threading
import time
from itertools import pairwise
from typing import Self

from dispatcher.lab.lab import wait_for

_INTERVAL = 0.002
_STRAGGLER_SECONDS = 0.5


class Stream:
    """Sends numbered datagrams for as long as its `with` block lasts, and never waits for one."""

    def __init__(self, connection: socket.socket) -> None:
        self.sent = 0
        self._connection = connection
        self._arrivals: list[tuple[float, int]] = []
        self._is_sending = True
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._connection.setblocking(False)
        self._thread.start()
        self.wait_for_answers()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_sending = False
        self._thread.join()

    @property
    def lost(self) -> int:
        return self.sent - len(self._arrivals)

    @property
    def gap(self) -> float:
        """The longest silence in which something was lost. A busy machine only delays."""
        pairs = pairwise(self._arrivals)
        return max((end - start for (start, a), (end, b) in pairs if b > a + 1), default=0)

    def wait_for_answers(self) -> None:
        """To what is sent from now on."""
        sent = self.sent
        wait_for(lambda: self._arrivals and self._arrivals[-1][1] > sent, "the stream's answers")

    def _run(self) -> None:
        while self._is_sending:
            with contextlib.suppress(OSError):  # it counts as lost
                self._connection.send(b"%d" % self.sent)
            self.sent += 1
            self._receive(_INTERVAL)
        self._receive(_STRAGGLER_SECONDS)

    def _receive(self, seconds: float) -> None:
        end, poll = time.monotonic() + seconds, select.poll()
        poll.register(self._connection, select.POLLIN)
        while poll.poll(max(0, end - time.monotonic()) * 1000):
            with contextlib.suppress(OSError):
                number = int(self._connection.recv(64))
                self._arrivals.append((time.monotonic(), number))
