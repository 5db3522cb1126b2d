"""The sample workload's clients: who comes when, and the frame rate that each one gets."""

import math
import random
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dispatcher.lab.farm import Farm
from dispatcher.lab.site import PORT

FRAME_RATE = 25
SMOOTH_RATE = 23
"""The least that counts as smooth. It leaves room for frames that fall just outside a window."""
WINDOW = 2.0
"""Seconds over which a frame rate is measured."""
SAMPLE_INTERVAL = 0.25
COSTS = {"720p": 0.0045, "1080p": 0.01, "4K": 0.04}
"""In cores. They are small so that a whole site fits a small machine."""
_ODDS = 0.45, 0.45, 0.1


@dataclass(frozen=True)
class Visit:
    start: float
    seconds: float
    cores: float


def plan_visits(*, seconds: float, cores: float, stay: float, seed: int) -> list[Visit]:
    """Poisson arrivals that need `cores` in all, and last `stay` seconds, on average."""
    chance = random.Random(seed)
    costs = list(COSTS.values())
    rate = cores / sum(cost * odds for cost, odds in zip(costs, _ODDS, strict=True)) / stay
    spread = 0.8
    visits, start = [], 0.0
    while (start := start + chance.expovariate(rate)) < seconds:
        length = chance.lognormvariate(math.log(stay) - spread**2 / 2, spread)
        visits.append(Visit(start, max(WINDOW, length), chance.choices(costs, _ODDS)[0]))
    return visits


class Viewer:
    """One session, from the client's side."""

    def __init__(self, connection: socket.socket, vip: str, visit: Visit) -> None:
        self.visit = visit
        self.backend: str | None = None
        self.frame_rate: float | None = None
        """None until it has been watched for a whole window."""
        self.has_stuttered = False
        self.broken = False
        self._connection = connection
        self._totals = deque([(time.monotonic(), 0)])
        try:
            connection.settimeout(5)
            connection.connect((vip, PORT))
            connection.sendall(f"{visit.cores} {FRAME_RATE}\n".encode())
        except OSError:
            self.broken = True
        connection.setblocking(False)

    @property
    def stutters(self) -> bool:
        return self.frame_rate is not None and self.frame_rate < SMOOTH_RATE

    def count_frames(self) -> None:
        now, frames = time.monotonic(), self._receive()
        if frames and not self.backend:
            self.backend = frames.split()[0].decode()
        total = self._totals[-1][1] + frames.count(b"\n")
        self._totals.append((now, total))
        while now - self._totals[1][0] >= WINDOW:
            self._totals.popleft()
        then, total_then = self._totals[0]
        if now - then >= WINDOW:
            self.frame_rate = (total - total_then) / (now - then)
            self.has_stuttered |= self.stutters

    def _receive(self) -> bytes:
        try:
            frames = self._connection.recv(65536)
        except BlockingIOError:
            return b""
        except OSError:
            frames = b""
        self.broken |= not frames
        return frames

    def leave(self) -> None:
        self._connection.close()


@dataclass
class Score:
    """Session time, counted in samples."""

    placed: int = 0
    overloaded: int = 0
    """On a backend whose sessions need more than its CPU limit."""
    timed: int = 0
    smooth: int = 0

    @property
    def overloaded_share(self) -> float:
        return self.overloaded / max(1, self.placed)

    @property
    def smooth_share(self) -> float:
        return self.smooth / max(1, self.timed)


class Audience:
    """Everyone who is watching one farm."""

    def __init__(self, farm: Farm) -> None:
        self.farm = farm
        self.viewers: list[Viewer] = []
        self.everyone: list[Viewer] = []
        """Also those who have left."""
        self.score = Score()

    @property
    def broken(self) -> int:
        return sum(viewer.broken for viewer in self.everyone)

    def viewers_on(self, backend: str) -> list[Viewer]:
        return [viewer for viewer in self.viewers if viewer.backend == backend]

    def admit(self, visit: Visit) -> Viewer:
        viewer = Viewer(self.farm.site.client.socket(), self.farm.vip, visit)
        self.viewers.append(viewer)
        self.everyone.append(viewer)
        return viewer

    def sample(self, elapsed: float) -> None:
        for viewer in list(self.viewers):
            viewer.count_frames()
            if viewer.frame_rate is not None:
                self.score.timed += 1
                self.score.smooth += not viewer.stutters
            if elapsed >= viewer.visit.start + viewer.visit.seconds:
                viewer.leave()
                self.viewers.remove(viewer)
        for worker in self.farm.workers:
            costs = [viewer.visit.cores for viewer in self.viewers_on(worker.name)]
            self.score.placed += len(costs)
            self.score.overloaded += len(costs) * (sum(costs) > worker.cores)


def play(visits: Sequence[Visit], audiences: Sequence[Audience], seconds: float) -> Iterator[float]:
    """Bring the same visits to each audience. Yields the time elapsed, after each sample."""
    coming = deque(visits)
    began = time.monotonic()

    def sleep_until(moment: float) -> None:
        time.sleep(max(0, began + moment - time.monotonic()))

    for sample in range(1, round(seconds / SAMPLE_INTERVAL) + 1):
        elapsed = sample * SAMPLE_INTERVAL
        while coming and coming[0].start <= elapsed:
            visit = coming.popleft()
            sleep_until(visit.start)
            for audience in audiences:
                audience.admit(visit)
        sleep_until(elapsed)
        for audience in audiences:
            audience.sample(elapsed)
        yield elapsed
