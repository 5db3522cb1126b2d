"""Attaching to one interface, beside whatever else is there."""

import contextlib
import errno
from ctypes import byref, c_int, c_uint32
from typing import Any, ClassVar

from dispatcher.datapath.libbpf import Options, Program, call

_ONLY_IF_NONE, _DRIVER_MODE, _REPLACE = 1, 4, 16  # XDP_FLAGS_*
INGRESS, EGRESS = 1, 2
_HANDLE = 0x4852
_PRIORITIES = range(1, 9)  # filters of another kind cannot share a priority with ours
_OURS = "headroom_"


class _XdpOptions(Options):
    _fields_: ClassVar[Any] = [("old_prog_fd", c_int)]


class _TcHook(Options):
    _fields_: ClassVar[Any] = [("ifindex", c_int), ("attach_point", c_int), ("parent", c_uint32)]


class _TcFilter(Options):
    _fields_: ClassVar[Any] = [
        ("prog_fd", c_int),
        *((name, c_uint32) for name in ("flags", "prog_id", "handle", "priority")),
    ]


def xdp_program(ifindex: int) -> Program | None:
    number = c_uint32()
    call("bpf_xdp_query_id", ifindex, 0, byref(number))
    return Program.by_id(number.value) if number.value else None


def is_ours(program: Program | None) -> bool:
    return program is not None and program.name.startswith(_OURS)


def set_xdp(ifindex: int, program: Program | None, *, replacing: Program | None) -> None:
    """Atomic, and fails unless `replacing` is what is there."""
    flags = _DRIVER_MODE | (_REPLACE if replacing else _ONLY_IF_NONE)
    options = _XdpOptions(old_prog_fd=replacing.fd if replacing else 0)
    call("bpf_xdp_attach", ifindex, program.fd if program else -1, flags, byref(options))


def add_qdisc(ifindex: int) -> bool:
    """Whether it was missing."""
    try:
        call("bpf_tc_hook_create", byref(_TcHook(ifindex=ifindex, attach_point=INGRESS | EGRESS)))
    except FileExistsError:
        return False
    return True


def remove_qdisc(ifindex: int) -> None:
    call("bpf_tc_hook_destroy", byref(_TcHook(ifindex=ifindex, attach_point=INGRESS | EGRESS)))


def tc_filter(ifindex: int, side: int) -> tuple[int, int] | None:
    """The priority and the program's id of our filter."""
    hook = _TcHook(ifindex=ifindex, attach_point=side)
    for priority in _PRIORITIES:
        found = _TcFilter(handle=_HANDLE, priority=priority)
        with contextlib.suppress(OSError):
            call("bpf_tc_query", byref(hook), byref(found))
            return priority, found.prog_id
    return None


def set_tc(ifindex: int, side: int, program: Program) -> bool:
    """Attach or atomically replace our filter. Whether it was missing."""
    current = tc_filter(ifindex, side)
    if current and current[1] == program.id:
        return False
    hook = _TcHook(ifindex=ifindex, attach_point=side)
    for priority in current[:1] if current else _PRIORITIES:
        wanted = _TcFilter(prog_fd=program.fd, flags=1, handle=_HANDLE, priority=priority)
        try:
            call("bpf_tc_attach", byref(hook), byref(wanted))
        except OSError as error:
            if error.errno != errno.EINVAL or priority == _PRIORITIES[-1]:
                raise
        else:
            break
    return current is None


def require_two_sides(ifindex: int) -> None:
    """The older `ingress` qdisc takes a filter for egress, and runs it at ingress."""
    if tc_filter(ifindex, INGRESS) == tc_filter(ifindex, EGRESS):
        remove_tc(ifindex, EGRESS)
        raise OSError(errno.EEXIST, "an ingress qdisc is in the way: replace it with clsact")


def remove_tc(ifindex: int, side: int) -> None:
    if current := tc_filter(ifindex, side):
        hook = _TcHook(ifindex=ifindex, attach_point=side)
        call("bpf_tc_detach", byref(hook), byref(_TcFilter(handle=_HANDLE, priority=current[0])))
