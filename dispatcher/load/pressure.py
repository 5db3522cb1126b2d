"""Pressure stall information: the time that tasks spent waiting for a resource."""

from pathlib import Path

from dispatcher.load.host import read
from dispatcher.load.rate import Rates

# Reclaiming page cache stalls tasks for a percent or two. This much means thrashing.
THRASHING = 0.1


def find(path: str | Path) -> str | None:
    """The file, if the kernel keeps it. With `psi=0` it may exist and still refuse to be read."""
    try:
        read(path)
    except OSError:
        return None
    return str(path)


def stalls(path: str | None) -> tuple[float, float]:
    """The seconds so far in which some tasks were waiting, and in which all of them were."""
    if path is None:
        return 0, 0
    some, _, full = read(path).partition(b"\n")  # CPUs have no second line before Linux 5.13
    return int(some.rpartition(b"=")[2]) / 1e6, int(full.rpartition(b"=")[2] or 0) / 1e6


class Thrashing:
    """Memory is full when work stalls on it, whatever the counters call reclaimable."""

    __slots__ = ("_path", "_rates")

    def __init__(self, path: str | Path) -> None:
        self._path = find(path)
        self._rates = Rates(window=1)

    def floor(self, now: float) -> float:
        """The least that memory usage should read as."""
        _, full = self._rates.update(now, stalls(self._path)) or (0, 0)
        return 1 + min(full, 1) if full >= THRASHING else 0
