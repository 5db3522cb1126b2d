"""Where the kernel shows itself."""

import os
from dataclasses import dataclass
from pathlib import Path

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO


@dataclass(frozen=True)
class Host:
    proc: Path = Path("/proc")
    dev: Path = Path("/dev")
    sys: Path = Path("/sys")
    cgroups: Path = Path("/sys/fs/cgroup")

    def sees_every_process(self) -> bool:
        """False in a container with PIDs of its own."""
        return str((self.proc / "self/ns/pid").readlink()) == _FIRST_PID_NAMESPACE

    def open_devices(self, pid: int) -> dict[str, tuple[str, int]]:
        """The path and the number of each device that a process has open, by descriptor."""
        try:
            entries = list(os.scandir(f"{self.proc}/{pid}/fd"))
        except (FileNotFoundError, ProcessLookupError):
            return {}
        devices = {}
        for entry in entries:
            try:
                path = os.readlink(entry)  # noqa: PTH115
                if path.startswith("/dev/"):  # never stat the rest: one may be on a dead NFS server
                    devices[entry.name] = (path, entry.stat().st_rdev)
            except (FileNotFoundError, ProcessLookupError):
                continue  # closed meanwhile
        return devices


def read(path: str | Path) -> bytes:
    """A small kernel file, in a third of the time that `open` takes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def number_after(key: bytes, text: bytes) -> int:
    """The number on the line `key 123`."""
    start = (b"\n" + text).index(b"\n" + key + b" ") + len(key)
    return int(text[start:].split(None, 1)[0])
