"""Bindings: the ways from a VIP to a backend. One that is no longer wanted outlives its flows."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.layouts import raw, unpack_address
from dispatcher.datapath.ledger import Roles
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.rows import Numbers, Rows

NO_ADDRESS = bytes(16)
_GRACE_SECONDS = 3.0  # a packet on its way, or a datagram's fragments, may still name it


class Binding(NamedTuple):
    vip: bytes
    backend: bytes
    source: bytes
    protocol: int
    delivery: int
    port_shift: int
    row: int
    service: int


class Hop(NamedTuple):
    macs: bytes
    ifindex: int
    mtu: int
    state: int


class Bindings:
    def __init__(self, maps: Maps, rows: Rows, roles: Roles) -> None:
        self._constants, self._rows, self._roles = maps.constants, rows, roles
        self._records = maps.bindings.share()
        self.array = maps.bindings.as_numpy(self._records)
        self._known: dict[Binding, int] = {}
        self._by_number: dict[int, Binding] = {}
        self._owners: Counter[int] = Counter()
        self._retired: dict[int, float] = {}
        self._failed = np.zeros(maps.backends.capacity, np.bool_)
        self._hops: dict[bytes, Hop] = {}
        self.by_nat_backend: defaultdict[bytes, set[int]] = defaultdict(set)
        for number in np.flatnonzero(self.array["protocol"]).tolist():
            fields = (getattr(self._records[number], name) for name in Binding._fields)
            values = (each if isinstance(each, int) else bytes(each) for each in fields)
            self._remember(number, Binding._make(values))
        self.numbers = Numbers(
            list(self._by_number), len(self.array), "pairs of a backend and a VIP's port"
        )

    def __getitem__(self, number: int) -> Binding | None:
        return self._by_number.get(number)

    def require_room(self, wanted: Iterable[Binding]) -> None:
        self.numbers.require(sum(binding not in self._known for binding in wanted))

    def acquire(self, binding: Binding) -> int:
        number = self._known.get(binding) or self._create(binding)
        self._owners[number] += 1
        self._retired.pop(number, None)
        self._records[number].abandoned = bool(self._failed[binding.row])
        return number

    def release(self, number: int) -> None:
        self._owners[number] -= 1
        if not self._owners[number]:
            self._retire(number)

    def prune(self) -> None:
        for number in self._by_number.keys() - self._owners.keys() - self._retired.keys():
            self._retire(number)

    def set_failed(self, failed: NDArray[np.bool_]) -> None:
        if np.array_equal(failed[1:], self._failed[1 : len(failed)]):
            return
        self._failed[1 : len(failed)] = failed[1:]
        records = self.array[: self.numbers.top]
        abandoned = self._failed[records["row"]]
        abandoned[list(self._retired)] = True
        records["abandoned"] = abandoned & (records["row"] > 0)

    def set_hop(self, backend: bytes, hop: Hop) -> None:
        if self._hops.get(backend) != hop and backend in self.by_nat_backend:
            self._hops[backend] = hop
            for number in self.by_nat_backend[backend]:
                self._write_hop(number, hop)

    def collect(self, now: float) -> None:
        for number, since in list(self._retired.items()):
            if now - since > _GRACE_SECONDS and not self._records[number].flows:
                self._free(number)

    def _create(self, binding: Binding) -> int:
        number = self.numbers.take()
        record = self._records[number]
        for name, value in zip(Binding._fields, binding, strict=True):
            setattr(record, name, raw(value) if isinstance(value, bytes) else value)
        record.is_v6 = unpack_address(binding.vip).version == 6
        if hop := self._hops.get(binding.backend):
            self._write_hop(number, hop)
        self._remember(number, binding)
        return number

    def _write_hop(self, number: int, hop: Hop) -> None:
        record = self._records[number].hop
        record.macs = type(record.macs).from_buffer_copy(hop.macs)
        record.ifindex, record.mtu, record.state = hop.ifindex, hop.mtu, hop.state

    def _remember(self, number: int, binding: Binding) -> None:
        self._known[binding], self._by_number[number] = number, binding
        self._rows.hold(binding.row)
        for address, role in self._roles_of(binding):
            self._roles.acquire(address, role)
        if binding.delivery == self._constants["DELIVERY_NAT"]:
            self.by_nat_backend[binding.backend].add(number)

    def _retire(self, number: int) -> None:
        del self._owners[number]
        self._retired[number] = time.monotonic()
        self._records[number].abandoned = bool(self._by_number[number].row)

    def _free(self, number: int) -> None:
        binding = self._by_number.pop(number)
        del self._known[binding], self._retired[number]
        self.array[number] = 0
        self.numbers.give_back(number)
        self._rows.release(binding.row)
        for address, role in self._roles_of(binding):
            self._roles.release(address, role)
        self.by_nat_backend[binding.backend].discard(number)
        if not self.by_nat_backend[binding.backend]:
            del self.by_nat_backend[binding.backend]
            self._hops.pop(binding.backend, None)

    def _roles_of(self, binding: Binding) -> list[tuple[bytes, int]]:
        role = "ROLE_LOCAL_BACKEND" if binding.source == NO_ADDRESS else "ROLE_NAT_BACKEND"
        roles = [(binding.backend, self._constants[role])]
        return [*roles, (binding.vip, self._constants["ROLE_VIP"])] if binding.row else roles
