"""The meters that all makes of accelerator share."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from dispatcher.load.meter import Reading, Value
from dispatcher.model.load import Gauge


class Accelerator(Protocol):
    name: str
    """The same for every way of naming the device."""
    period: float

    def read(self, now: float) -> Reading: ...


class Driver(Protocol):
    """One make of accelerator. `present` and `knows` run in the event loop, so must not block."""

    name: str
    gauge: Gauge

    def present(self) -> bool: ...

    def knows(self, name: str) -> bool: ...

    def find(self, name: str) -> Accelerator: ...

    def used_by(self, pids: Sequence[int]) -> list[Accelerator]:
        """Only those that these processes use for certain."""


class Processes(Protocol):
    @property
    def name(self) -> str: ...

    def pids(self) -> list[int]: ...


class AcceleratorMeter:
    """One device, or several that a backend uses as one."""

    def __init__(self, devices: Iterable[Accelerator], gauge: Gauge) -> None:
        by_name = {device.name: device for device in devices}
        self._devices = list(by_name.values())
        self.identity = self.name = self.lane = " + ".join(sorted(by_name))
        self.period = max(device.period for device in self._devices)
        self.promises = (gauge,)

    def read(self, now: float) -> Reading:
        parts = [device.read(now) for device in self._devices]
        whole = Reading(
            problems=list(dict.fromkeys(problem for part in parts for problem in part.problems)),
            refused={key for part in parts for key in part.refused},
        )
        for key in parts[0].values:
            if all(key in part.values for part in parts):
                values = [part.values[key] for part in parts]
                sizes = [1 if math.isnan(value.size) else value.size for value in values]
                used = sum(value.usage * size for value, size in zip(values, sizes, strict=True))
                whole.values[key] = Value(used / sum(sizes), sum(sizes), self.identity)
        return whole


class NameFinder:
    period = 1.0

    def __init__(self, driver: Driver, names: list[str]) -> None:
        self._driver, self._names = driver, names
        self.name = f"gpu {', '.join(names)}"
        self.identity = (driver.name, self.name)
        self.lane = f"{driver.name} names"
        self.promises = (driver.gauge,)

    def read(self, now: float) -> Reading:
        devices = map(self._driver.find, self._names)
        return Reading(leads_to=AcceleratorMeter(devices, self._driver.gauge))


class UseFinder:
    """A backend that lets go of its GPU between sessions still counts as using it."""

    period = 1.0
    promises = ()

    def __init__(self, driver: Driver, processes: Processes) -> None:
        self._driver, self._processes = driver, processes
        self.identity = self.name = f"{driver.name} devices of {processes.name}"
        self.lane = f"{driver.name} users"

    def read(self, now: float) -> Reading:
        devices = self._driver.used_by(self._processes.pids())
        return Reading(leads_to=AcceleratorMeter(devices, self._driver.gauge) if devices else None)
