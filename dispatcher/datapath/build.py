"""The pin directory, and how a new build of the C takes the place of the one that is running.

maps/, progs/   what is in use
staging-PID/    a build in the making, discarded if its daemon dies
next/           a finished build, being moved into place
retired/        the old build's stages, which it needs until the new one is attached
"""

import asyncio
import ctypes
import fcntl
import hashlib
import os
import secrets
import shutil
import time
from pathlib import Path
from typing import Any

from dispatcher.datapath import compiler
from dispatcher.datapath.maps import Map
from dispatcher.model.errors import HostError

FORMAT = 1
"""The version of the pinned maps: see `bpf/types.h`."""

SOURCE_DIR = Path(__file__).parents[2] / "bpf"
BCC_PYTHON = "/usr/bin/python3"  # the distribution's bcc is importable from here alone
TABLE_MAPS = ("flows", "flow_clients", "flow_totals", "flow_spills", "flow_index")
STAGE_MAPS = ("xdp_stages", "tc_stages")

_BPF_FS_MAGIC = 0xCAFE4A11
_CLOCK_MONOTONIC_COARSE = 6  # its resolution is one jiffy


def is_on_bpffs(path: Path) -> bool:
    existing = next(each for each in (path, *path.parents) if each.exists())
    statfs = (ctypes.c_ulong * 16)()
    ctypes.CDLL(None).statfs(bytes(existing), statfs)
    return bool(statfs[0] == _BPF_FS_MAGIC)


def require_root() -> None:
    if os.geteuid():
        raise HostError("Headroom loads BPF programs, which takes root: run it with sudo")


class PinDirectory:
    """Held by one process at a time."""

    def __init__(self, path: Path) -> None:
        require_root()
        self.path = path.absolute()
        if not is_on_bpffs(self.path):
            raise HostError(
                f"{path} is not on a BPF file system: run `mount -t bpf bpf /sys/fs/bpf`, "
                "or give a --pin-dir that is on one"
            )
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise HostError(f"a running `headroom run` is using {path}: stop it first") from None
        for abandoned in self.path.glob("staging-*"):
            shutil.rmtree(abandoned)
        self._move_next_into_place()

    def close(self) -> None:
        os.close(self._lock)

    def running_build(self) -> Any | None:
        path = self.path / "maps" / "build"
        if not path.exists():
            return None
        [build] = Map(path).share()
        if build.format != FORMAT:
            raise HostError(
                f"the maps in {self.path} have format {build.format}, and this release reads "
                f"{FORMAT}: run the release that wrote them, or `headroom detach` to start afresh"
            )
        return build

    async def stage(
        self, max_flows: int, *, sockets: bool = False, seed: int | None = None
    ) -> Path | None:
        """Compile, unless the running build is the one wanted. With `seed`, for a simulation."""
        running = self.running_build()
        seeds = list(running.seeds) if running else _new_seeds(seed)
        returned_mark = seeds[2] >> 32 | 1
        constants = {
            "MAX_FLOWS": max_flows,
            "HZ": round(1 / time.clock_getres(_CLOCK_MONOTONIC_COARSE)),
            "SIMULATED": int(seed is not None),
            "RETURNED_MARK": f"{returned_mark}U",
            **{f"SEED_{number}": f"{value}ULL" for number, value in enumerate(seeds)},
        }
        units = "xdp,tc,socket" if sockets else "xdp,tc"
        arguments = [units, *(f"{name}={value}" for name, value in constants.items())]
        digest = _digest(arguments)
        if running and running.digest == digest:
            return None

        staging = self.path / f"staging-{os.getpid()}"
        try:
            for name in ("maps", "progs"):
                (staging / name).mkdir(parents=True)
            if running:
                self._carry_over(staging, keep_flows=running.max_flows == max_flows)
            await compile_into(staging, SOURCE_DIR, arguments)
        except BaseException:
            shutil.rmtree(staging)
            raise
        [build] = Map(staging / "maps" / "build").share()
        build.format, build.max_flows, build.digest = FORMAT, max_flows, digest
        build.seeds[:], build.returned_mark = seeds, returned_mark
        return staging

    def commit(self, staging: Path) -> None:
        staging.rename(self.path / "next")
        self._move_next_into_place()

    def release_retired(self) -> None:
        shutil.rmtree(self.path / "retired", ignore_errors=True)

    def remove(self) -> None:
        self.release_retired()
        for name in ("links", "maps", "progs"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        if not any(self.path.iterdir()) and not self.path.is_mount():
            self.path.rmdir()

    def _carry_over(self, staging: Path, *, keep_flows: bool) -> None:
        replaced = {"build", *STAGE_MAPS, *(() if keep_flows else TABLE_MAPS)}
        for path in (self.path / "maps").iterdir():
            if path.name not in replaced:
                Map(path).pin(staging / "maps" / path.name)

    def _move_next_into_place(self) -> None:
        """Safe to repeat, so that a crash at any point is finished by the next start."""
        finished = self.path / "next"
        if not finished.exists():
            return
        for name in ("maps", "progs", "retired"):
            (self.path / name).mkdir(exist_ok=True)
        for path in list(finished.glob("*/*")):
            target = self.path / path.relative_to(finished)
            if path.name in STAGE_MAPS and target.exists():
                target.rename(self.path / "retired" / f"{path.name}_{time.monotonic_ns()}")
            path.rename(target)
        shutil.rmtree(finished)


def _new_seeds(seed: int | None) -> list[int]:
    entropy = secrets.token_bytes(24) if seed is None else hashlib.sha256(b"%d" % seed).digest()
    return [int.from_bytes(entropy[at : at + 8]) | 1 for at in (0, 8, 16)]  # multipliers are odd


def _digest(arguments: list[str]) -> int:
    sources = [*sorted(SOURCE_DIR.glob("*.[ch]")), Path(compiler.__file__)]
    text = b"".join(path.read_bytes() for path in sources) + " ".join(arguments).encode()
    return int.from_bytes(hashlib.sha256(text).digest()[:8])


async def compile_into(staging: Path, sources: Path, arguments: list[str]) -> None:
    missing = HostError("bcc is missing: run `apt-get install python3-bpfcc`")
    if not Path(BCC_PYTHON).exists():
        raise missing
    child = await asyncio.create_subprocess_exec(
        *(BCC_PYTHON, "-I", compiler.__file__, str(sources), str(staging), *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await child.communicate()
    if child.returncode == compiler.NO_BCC:
        raise missing
    if child.returncode:
        last_lines = "\n".join(output.decode(errors="replace").splitlines()[-12:])
        raise HostError(
            "cannot load the BPF programs. Headroom needs Linux 5.10 or later with the options "
            f"in docs/datapath.md, and CAP_SYS_ADMIN and CAP_NET_ADMIN. bcc said:\n{last_lines}"
        )
