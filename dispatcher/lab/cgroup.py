"""Cgroups with limits, on v1 and v2."""

from pathlib import Path

from dispatcher.lab.lab import Command, Lab, arguments
from dispatcher.model.errors import HostError

ROOT = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000  # the kernel's default, and Kubernetes'


class Cgroup:
    """Limits its processes to `cpu` cores and `memory` bytes."""

    def __init__(
        self, lab: Lab, name: str, *, cpu: float | None = None, memory: int | None = None
    ) -> None:
        self.path = f"/{lab.directory.name}-{name}"
        """Below the cgroup root, as `load.cgroup` wants it."""
        self._unified = (ROOT / "cgroup.controllers").exists()
        controllers = ["cpu", "cpuacct"] + (["memory"] if memory else [])
        self._directories = {self._directory(controller) for controller in controllers}
        for directory in self._directories:
            lab.remove_cgroup_at_exit(directory)
            directory.mkdir()
        if cpu:
            self.limit_cpu(cpu)
        if memory:
            self._write("memory.max" if self._unified else "memory.limit_in_bytes", memory)

    def limit_cpu(self, cores: float) -> None:
        quota = round(cores * _PERIOD_US)
        if self._unified:
            self._write("cpu.max", f"{quota} {_PERIOD_US}")
        else:
            self._write("cpu.cfs_quota_us", quota)

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that its processes have used."""
        if self._unified:
            lines = self._file("cpu.stat").read_text().splitlines()
            return int(dict(line.split() for line in lines)["usage_usec"]) / 1e6
        return int(self._file("cpuacct.usage").read_text()) / 1e9

    def wrap(self, command: Command) -> list[str]:
        """A command that joins the cgroup before it becomes `command`, so no child escapes."""
        joins = [f"echo $$ >{directory}/cgroup.procs" for directory in self._directories]
        return ["sh", "-ec", "; ".join([*joins, 'exec "$@"']), "sh", *arguments(command)]

    def _directory(self, controller: str) -> Path:
        # On v1, cpu and cpuacct are often links to one hierarchy.
        hierarchy = ROOT if self._unified else (ROOT / controller).resolve()
        return hierarchy / self.path.lstrip("/")

    def _file(self, name: str) -> Path:
        controller = name.partition(".")[0]
        file = self._directory(controller) / name
        if not file.exists():
            raise HostError(
                f"This kernel offers no {name}. On cgroup v2, turn the controller on with: "
                f"echo +{controller} | sudo tee {ROOT}/cgroup.subtree_control"
            )
        return file

    def _write(self, name: str, value: object) -> None:
        self._file(name).write_text(str(value))
