"""A lab's lifetime: its processes, its files and the promise that none are left behind."""

import itertools
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from dispatcher.model.errors import HeadroomError, HostError

T = TypeVar("T")
Command = str | Sequence[object]
"""Arguments, or one string to split as a shell would. No shell runs it."""


class LabError(HeadroomError):
    """A step in a lab failed."""


def wait_for(condition: Callable[[], T | None], what: str = "", *, timeout: float = 30) -> T:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:g} s for {what or condition.__qualname__}")
        time.sleep(0.02)
    return result


def arguments(command: Command) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


class Process(subprocess.Popen[str]):
    """A program that runs in the background."""

    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")


class Lab(ExitStack):
    """Owns all that is built in it, and removes it on leaving the `with` block.

    Namespaces have no names and last as long as our descriptors. The janitor kills the lab's
    process group and whatever else runs in its namespaces, then removes cgroups and files.
    """

    def __enter__(self) -> Self:
        if os.geteuid() != 0:
            raise HostError("A lab builds network namespaces: run this with sudo.")
        self.directory = Path(tempfile.mkdtemp(prefix="headroom-lab-"))
        self.processes: list[Process] = []
        self.numbers = itertools.count(100)
        """Numbers that are unique in the lab."""
        self._group_leader = subprocess.Popen(
            ["sleep", "infinity"], stdout=subprocess.DEVNULL, process_group=0
        )
        janitor = Path(__file__).with_name("janitor.py")
        duties = os.getpid(), self._group_leader.pid, self.directory
        self._to_janitor, its_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with its_end:
            self._janitor = subprocess.Popen(
                arguments([sys.executable, "-IS", janitor, *duties]),
                stdin=its_end.fileno(),
                start_new_session=True,
            )
        self.callback(self._clear_up)
        return self

    def _clear_up(self) -> None:
        with self._to_janitor:
            self._to_janitor.shutdown(socket.SHUT_WR)  # a forked child may hold a copy
        self._janitor.wait()
        self._group_leader.wait()
        for process in self.processes:
            with process:  # closes its pipes and reaps it
                process.kill()

    def remove_cgroup_at_exit(self, cgroup: Path) -> None:
        self._to_janitor.send(bytes(cgroup))

    def empty_namespace_at_exit(self, descriptor: int) -> None:
        socket.send_fds(self._to_janitor, [b"namespace"], [descriptor])

    @cached_property
    def bpffs(self) -> Path:
        """A BPF file system of the lab's own."""
        path = self.directory / "bpf"
        path.mkdir()
        self.run(["mount", "-t", "bpf", "bpf", path])
        return path

    def run(
        self,
        command: Command,
        *,
        input: str = "",
        check: bool = True,
        timeout: float = 60,
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a program to its end, in the calling thread's namespace. `env` adds to ours."""
        words = arguments(command)
        done = subprocess.run(
            words, input=input, capture_output=True, timeout=timeout, **self._options(env)
        )
        if check and done.returncode:
            output = (done.stderr or done.stdout).strip()
            raise LabError(f"`{shlex.join(words)}` exited with {done.returncode}: {output}")
        return done

    def spawn(
        self, command: Command, *, name: str, env: Mapping[str, str] | None = None, **streams: Any
    ) -> Process:
        """Start a program. Its output goes to its log, unless `stdout` or `stderr` is given."""
        log_file = self.directory / f"{name}.{next(self.numbers)}.log"
        with log_file.open("w") as log:
            defaults: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = Process(arguments(command), **defaults | streams, **self._options(env))
        process.log_file = log_file
        self.processes.append(process)
        return process

    def _options(self, env: Mapping[str, str] | None) -> dict[str, Any]:
        # A proxy of the machine's can't be reached from a lab.
        ours = {key: value for key, value in os.environ.items() if "_proxy" not in key.lower()}
        return {
            "text": True,
            "env": {**ours, **(env or {})},
            "process_group": self._group_leader.pid,
        }
