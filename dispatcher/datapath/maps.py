"""Pinned maps, with keys and values typed as the C declares them."""

import ctypes
import errno
import functools
import mmap
from ctypes import byref, c_uint32
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.layouts import Layouts
from dispatcher.datapath.libbpf import Handle, MapInfo, call, library, open_pin

_PERCPU_ARRAY = 6
_BATCH = 4096
_ENOTSUPP = 524  # the kernel's own, which leaks from bpf(2)

_layouts = functools.lru_cache(maxsize=4)(Layouts)


class Map(Handle):
    def __init__(self, path: Path) -> None:
        super().__init__(open_pin(path))
        self.name = path.name
        self._info = MapInfo()
        self._read_info(self._info)
        self.capacity: int = self._info.max_entries

    @functools.cached_property
    def layouts(self) -> Layouts:
        return _layouts(self._info.btf_id)

    @functools.cached_property
    def key(self) -> Any:
        return self.layouts.by_id(self._info.btf_key_type_id)

    @functools.cached_property
    def value(self) -> Any:
        """The value's type. For a per-CPU map, an array with one for each CPU."""
        one = self.layouts.by_id(self._info.btf_value_type_id)
        return one * call("libbpf_num_possible_cpus") if self._info.type == _PERCPU_ARRAY else one

    def get(self, key: bytes) -> Any | None:
        value = self.value()
        return None if library().bpf_map_lookup_elem(self.fd, key, byref(value)) else value

    def put(self, key: bytes, value: bytes) -> None:
        call("bpf_map_update_elem", self.fd, key, value, 0)

    def put_many(self, keys: NDArray[Any], values: NDArray[Any]) -> None:
        count = byref(c_uint32(len(keys)))
        call("bpf_map_update_batch", self.fd, keys.tobytes(), values.tobytes(), count, None)

    def discard(self, key: bytes) -> bool:
        return not library().bpf_map_delete_elem(self.fd, key)

    def list_keys(self) -> list[bytes]:
        keys: list[bytes] = []
        key = ctypes.create_string_buffer(self._info.key_size)
        while not library().bpf_map_get_next_key(self.fd, keys[-1] if keys else None, key):
            keys.append(key.raw)
        return keys

    def read(self, limit: int | None = None) -> tuple[NDArray[Any], NDArray[Any]]:
        """Copy out the keys and values of a hash or an array, or just the first `limit`."""
        size = limit or _BATCH
        cursor = ctypes.create_string_buffer(max(8, self._info.key_size))
        keys: list[NDArray[Any]] = []
        values: list[NDArray[Any]] = []
        while True:
            some_keys, some_values = np.empty(size, self.key), np.empty(size, self.value)
            count = c_uint32(size)
            result = library().bpf_map_lookup_batch(
                self.fd,
                cursor if keys else None,
                cursor,
                some_keys.ctypes,
                some_values.ctypes,
                byref(count),
                None,
            )
            if result == -_ENOTSUPP and limit:  # a per-CPU array, before Linux 5.13
                return np.arange(limit), self._read_singly(some_values)
            if result not in (0, -errno.ENOENT):
                raise OSError(-result, f"cannot read the map {self.name}")
            keys.append(some_keys[: count.value])
            values.append(some_values[: count.value])
            if result or limit:
                return np.concatenate(keys), np.concatenate(values)

    def _read_singly(self, values: NDArray[Any]) -> NDArray[Any]:
        for index in range(len(values)):
            call("bpf_map_lookup_elem", self.fd, number_key(index), values[index:].ctypes)
        return values

    def share(self) -> Any:
        """Map the array into this process. It stays mapped while the result is referenced."""
        memory = mmap.mmap(self.fd, self._info.value_size * self.capacity)
        return (self.value * self.capacity).from_buffer(memory)

    def as_numpy(self, shared: Any) -> NDArray[Any]:
        return np.frombuffer(shared, np.dtype(self.value))


class Maps:
    """The maps in a directory, each opened when it is first named."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __getattr__(self, name: str) -> Map:
        opened = Map(self._directory / name)
        setattr(self, name, opened)
        return opened

    def open_all(self) -> None:
        """So that they outlive their pins."""
        for path in self._directory.iterdir():
            getattr(self, path.name)

    def move_to(self, directory: Path) -> None:
        """The same maps are now pinned there."""
        self._directory = directory

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        return self.build.layouts.constants


def number_key(number: int, size: int = 4) -> bytes:
    return number.to_bytes(size, "little")
