"""The files of one cgroup, under version 1 or 2. Times are in seconds."""

import math
import os
from functools import cache
from pathlib import Path

from dispatcher.load.host import number_after, read

_NO_LIMIT = 2**60  # version 1 shows "no limit" as about 2**63


def _setting(path: str) -> bytes:
    """Empty where the controller is not enabled."""
    try:
        return read(path).strip()
    except FileNotFoundError:
        return b""


def _count_cpus(ranges: bytes) -> float:
    """`0-3,8` is five."""
    spans = [span.split(b"-") for span in ranges.split(b",") if span]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans) or math.inf


def _spare_cache(stat: bytes, *keys: bytes) -> int:
    """The page cache that the kernel can take back unnoticed.

    The kubelet counts all active pages as used, so a pod that rereads files would look full.
    """
    inactive, active, mapped = (number_after(key, stat) for key in keys)
    return inactive + max(active - mapped, 0)


class V2:
    __slots__ = ("_folder",)

    def __init__(self, root: Path, path: str) -> None:
        self._folder = f"{root}{path}"

    def pressure(self, resource: str) -> str:
        return f"{self._folder}/{resource}.pressure"

    def folder(self) -> str:
        return self._folder

    def quota(self) -> tuple[float, float]:
        """The cores that it may use, and the period over which that is enforced."""
        quota, period = _setting(f"{self._folder}/cpu.max").split() or (b"max", b"0")
        return (math.inf, 0) if quota == b"max" else (int(quota) / int(period), int(period) / 1e6)

    def cpus(self) -> float:
        """Infinite where the controller is not enabled, and an ancestor's set applies."""
        return _count_cpus(_setting(f"{self._folder}/cpuset.cpus.effective"))

    def memory_limit(self) -> float:
        limits = [_setting(f"{self._folder}/memory.{name}") for name in ("max", "high")]
        return min(int(limit) if limit.isdigit() else math.inf for limit in limits)

    def cpu_time(self, *, limited: bool) -> tuple[float, float]:
        """The time spent running, and throttled."""
        stat = read(f"{self._folder}/cpu.stat")
        throttled = number_after(b"throttled_usec", stat) if limited else 0
        return number_after(b"usage_usec", stat) / 1e6, throttled / 1e6

    def memory(self) -> int:
        return int(read(f"{self._folder}/memory.current"))

    def page_cache(self) -> int:
        stat = read(f"{self._folder}/memory.stat")
        return _spare_cache(stat, b"inactive_file", b"active_file", b"file_mapped")


class V1:
    """Each controller has a tree of its own, and a cgroup may be missing from some."""

    __slots__ = ("_path", "_root")

    def __init__(self, root: Path, path: str) -> None:
        self._root, self._path = str(root), path

    def _file(self, name: str) -> str:
        return f"{self._root}/{name.partition('.')[0]}{self._path}/{name}"

    def pressure(self, resource: str) -> str:
        return f"{self._root}/unified{self._path}/{resource}.pressure"

    def folder(self) -> str:
        folder = f"{self._root}/cpuacct{self._path}"
        return folder if os.access(folder, os.F_OK) else f"{self._root}/unified{self._path}"

    def quota(self) -> tuple[float, float]:
        quota = int(_setting(self._file("cpu.cfs_quota_us")) or -1)
        if quota < 0:
            return math.inf, 0
        period = int(read(self._file("cpu.cfs_period_us")))
        return quota / period, period / 1e6

    def cpus(self) -> float:
        return _count_cpus(_setting(self._file("cpuset.effective_cpus")))

    def memory_limit(self) -> float:
        limit = int(_setting(self._file("memory.limit_in_bytes")) or _NO_LIMIT)
        return limit if limit < _NO_LIMIT else math.inf

    def cpu_time(self, *, limited: bool) -> tuple[float, float]:
        throttled = number_after(b"throttled_time", read(self._file("cpu.stat"))) if limited else 0
        try:
            used = int(read(self._file("cpuacct.usage"))) / 1e9
        except FileNotFoundError:  # systemd's hybrid layout may count in the unified tree alone
            used, _ = V2(Path(self._root, "unified"), self._path).cpu_time(limited=False)
        return used, throttled / 1e9

    def memory(self) -> int:
        return int(read(self._file("memory.usage_in_bytes")))

    def page_cache(self) -> int:
        stat = read(self._file("memory.stat"))
        return _spare_cache(
            stat, b"total_inactive_file", b"total_active_file", b"total_mapped_file"
        )


@cache
def _is_unified(root: Path) -> bool:
    return (root / "cgroup.controllers").exists()


def files(root: Path, path: str) -> V1 | V2:
    return V2(root, path) if _is_unified(root) else V1(root, path)


def lineage(path: str) -> list[str]:
    """A cgroup, then its ancestors up to the root."""
    parts = path.rstrip("/").split("/")
    return ["/".join(parts[:depth]) or "/" for depth in range(len(parts), 0, -1)]
