"""Compiles the C and pins the result. A script, for the interpreter that has bcc.

bcc and LLVM weigh over 100 MB, so they live only as long as this process. It imports nothing of
ours. Usage: compiler.py SOURCE_DIR BUILD_DIR UNIT,UNIT NAME=VALUE...
"""

import ctypes
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

NO_BCC = 3
# Most of a first start is spent in LLVM, and bcc has it optimise twice. Only XDP gains by that.
QUICKLY = ["-Xclang", "-disable-llvm-passes"]
UNITS = {"xdp": ("XDP", []), "tc": ("SCHED_CLS", QUICKLY), "socket": ("CGROUP_SOCK_ADDR", QUICKLY)}
# Each is loaded once for each of its hooks, numbered as in enum bpf_attach_type.
SOCKET_HOOKS = {
    "call4": {"connect4": 10, "sendmsg4": 14},
    "call6": {"connect6": 11, "sendmsg6": 15},
    "name4": {"recvmsg4": 19, "getpeername4": 29},
    "name6": {"recvmsg6": 20, "getpeername6": 30},
    "close": {"release": 34},
}
EMPTY_HEADERS = (
    *(f"linux/{name}.h" for name in ("types", "version", "log2", "bpf_common")),
    *(f"uapi/linux/{name}.h" for name in ("bpf", "if_ether", "if_packet", "ptrace")),
    "asm/page.h",
)


def amalgamate(path: Path, included: set[str]) -> str:
    """Inline our headers, each once: bcc rewrites map calls only in the main file."""

    def inline(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return amalgamate(path.with_name(match[1]), included)

    return re.sub(r'^#include "(.+)"$', inline, path.read_text(), flags=re.MULTILINE)


def write_kernel_headers(root: Path, source_dir: Path) -> None:
    texts = dict.fromkeys(EMPTY_HEADERS, "")
    texts["linux/kconfig.h"] = (source_dir / "kernel.h").read_text()
    for name, text in texts.items():
        path = root / "include" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def load_unit(bcc: Any, unit: str, text: str, flags: list[str], build_dir: Path) -> None:
    program_type, own_flags = UNITS[unit]
    module = bcc.BPF(text=text, cflags=[*flags, "-g0", *own_flags])
    stages = re.findall(r"^    STAGE_(\w+),", text, flags=re.MULTILINE)
    for number in range(bcc.lib.bpf_num_functions(module.module)):
        function = bcc.lib.bpf_function_name(module.module, number).decode()
        kind, _, name = function.partition("_")
        loads_as = getattr(bcc.BPF, "CGROUP_SOCK" if name == "close" else program_type)
        for pin, hook in SOCKET_HOOKS.get(name, {name: -1}).items():
            module.funcs.clear()  # or bcc would return the last one loaded
            descriptor = module.load_func(function, loads_as, attach_type=hook).fd
            if kind == "stage":
                table = bcc.lib.bpf_table_fd(module.module, f"{unit}_stages".encode())
                entry = (ctypes.c_uint32(each) for each in (stages.index(name.upper()), descriptor))
                failed = bcc.lib.bpf_update_elem(table, *map(ctypes.byref, entry), 0)
            else:
                failed = bcc.lib.bpf_obj_pin(descriptor, bytes(build_dir / "progs" / pin))
            if failed:
                raise OSError(ctypes.get_errno(), f"cannot install {function}")


def main(source_dir: Path, build_dir: Path, units: list[str], constants: list[str]) -> int:
    try:
        import bcc
    except ImportError:
        return NO_BCC
    # By descriptor, so that no path of the user's ends up in C.
    maps = os.open(build_dir / "maps", os.O_DIRECTORY)
    flags = [f"-D{constant}" for constant in (*constants, f'PIN_DIR="/proc/self/fd/{maps}"')]
    with tempfile.TemporaryDirectory() as headers:
        write_kernel_headers(Path(headers), source_dir)
        os.environ["BCC_KERNEL_SOURCE"] = headers
        # First the maps alone, so that the units can share them and still compile side by side.
        bcc.BPF(text=amalgamate(source_dir / "maps.c", set()), cflags=flags)
        children = []
        for unit in units:
            children.append(os.fork())
            if not children[-1]:
                try:
                    text = amalgamate(source_dir / f"{unit}.c", set())
                    load_unit(bcc, unit, text, flags, build_dir)
                except Exception as error:  # bcc raises nothing narrower
                    print(error, file=sys.stderr, flush=True)
                    os._exit(1)
                os._exit(0)
        statuses = [os.waitpid(child, 0)[1] for child in children]
    return int(any(statuses))


if __name__ == "__main__":
    # bcc's exit handlers would only spend time closing what the kernel closes anyway.
    os._exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3].split(","), sys.argv[4:]))
