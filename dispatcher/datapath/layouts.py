"""ctypes structs and enums, from the BTF of the compiled C, so that each is written once."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from dispatcher.datapath.libbpf import library
from dispatcher.model.errors import HostError
from dispatcher.model.service import Address

# Documentation/bpf/btf.rst
_INT, _ARRAY, _STRUCT, _ENUM = 1, 3, 4, 6
_SIGNED, _BOOL = 1 << 24, 4 << 24
_HEADER_SIZE = 12

MAPPED_V4 = bytes(10) + b"\xff\xff"
RawAddress = ctypes.c_uint8 * 16


def pack_address(address: Address) -> bytes:
    return address.packed if address.version == 6 else MAPPED_V4 + address.packed


def unpack_address(packed: bytes) -> Address:
    return IPv4Address(packed[12:]) if packed.startswith(MAPPED_V4) else IPv6Address(packed)


def raw(packed: bytes) -> "ctypes.Array[ctypes.c_uint8]":
    """A packed address, for a field of type `struct address`."""
    return RawAddress.from_buffer_copy(packed)


class Layouts:
    def __init__(self, btf_id: int) -> None:
        self._btf = ctypes.c_void_p(library().btf__load_from_kernel_by_id(btf_id))
        if not self._btf:
            raise HostError("cannot read the maps' BTF: Headroom needs CAP_SYS_ADMIN")
        self._types: dict[int, Any] = {}

    def __del__(self) -> None:
        library().btf__free(self._btf)

    def by_id(self, number: int) -> Any:
        if number not in self._types:
            self._types[number] = self._convert(number)
        return self._types[number]

    def by_name(self, name: str) -> Any:
        return self.by_id(library().btf__find_by_name_kind(self._btf, name.encode(), _STRUCT))

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        """Every enum's members."""
        return {
            self._name(name): value
            for number in range(1, library().btf__type_cnt(self._btf))
            if self._header(number)[1] == _ENUM
            for name, value in self._records(number, "Ii", self._header(number)[2])
        }

    def _name(self, offset: int) -> str:
        return str(library().btf__name_by_offset(self._btf, offset).decode())

    def _header(self, number: int) -> tuple[int, int, int, int]:
        """The name's offset, the kind, the number of members, and a size or another type."""
        address = library().btf__type_by_id(self._btf, number)
        name, info, size = struct.unpack("3I", ctypes.string_at(address, _HEADER_SIZE))
        return name, info >> 24 & 31, info & 0xFFFF, size

    def _records(self, number: int, shape: str, count: int) -> Iterator[tuple[Any, ...]]:
        address = library().btf__type_by_id(self._btf, number) + _HEADER_SIZE
        return struct.iter_unpack(shape, ctypes.string_at(address, count * struct.calcsize(shape)))

    def _convert(self, number: int) -> Any:
        name, kind, members, size = self._header(number)
        if kind == _INT:
            [(encoding,)] = self._records(number, "I", 1)
            if encoding & _BOOL:
                return ctypes.c_bool
            return getattr(ctypes, f"c_{'' if encoding & _SIGNED else 'u'}int{size * 8}")
        if kind == _ENUM:
            return ctypes.c_uint32
        if kind == _ARRAY:
            [(element, _, length)] = self._records(number, "3I", 1)
            return self.by_id(element) * length
        if kind != _STRUCT:  # a typedef or a qualifier
            return self.by_id(size)
        if self._name(name) == "address":
            return RawAddress
        fields = [
            (self._name(field), self.by_id(field_type))
            for field, field_type, _ in self._records(number, "3I", members)
        ]
        converted = type(self._name(name), (ctypes.Structure,), {"_fields_": fields})
        assert ctypes.sizeof(converted) == size, f"struct {self._name(name)} needs explicit padding"
        return converted
