"""Attaches the socket hooks to a cgroup, by pinned links that outlive the daemon."""

import os
from pathlib import Path

import psutil

from dispatcher.datapath.compiler import SOCKET_HOOKS
from dispatcher.datapath.libbpf import Handle, Program, call, open_pin
from dispatcher.datapath.maps import Map

# Those that place come last, so that no socket is placed that the others would miss.
_HOOKS = {
    name: number for hooks in reversed(SOCKET_HOOKS.values()) for name, number in hooks.items()
}
_PLACING = {*SOCKET_HOOKS["call4"], *SOCKET_HOOKS["call6"]}


class SocketHooks:
    def __init__(self, pin_dir: Path, sockets: Map) -> None:
        self._programs, self._links, self._sockets = pin_dir / "progs", pin_dir / "links", sockets
        self._wanted: set[Path] = set()
        self.problem: str | None = None

    def attach(self, cgroup: str | None) -> None:
        """`cgroup` is a path below the root of cgroup v2. Call again after a new build."""
        self._wanted, self.problem = set(), None
        try:
            if cgroup:
                self._attach(cgroup)
        except OSError as error:
            self.problem = f"cannot attach to the cgroup {cgroup}: {error.strerror}"
        self.prune()

    def prune(self) -> None:
        """Sockets that were placed keep the hooks that answer for them, until the last closes."""
        for pin in set(self._links.glob("*")) - self._wanted:
            if pin.name.partition("_")[0] in _PLACING or not len(self._sockets.read(1)[0]):
                pin.unlink()

    def _attach(self, cgroup: str) -> None:
        mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2")
        if not (root := next(mounts, None)):
            raise OSError(0, "cgroup v2 is not mounted")
        target = Handle(os.open(Path(root.mountpoint, cgroup.lstrip("/")), os.O_DIRECTORY))
        self._links.mkdir(exist_ok=True)
        for name, number in _HOOKS.items():
            program = Program(open_pin(self._programs / name))
            pin = self._links / f"{name}_{os.fstat(target.fd).st_ino}"
            if pin.exists():
                link = Handle(open_pin(pin))
                call("bpf_link_update", link.fd, program.fd, None)
            else:
                Handle(call("bpf_link_create", program.fd, target.fd, number, None)).pin(pin)
            self._wanted.add(pin)
