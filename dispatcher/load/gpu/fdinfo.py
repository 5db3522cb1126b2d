"""A device's load as the sum over its clients: the kernel's "DRM client usage stats"."""

import math
import os
from collections import defaultdict
from contextlib import suppress
from itertools import chain

from dispatcher.load.host import Host, read
from dispatcher.load.meter import ReadError, Reading
from dispatcher.load.rate import WINDOW
from dispatcher.model.load import Gauge

# Finding every client means looking at every descriptor on the node, so that is done seldom.
# In between, only processes that are new or are clients already are looked at.
SCAN_PERIOD = 0.5
FULL_SCAN_PERIOD = 10.0

# By the names that i915, xe and amdgpu give them. Any other engine computes or renders.
_VIDEO = (Gauge.ENCODER, Gauge.DECODER)
_ENGINES: dict[str, tuple[Gauge, ...]] = {
    "video": _VIDEO,
    "vcs": _VIDEO,
    "enc": (Gauge.ENCODER,),
    "enc_1": (Gauge.ENCODER,),
    "dec": (Gauge.DECODER,),
    **dict.fromkeys(("copy", "bcs", "dma", "video-enhance", "vecs", "jpeg", "vpe"), ()),
}

_Counters = dict[tuple[str, str], tuple[int, float, int]]
"""By client and engine: its busy time, the clock in the same unit, and how many engines that is."""


class Engines:
    period = WINDOW

    def __init__(self, host: Host, name: str, nodes: set[int], gauge: Gauge) -> None:
        self.name = name
        self._host, self._nodes, self._gauge = host, nodes, gauge
        self._files: dict[int, list[str]] = {}
        self._strangers: set[int] = set()
        self._scanned = self._fully_scanned = -math.inf
        self._driver_counts = False
        self._counters: _Counters = {}
        self._gauges = {gauge}

    def read(self, now: float) -> Reading:
        if now - self._scanned >= SCAN_PERIOD:
            self._scan(now)
        before, counters = self._counters, self._read_counters(now)
        busy: defaultdict[str, float] = defaultdict(float)
        for key in counters.keys() & before.keys():
            (spent, clock, engines), (spent_before, clock_before, _) = counters[key], before[key]
            spent = max(spent, spent_before)  # a counter may dip, and catch up later
            counters[key] = spent, clock, engines
            if clock > clock_before:
                busy[key[1]] += (spent - spent_before) / (clock - clock_before) / engines
        self._counters = counters

        reading = Reading()
        if counters and not busy:
            reading.refuse(self._gauge, "measuring")
            return reading
        usage = dict.fromkeys(self._gauges, 0.0)
        for engine, fraction in busy.items():
            for gauge in _ENGINES.get(engine, (self._gauge,)):
                usage[gauge] = max(usage.get(gauge, 0), fraction)
        self._gauges = set(usage)
        for gauge in sorted(usage):
            reading.add(gauge, min(usage[gauge], 1))
        return reading

    def _scan(self, now: float) -> None:
        if not self._host.sees_every_process():
            raise ReadError("its clients are hidden from this PID namespace")
        proc = self._host.proc
        pids = {int(name) for name in os.listdir(proc) if name.isdigit()}  # noqa: PTH208
        is_full = now - self._fully_scanned >= FULL_SCAN_PERIOD
        files: dict[int, list[str]] = {}
        for pid in pids if is_full else pids - self._strangers:
            for descriptor, (_, number) in self._host.open_devices(pid).items():
                if number in self._nodes:
                    files.setdefault(pid, []).append(f"{proc}/{pid}/fdinfo/{descriptor}")
        if is_full:
            self._strangers = pids - files.keys() - self._files.keys()
            self._fully_scanned = now
        self._files, self._scanned = files, now

    def _read_counters(self, now: float) -> _Counters:
        counters: _Counters = {}
        clients = 0
        for file in chain.from_iterable(self._files.values()):
            with suppress(FileNotFoundError, ProcessLookupError):
                counters |= _parse(read(file).decode(errors="replace"), now)
                clients += 1
        self._driver_counts |= bool(counters)
        if clients and not self._driver_counts:
            raise ReadError("this kernel's driver does not report how busy its engines are")
        return counters


def _parse(text: str, now: float) -> _Counters:
    """Descriptors that were duplicated or inherited have one client ID, and so count once."""
    lines = (line.partition(":") for line in text.splitlines())
    fields = {key: value.split()[0] for key, _, value in lines if value.strip()}
    counters: _Counters = {}
    for key, value in fields.items():
        if key.startswith("drm-total-cycles-"):
            engine = key.removeprefix("drm-total-cycles-")
            spent, clock = int(fields[f"drm-cycles-{engine}"]), float(value)
        elif key.startswith("drm-engine-") and not key.startswith("drm-engine-capacity-"):
            engine = key.removeprefix("drm-engine-")
            spent, clock = int(value), now * 1e9
        else:
            continue
        engines = int(fields.get(f"drm-engine-capacity-{engine}", 1))
        counters[fields.get("drm-client-id", ""), engine] = spent, clock, engines
    return counters
