"""GPUs and NPUs. A finder works out which ones a backend means, then leads to their meter."""

from collections.abc import Iterator

from dispatcher.load.gpu.drm import Drm
from dispatcher.load.gpu.jetson import Jetson
from dispatcher.load.gpu.meters import Driver, NameFinder, Processes, UseFinder
from dispatcher.load.gpu.nvidia import Nvidia
from dispatcher.load.host import Host
from dispatcher.load.meter import Meter


class Hardware:
    def __init__(self, host: Host) -> None:
        # A backend that has both an NVIDIA GPU and an integrated one open works on the former.
        self._drivers: list[Driver] = [Jetson(host), Nvidia(host), Drm(host), Drm(host, npus=True)]
        self._present: list[Driver] = []
        self.look()

    def look(self) -> bool:
        """True if a driver has come or gone."""
        before, self._present = self._present, [each for each in self._drivers if each.present()]
        return before != self._present

    def named(self, names: tuple[str, ...]) -> Iterator[Meter]:
        left = {name.partition("::")[0] for name in names}  # the rest numbers a time slice
        for driver in self._drivers:
            if own := set(filter(driver.knows, left)):
                left -= own
                yield NameFinder(driver, sorted(own))

    def used_by(self, processes: Processes) -> list[Meter]:
        return [UseFinder(driver, processes) for driver in self._present]
