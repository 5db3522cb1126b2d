"""Clears up after a lab. It is a process of its own, so that it outlives even `kill -9`.

Arguments: the lab's process group and directory. Standard input names one cgroup a line;
an empty line, or the end of input, ends the lab.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def remove_cgroup(cgroup: Path) -> None:
    # It is busy until its killed processes have gone.
    deadline = time.monotonic() + 20
    while cgroup.exists() and time.monotonic() < deadline:
        try:
            cgroup.rmdir()
        except OSError:
            time.sleep(0.005)


def main(process_group: int, directory: Path) -> None:
    cgroups = [Path(line) for line in iter(lambda: sys.stdin.readline().strip(), "")]
    with suppress(ProcessLookupError):
        os.killpg(process_group, signal.SIGKILL)
    for cgroup in reversed(cgroups):
        remove_cgroup(cgroup)
    if (directory / "bpf").is_mount():
        subprocess.run(["umount", "--lazy", directory / "bpf"])
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
