"""Each backend's load and sessions over the last few minutes."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from api.routes import each_service
from api.text import busiest
from dispatcher.model.status import ServiceStatus

if TYPE_CHECKING:
    from dispatcher.admin import Admin

WINDOW = 300.0
_INTERVAL = 2.0
_CPU_SHARE = 0.005
"""A large node is sampled less often, so that nobody pays much for a page they may never open."""


@dataclass(frozen=True, slots=True)
class Point:
    age: float
    load: float
    """NaN when unknown."""
    sessions: float


@dataclass(frozen=True, slots=True)
class _Sample:
    taken: float
    rows: Mapping[str, int]
    values: NDArray[np.float32]


class Recent:
    def __init__(self) -> None:
        self._samples: dict[str, deque[_Sample]] = {}

    async def record(self, daemon: "Admin") -> None:
        """Until cancelled."""
        while True:
            began = time.thread_time()
            if daemon.ready:
                self._samples = {
                    service.name: self._extended(service) async for service in each_service(daemon)
                }
            spent = time.thread_time() - began
            await asyncio.sleep(min(max(_INTERVAL, spent / _CPU_SHARE), WINDOW / 5))

    def of(self, service: str, backend: str) -> list[Point]:
        """Oldest first."""
        now = time.monotonic()
        return [
            Point(now - sample.taken, *sample.values[sample.rows[backend]].tolist())
            for sample in self._samples.get(service, ())
            if backend in sample.rows and now - sample.taken <= WINDOW
        ]

    def _extended(self, service: ServiceStatus) -> deque[_Sample]:
        now, samples = time.monotonic(), self._samples.get(service.name, deque())
        rows: Mapping[str, int] = {each.name: row for row, each in enumerate(service.backends)}
        if samples and samples[-1].rows == rows:
            rows = samples[-1].rows
        values = [(busiest(each.load)[1], each.sessions) for each in service.backends]
        samples.append(_Sample(now, rows, np.array(values, np.float32)))
        while now - samples[0].taken > WINDOW:
            samples.popleft()
        return samples
