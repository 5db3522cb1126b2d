"""The CPU and memory of a cgroup, against whichever limit leaves it the least."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from weakref import WeakValueDictionary

import psutil

from dispatcher.load import cgroupfs, pressure
from dispatcher.load.host import Host
from dispatcher.load.meter import ReadError, Reading, Value
from dispatcher.load.rate import WINDOW, Rates
from dispatcher.model.load import Gauge

# What changes seldom is read on every Nth turn, so that it too slows down on a crowded node.
LIMITS_EVERY = 20
PAGE_CACHE_EVERY = 10
SAME_TURN = 0.05


@cache
def node_size() -> tuple[int, int]:
    """Cores and bytes."""
    return psutil.cpu_count() or 1, psutil.virtual_memory().total


class Level:
    """One cgroup. The meters of all the cgroups below it share its readings."""

    def __init__(self, root: Path, path: str) -> None:
        self._path = path
        above = cgroupfs.lineage(path)[1:]
        self.parent: Level | None = _level(root, above[0]) if above else None
        self._files = cgroupfs.files(root, path)
        self._rates = Rates()
        self._pressure = pressure.find(self._files.pressure("cpu"))
        self._thrashing = pressure.Thrashing(self._files.pressure("memory"))
        self._read_at = -math.inf
        self._turn = self._used = self._cached = 0
        self._floor = 0.0
        self.quota = self.cpus = self.bytes = math.inf
        self.cpu: Value | None = None
        self.memory: Value | None = None

    def update(self, now: float, *, own: bool) -> None:
        """An ancestor matters only for the resources that it limits."""
        if not own and now - self._read_at < SAME_TURN:
            return
        if self.parent:
            self.parent.update(now, own=False)
        if self._turn % LIMITS_EVERY == 0:
            self._read_limits()
        if own or self.quota < math.inf:
            self.cpu = self._read_cpu(now)
        if own or self.bytes < math.inf:
            self.memory = self._read_memory(now)
        self._read_at = now
        self._turn += 1

    def _read_limits(self) -> None:
        quota, period = self._files.quota()
        if quota != self.quota:
            self._rates = Rates(max(WINDOW, 2 * period))
        self.quota, self.bytes = quota, self._files.memory_limit()
        self.cpus = min(self._files.cpus(), self.parent.cpus if self.parent else math.inf)

    def _read_cpu(self, now: float) -> Value | None:
        totals = self._files.cpu_time(limited=self.quota < math.inf)
        rates = self._rates.update(now, totals + pressure.stalls(self._pressure))
        if rates is None:
            return None
        running, throttled, some_waiting, all_waiting = rates
        cores = min(self.quota, self.cpus, node_size()[0])
        # Time in which it wanted to run and could not is demand too, whether its quota or a
        # neighbour kept it waiting.
        denied = min(max(throttled, all_waiting), 1)
        return Value(max(min(running / cores, 1) + denied, some_waiting), cores, self._path)

    def _read_memory(self, now: float) -> Value | None:
        size = min(self.bytes, node_size()[1]) or 1
        try:
            used = self._files.memory()
        except FileNotFoundError:  # no memory controller
            return None
        if self._turn % PAGE_CACHE_EVERY == 0 or abs(used - self._used) > size / 100:
            self._used, self._cached = used, self._files.page_cache()
            self._floor = self._thrashing.floor(now)
        return Value(max((used - self._cached) / size, self._floor), size, self._path)


_levels: WeakValueDictionary[tuple[Path, str], Level] = WeakValueDictionary()


def _level(root: Path, path: str) -> Level:
    return _levels.get((root, path)) or _levels.setdefault((root, path), Level(root, path))


def _room(value: Value) -> float:
    return value.size * (1 - value.usage)


class CgroupMeter:
    __slots__ = ("_own", "_path", "_root")

    lane = "cgroups"
    promises = (Gauge.CPU,)
    period = 0.1

    def __init__(self, host: Host, path: str) -> None:
        self._root, self._path = host.cgroups, path
        self._own: Level | None = None

    @property
    def name(self) -> str:
        return f"cgroup {self._path}"

    identity = name

    def read(self, now: float) -> Reading:
        try:
            level = self._own = self._own or _level(self._root, self._path)
            level.update(now, own=True)
        except FileNotFoundError:
            self._own = None
            raise ReadError(f"not found below {self._root}") from None

        cpu, memory = level.cpu, level.memory
        while level.parent:
            level = level.parent
            if level.quota < math.inf and cpu:
                cpu = level.cpu and min(cpu, level.cpu, key=_room)
            if level.bytes < math.inf and level.memory:
                memory = min(memory or level.memory, level.memory, key=_room)
        reading = Reading()
        if cpu:
            reading.values[Gauge.CPU] = cpu
        else:
            reading.refuse(Gauge.CPU, "measuring")
        if memory:
            reading.values[Gauge.MEMORY] = memory
        return reading

    def pids(self) -> list[int]:
        """The processes in the cgroup and below it."""
        pids: list[int] = []
        for folder, _, _ in os.walk(cgroupfs.files(self._root, self._path).folder()):
            with suppress(OSError):  # removed meanwhile, or threaded
                pids += map(int, Path(folder, "cgroup.procs").read_bytes().split())
        return [pid for pid in pids if pid]  # 0 stands for a process of another PID namespace
