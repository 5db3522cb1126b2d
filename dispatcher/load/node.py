"""The CPU and memory of the whole node."""

import psutil

from dispatcher.load import pressure
from dispatcher.load.host import Host
from dispatcher.load.meter import Reading, Value
from dispatcher.load.rate import Rates
from dispatcher.model.load import Gauge

SATURATED = 0.9  # below this, tasks wait by chance and not for want of cores


class NodeMeter:
    identity = name = lane = "node"
    promises = (Gauge.NODE_CPU, Gauge.NODE_MEMORY)
    period = 0.1

    def __init__(self, host: Host) -> None:
        self._cores = psutil.cpu_count() or 1
        self._cpu = Rates()
        self._cpu_pressure = pressure.find(host.proc / "pressure/cpu")
        self._thrashing = pressure.Thrashing(host.proc / "pressure/memory")

    def read(self, now: float) -> Reading:
        memory = psutil.virtual_memory()
        used = max(1 - memory.available / memory.total, self._thrashing.floor(now))
        reading = Reading({Gauge.NODE_MEMORY: Value(used, memory.total, "node")})

        times = psutil.cpu_times()
        working = times.user + times.nice + times.system + times.irq + times.softirq + times.steal
        waiting, _ = pressure.stalls(self._cpu_pressure)
        if rates := self._cpu.update(now, (working, times.idle + times.iowait, waiting)):
            working, idle, waiting = rates
            busy = working / ((working + idle) or 1)
            queue = min(waiting, 1) * max(busy - SATURATED, 0) / (1 - SATURATED)
            reading.values[Gauge.NODE_CPU] = Value(busy + queue, self._cores, "node")
        return reading
