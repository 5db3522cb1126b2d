"""The sample backend. It renders frames for each session, and each frame burns real CPU.

Arguments: its name and port. A client sends one line, "CORES FRAMES_A_SECOND", and then gets a
line with the backend's name for each frame. Short of CPU, every session's frame rate falls.
"""

import heapq
import select
import socket
import sys
import time
from dataclasses import dataclass, field

# A cgroup stops us for up to 0.1 s at a time. Frames later than this are skipped.
CATCH_UP = 0.15


@dataclass(order=True)
class Stream:
    due: float
    interval: float = field(compare=False)
    frame_cost: float = field(compare=False)
    connection: socket.socket = field(compare=False)


class Renderer:
    def __init__(self, name: str, port: int) -> None:
        self._frame = f"{name}\n".encode()
        self._listener = socket.create_server(("", port), backlog=1024)
        self._greeting: list[socket.socket] = []
        self._streams: list[Stream] = []
        self._cpu_paid = time.process_time()

    def serve(self) -> None:
        while True:
            pause = max(0, self._streams[0].due - time.monotonic()) if self._streams else None
            for ready in select.select([self._listener, *self._greeting], [], [], pause)[0]:
                if ready is self._listener:
                    self._greeting.append(ready.accept()[0])
                else:
                    self._start(ready)
            if self._streams and self._streams[0].due <= time.monotonic():
                self._render(heapq.heappop(self._streams))

    def _start(self, connection: socket.socket) -> None:
        self._greeting.remove(connection)
        try:
            cores, rate = map(float, connection.recv(64).split())
        except (OSError, ValueError):  # a health check
            connection.close()
            return
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        heapq.heappush(self._streams, Stream(time.monotonic(), 1 / rate, cores / rate, connection))

    def _render(self, stream: Stream) -> None:
        # Counting from the last frame's end makes our own overhead part of the cost.
        finish = self._cpu_paid + stream.frame_cost
        while (now := time.process_time()) < finish:
            pass
        self._cpu_paid = now
        try:
            stream.connection.send(self._frame, socket.MSG_DONTWAIT)
        except OSError:
            stream.connection.close()
            return
        stream.due = max(stream.due + stream.interval, time.monotonic() - CATCH_UP)
        heapq.heappush(self._streams, stream)


if __name__ == "__main__":
    Renderer(sys.argv[1], int(sys.argv[2])).serve()
