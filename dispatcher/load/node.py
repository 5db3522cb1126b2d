"""The CPU and memory of the whole node."""

import math

import psutil

from dispatcher.load import pressure
from dispatcher.load.host import Host
from dispatcher.load.meter import Reading, Value
from dispatcher.load.rate import Rates
from dispatcher.model.load import Gauge

SATURATED = 0.9  # below this, tasks wait by chance and not for want of cores
MEMORY_PERIOD = 0.15  # every other turn: it costs more than all the rest


class NodeMeter:
    identity = name = lane = "node"
    promises = (Gauge.NODE_CPU, Gauge.NODE_MEMORY)
    period = 0.1

    def __init__(self, host: Host) -> None:
        self._cores = psutil.cpu_count() or 1
        self._cpu = Rates()
        self._idle = 0.0
        self._cpu_pressure = pressure.find(host.proc / "pressure/cpu")
        self._thrashing = pressure.Thrashing(host.proc / "pressure/memory")
        self._memory, self._memory_read_at = Value(math.nan), -math.inf

    def read(self, now: float) -> Reading:
        if now - self._memory_read_at >= MEMORY_PERIOD:
            memory = psutil.virtual_memory()
            used = max(1 - memory.available / memory.total, self._thrashing.floor(now))
            self._memory, self._memory_read_at = Value(used, memory.total, "node"), now
        reading = Reading({Gauge.NODE_MEMORY: self._memory})

        times = psutil.cpu_times()
        working = times.user + times.nice + times.system + times.irq + times.softirq + times.steal
        # The kernel lets iowait fall, which must not look like a reset.
        idle = self._idle = max(times.idle + times.iowait, self._idle)
        waiting, _ = pressure.stalls(self._cpu_pressure)
        if rates := self._cpu.update(now, (working, idle, waiting)):
            working, idle, waiting = rates
            busy = working / ((working + idle) or 1)
            queue = min(waiting, 1) * max(busy - SATURATED, 0) / (1 - SATURATED)
            reading.values[Gauge.NODE_CPU] = Value(busy + queue, self._cores, "node")
        else:
            reading.refuse(Gauge.NODE_CPU, "measuring")
        return reading
