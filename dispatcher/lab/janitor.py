"""Clears up after a lab. It is a process of its own, so that it outlives even `kill -9`.

Arguments: the lab's owner, process group and directory. Standard input is a socket, on which each
message brings a network namespace's descriptor or a cgroup's path. Its end is the lab's end.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PATIENCE = 20


def listen() -> tuple[set[str], list[Path]]:
    namespaces, cgroups = set(), []
    with socket.socket(fileno=0) as owner:
        while True:
            message, descriptors, *_ = socket.recv_fds(owner, 4096, 1)
            if descriptors:  # left open, so that no other namespace can take its number
                namespaces.add(str(Path(f"/proc/self/fd/{descriptors[0]}").readlink()))
            elif message:
                cgroups.append(Path(message.decode()))
            else:
                return namespaces, cgroups


def kill_residents(namespaces: set[str], owner: int) -> bool:
    """Programs such as `timeout` leave the process group, but not their host. Were there any?"""
    found = False
    for pid in (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()):
        with suppress(OSError):  # it has ended
            if pid != owner and str(Path(f"/proc/{pid}/ns/net").readlink()) in namespaces:
                os.kill(pid, signal.SIGKILL)
                found = True
    return found


def main(owner: int, process_group: int, directory: Path) -> None:
    namespaces, cgroups = listen()
    deadline = time.monotonic() + PATIENCE
    with suppress(ProcessLookupError):
        os.killpg(process_group, signal.SIGKILL)
    while kill_residents(namespaces, owner) and time.monotonic() < deadline:
        time.sleep(0.005)
    for cgroup in reversed(cgroups):
        while cgroup.exists() and time.monotonic() < deadline:
            try:
                cgroup.rmdir()
            except OSError:  # busy until its killed processes have gone
                time.sleep(0.005)
    if (directory / "bpf").is_mount():
        subprocess.run(["umount", "--lazy", directory / "bpf"])
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
