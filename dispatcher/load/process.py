"""The CPU and memory of a process and its descendants."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dispatcher.load import cgroupfs
from dispatcher.load.cgroup import LIMITS_EVERY, node_size
from dispatcher.load.host import Host
from dispatcher.load.meter import ReadError, Reading, Value
from dispatcher.load.rate import WINDOW, Rates
from dispatcher.model.load import Gauge

# psutil finds children by reading every process on the node, which takes milliseconds.
_KERNEL_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


class _Spent(NamedTuple):
    own: float
    reaped: float
    """By the children that it has waited for."""


class ProcessMeter:
    lane = "processes"
    promises = (Gauge.CPU, Gauge.MEMORY)
    period = 0.1

    def __init__(self, host: Host, pid: int) -> None:
        self.identity = self.name = f"process {pid}"
        self._host, self._pid = host, pid
        self._root: psutil.Process | None = None
        self._tree: dict[int, psutil.Process] = {}
        self._spent: dict[int, _Spent] = {}
        self._total = 0.0
        self._rates = Rates()
        self._turn = 0
        self._cores: float
        self._bytes: float

    def read(self, now: float) -> Reading:
        spent, private, shared = {}, 0, 0
        tree = {}
        for pid in self.pids():
            with suppress(psutil.NoSuchProcess):
                process = tree[pid] = self._tree.get(pid) or psutil.Process(pid)
                times, memory = process.cpu_times(), process.memory_info()
                spent[pid] = _Spent(
                    times.user + times.system, times.children_user + times.children_system
                )
                private += memory.rss - memory.shared
                shared = max(shared, memory.shared)  # mostly the same libraries in each
        self._tree = tree
        if self._turn % LIMITS_EVERY == 0:
            self._read_limits()
        self._turn += 1

        used = Value((private + shared) / self._bytes, self._bytes, self.identity)
        reading = Reading({Gauge.MEMORY: used})
        if rates := self._rates.update(now, (self._add_up(spent),)):
            reading.values[Gauge.CPU] = Value(rates[0] / self._cores, self._cores, self.identity)
        else:
            reading.refuse(Gauge.CPU, "measuring")
        return reading

    def _add_up(self, spent: dict[int, _Spent]) -> float:
        """A total that neither jumps nor falls as children come and go."""
        before, self._spent = self._spent, spent
        # A reaped child's whole life is added to its parent's account, and we have counted most.
        reaped = -sum(sum(gone) for pid, gone in before.items() if pid not in spent)
        for pid, new in spent.items():
            old = before.get(pid, _Spent(0, 0))
            self._total += max(new.own - old.own, 0)
            reaped += new.reaped - old.reaped
        self._total += max(reaped, 0)
        return self._total

    def _read_limits(self) -> None:
        cores: list[float] = [len(psutil.Process(self._pid).cpu_affinity())]
        sizes: list[float] = [node_size()[1]]
        lines = Path(f"/proc/{self._pid}/cgroup").read_text().splitlines()
        paths = {
            controller: path
            for _, controllers, path in (line.split(":", 2) for line in lines)
            for controller in controllers.split(",")
            if "/.." not in path  # outside our cgroup namespace
        }
        unified, root = paths.get("", "/"), self._host.cgroups
        for path in cgroupfs.lineage(paths.get("cpu", unified)):
            cores.append(cgroupfs.files(root, path).quota()[0])
        for path in cgroupfs.lineage(paths.get("memory", unified)):
            sizes.append(cgroupfs.files(root, path).memory_limit())
        self._cores, self._bytes = min(cores), min(sizes) or 1
        # Times come in hundredths of a second, so a small allowance needs a longer look.
        self._rates.window = min(WINDOW / min(self._cores, 1), 1)

    def pids(self) -> list[int]:
        try:
            root = self._root = self._root or psutil.Process(self._pid)
            if not root.is_running() or root.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(self._pid)  # even if its number has been reused
            if not _KERNEL_LISTS_CHILDREN:
                return [self._pid, *(child.pid for child in root.children(recursive=True))]
        except psutil.NoSuchProcess:
            raise ReadError("not running") from None
        pids = [self._pid]
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with suppress(FileNotFoundError, ProcessLookupError):
                        pids += map(int, (thread / "children").read_bytes().split())
        return pids
