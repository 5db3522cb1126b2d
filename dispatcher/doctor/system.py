"""The kernel, the compiler, and the places where Headroom keeps things."""

import gzip
import os
import platform
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from subprocess import CalledProcessError

from dispatcher.datapath.build import BCC_PYTHON, is_on_bpffs
from dispatcher.datapath.libbpf import library
from dispatcher.doctor.case import Case, Finding, failure, fine, output_of, warning
from dispatcher.history.segments import TOTAL_BYTES
from dispatcher.model.errors import HostError

_OLDEST_KERNEL = 5, 10
_MACHINES = "x86_64", "aarch64"
_NEEDED = "BPF_SYSCALL", "BPF_JIT", "NET_CLS_BPF", "NET_CLS_ACT", "NET_SCH_INGRESS"
_WANTED = {
    "IPV6": "IPv6 VIPs",
    "PACKET": "announcing VIPs, and early fragments",
    "VXLAN": "peers across a router",
    "CGROUP_BPF": "socketHooks",
    **dict.fromkeys(("VETH", "BRIDGE", "NET_NS", "CFS_BANDWIDTH"), "the demo and the tests"),
}


def kernel(case: Case) -> Iterator[Finding]:
    release, machine = _release(case), platform.machine()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _OLDEST_KERNEL:
        yield failure(f"Linux {release} is too old", "boot Linux 5.10 or later")
    elif machine not in _MACHINES:
        yield failure(f"{machine} is not supported", "use an x86-64 or arm64 host")
    else:
        yield fine(f"Linux {release} on {machine}")
    if case.sysctl("net.core.bpf_jit_enable") == 0:
        yield warning("the BPF JIT is off", "run `sysctl net.core.bpf_jit_enable=1`")


def options(case: Case) -> Iterator[Finding]:
    packed, plain = case.host.proc / "config.gz", Path(f"/boot/config-{_release(case)}")
    if not packed.exists() and not plain.exists():
        remedy = "run `modprobe configs`, or run this outside the container"
        yield warning(f"neither {packed} nor {plain} lists them", remedy)
        return
    text = gzip.decompress(packed.read_bytes()).decode() if packed.exists() else plain.read_text()
    built = set(re.findall(r"^CONFIG_(\w+)=[ym]$", text, re.MULTILINE))
    for name in (*_NEEDED, *_WANTED):
        if name not in built:
            lack, remedy = f"CONFIG_{name} is not set", "boot a kernel that is built with it"
            use = _WANTED.get(name)
            yield warning(lack, f"for {use}, {remedy}") if use else failure(lack, remedy)
    if built >= {*_NEEDED, *_WANTED}:
        yield fine("the kernel has all that Headroom uses")


def bcc(case: Case) -> Iterator[Finding]:
    script = "import bcc; print(bcc.__version__)"
    try:
        yield fine(f"bcc {output_of('python3', BCC_PYTHON, '-IBc', script).strip()}")
    except (CalledProcessError, HostError):
        yield failure(f"{BCC_PYTHON} cannot import bcc", "run `apt-get install python3-bpfcc`")
    try:
        yield fine(f"libbpf {library().libbpf_major_version()}.{library().libbpf_minor_version()}")
    except HostError:
        yield failure("libbpf 1.x is missing", "run `apt-get install libbpf1`")


def bpffs(case: Case) -> Iterator[Finding]:
    if is_on_bpffs(case.pin_dir.absolute()):
        yield fine(f"{case.pin_dir} is on a BPF file system")
    else:
        yield failure(
            f"{case.pin_dir} is not on a BPF file system",
            "run `mount -t bpf bpf /sys/fs/bpf`, or give a --pin-dir that is on one",
        )


def disk(case: Case) -> Iterator[Finding]:
    path = case.state_dir.absolute()
    existing = next(each for each in (path, *path.parents) if each.exists())
    free, remedy = shutil.disk_usage(existing).free, "or give another --state-dir"
    if not os.access(existing, os.W_OK):
        yield warning(f"{path} is read-only, so nothing is kept", f"remount it, {remedy}")
    elif free < TOTAL_BYTES:
        yield warning(f"{path} has only {free >> 20} MiB free", f"make room, {remedy}")
    else:
        yield fine(f"{path} has {free >> 20:,} MiB free")


def daemon(case: Case) -> Iterator[Finding]:
    if case.silence:
        yield warning(case.silence, "read its log, and restart it: that loses no session")
        return
    if case.node is None:
        yield fine("none is running")
        return
    for place, text in case.node.problems.items():
        yield warning(
            text if place in text else f"{place}: {text}",
            "see docs/operations.md, under Problems",
        )
    if not case.node.ready:
        yield failure("it is not forwarding", "mend what is wrong with the uplinks, above")
    elif not case.node.problems:
        yield fine(f"Headroom {case.node.version} is forwarding")


def _release(case: Case) -> str:
    return (case.host.proc / "sys/kernel/osrelease").read_text().strip()
