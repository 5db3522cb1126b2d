"""The few calls of libbpf 1.x that we need. Failures are raised as OSError."""

import ctypes
import functools
import os
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, ClassVar

from dispatcher.model.errors import HostError

_PRINTER = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)
_WARNING = 0
_KERNEL_SAID = "libbpf: Kernel error message: "
_POINTER_RESULTS = {
    "btf__load_from_kernel_by_id": c_void_p,
    "btf__type_by_id": c_void_p,
    "btf__name_by_offset": c_char_p,
    "ring_buffer__new": c_void_p,
}
_kernel_messages: list[str] = []


class Options(ctypes.Structure):
    """libbpf's extensible structs start with their own size."""

    _fields_: ClassVar[Any] = [("sz", c_size_t)]

    def __init__(self, **fields: Any) -> None:
        super().__init__(sz=ctypes.sizeof(self), **fields)


class MapInfo(ctypes.Structure):
    _fields_: ClassVar[Any] = [
        *((name, c_uint32) for name in ("type", "id", "key_size", "value_size", "max_entries")),
        ("map_flags", c_uint32),
        ("name", c_char * 16),
        ("_before_btf", c_uint32 * 6),
        *((name, c_uint32) for name in ("btf_id", "btf_key_type_id", "btf_value_type_id")),
    ]


class ProgramInfo(ctypes.Structure):
    _fields_: ClassVar[Any] = [
        ("type", c_uint32),
        ("id", c_uint32),
        ("_before_name", c_uint64 * 7),
        ("name", c_char * 16),
    ]


class _TestRun(Options):
    _fields_: ClassVar[Any] = [
        ("data_in", c_char_p),
        ("data_out", c_void_p),
        ("data_size_in", c_uint32),
        ("data_size_out", c_uint32),
        ("ctx_in", c_char_p),
        ("ctx_out", c_void_p),
        ("ctx_size_in", c_uint32),
        ("ctx_size_out", c_uint32),
        ("retval", c_int),
        ("repeat", c_int),
    ]


def _keep_kernel_message(level: int, template: bytes, arguments: int) -> int:
    """libbpf gives a driver's reason for a refusal only to its print callback."""
    if level == _WARNING:
        text = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).vsnprintf(text, len(text), template, c_void_p(arguments))
        message = text.value.decode(errors="replace").strip()
        if message.startswith(_KERNEL_SAID):
            _kernel_messages.append(message.removeprefix(_KERNEL_SAID))
    return 0


_printer = _PRINTER(_keep_kernel_message)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL("libbpf.so.1")
    except OSError:
        raise HostError("libbpf 1.x is missing: run `apt-get install libbpf1`") from None
    for name, result in _POINTER_RESULTS.items():
        getattr(loaded, name).restype = result
    loaded.bpf_prog_test_run_opts.argtypes = [c_int, POINTER(_TestRun)]
    loaded.libbpf_set_print(_printer)
    return loaded


def call(name: str, *arguments: Any) -> int:
    result: int = getattr(library(), name)(*arguments)
    if result < 0:
        reason = _kernel_messages[-1] if _kernel_messages else os.strerror(-result)
        _kernel_messages.clear()
        raise OSError(-result, reason)
    return result


class Handle:
    """An open map or program."""

    fd = -1

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)

    def pin(self, path: Path) -> None:
        call("bpf_obj_pin", self.fd, bytes(path))

    def _read_info(self, info: ctypes.Structure) -> None:
        call("bpf_obj_get_info_by_fd", self.fd, byref(info), byref(c_uint32(ctypes.sizeof(info))))


def open_pin(path: Path) -> int:
    return call("bpf_obj_get", bytes(path))


class Program(Handle):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        info = ProgramInfo()
        self._read_info(info)
        self.id: int = info.id
        self.name: str = info.name.decode()

    @classmethod
    def by_id(cls, number: int) -> "Program":
        return cls(call("bpf_prog_get_fd_by_id", number))

    def run(self, frame: bytes, *, repeat: int = 1, context: bytes = b"") -> tuple[int, bytes]:
        """Run the program on `frame`, and return its verdict and what it made of the frame."""
        out = ctypes.create_string_buffer(len(frame) + 256)
        run = _TestRun(
            data_in=frame,
            data_size_in=len(frame),
            data_out=ctypes.addressof(out),
            data_size_out=len(out),
            ctx_in=context or None,
            ctx_size_in=len(context),
            repeat=repeat,
        )
        call("bpf_prog_test_run_opts", self.fd, run)
        return run.retval, out.raw[: run.data_size_out]
