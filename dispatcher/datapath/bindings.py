"""Bindings: the ways from a VIP to a backend. One that is no longer wanted outlives its flows."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.layouts import unpack_address
from dispatcher.datapath.ledger import Roles
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.numbers import Numbers
from dispatcher.datapath.rows import Rows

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
    own_mac: bytes = bytes(6)


class NextHops:
    """The bindings that send packets to each address, and how they get there."""

    def __init__(self, records: Any) -> None:
        self._records = records
        self._hops: dict[bytes, Hop] = {}
        self.numbers: dict[bytes, set[int]] = {}

    def add(self, address: bytes, number: int) -> None:
        self.numbers.setdefault(address, set()).add(number)
        if hop := self._hops.get(address):
            self._write(number, hop)

    def discard(self, address: bytes, number: int) -> None:
        self.numbers[address].discard(number)
        if not self.numbers[address]:
            del self.numbers[address]

    def set_hop(self, address: bytes, hop: Hop) -> None:
        if self._hops.get(address) != hop:
            self._hops[address] = hop
            for number in self.numbers.get(address, ()):
                self._write(number, hop)

    def forget_hop(self, address: bytes) -> None:
        self._hops.pop(address, None)

    def _write(self, number: int, hop: Hop) -> None:
        record = self._records[number].hop
        # Packets read this as we write. An unresolved hop has no MACs, and blanking the old
        # ones would send packets nowhere until the state had followed.
        if any(hop.macs):
            record.macs[:] = type(record.macs).from_buffer_copy(hop.macs)
        record.ifindex, record.mtu, record.state = hop.ifindex, hop.mtu, hop.state
        record.own_mac = int.from_bytes(hop.own_mac[2:], "little")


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
        self._dead_peers: frozenset[bytes] = frozenset()
        self.nat, self.peer = (NextHops(self._records) for _ in range(2))
        self._hops = {
            maps.constants["DELIVERY_NAT"]: self.nat,
            maps.constants["DELIVERY_PEER"]: self.peer,
        }
        for number in np.flatnonzero(self.array["protocol"]).tolist():
            fields = (getattr(self._records[number], name) for name in Binding._fields)
            values = (each if isinstance(each, int) else bytes(each) for each in fields)
            self._remember(number, Binding._make(values))
        self.numbers = Numbers(
            list(self._by_number), len(self.array), "pairs of a backend and a VIP's port"
        )

    def __getitem__(self, number: int) -> Binding | None:
        return self._by_number.get(number)

    def held_here(self) -> NDArray[np.bool_]:
        """Marks those whose sessions this node translates."""
        ours = [self._constants["DELIVERY_LOCAL"], self._constants["DELIVERY_NAT"]]
        return np.isin(self.array["delivery"], ours)

    def require_room(self, wanted: Iterable[Binding]) -> None:
        self.numbers.require(sum(binding not in self._known for binding in wanted))

    def acquire(self, binding: Binding) -> int:
        number = self._known.get(binding) or self._create(binding)
        self._owners[number] += 1
        self._retired.pop(number, None)
        self._judge(number)
        return number

    def borrow(self, binding: Binding) -> int:
        """A binding that lasts only as long as it has flows."""
        number = self.acquire(binding)
        self.release(number)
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
        rows = np.flatnonzero(failed[1:] != self._failed[1 : len(failed)]) + 1
        self._failed[rows] = failed[rows]
        for number in np.flatnonzero(np.isin(self.array["row"][: self.numbers.top], rows)).tolist():
            self._judge(number)

    def set_dead_peers(self, addresses: frozenset[bytes]) -> None:
        changed, self._dead_peers = addresses ^ self._dead_peers, addresses
        for address in changed:
            for number in self.peer.numbers.get(address, ()):
                self._judge(number)

    def collect(self, now: float) -> None:
        for number, since in list(self._retired.items()):
            if now - since > _GRACE_SECONDS and not self._records[number].flows:
                self._free(number)

    def _create(self, binding: Binding) -> int:
        number = self.numbers.take()
        record = self._records[number]
        for name, value in zip(Binding._fields, binding, strict=True):
            if isinstance(value, bytes):
                getattr(record, name)[:] = value  # ctypes would keep an assigned array for good
            else:
                setattr(record, name, value)
        record.is_v6 = unpack_address(binding.vip).version == 6
        self._remember(number, binding)
        return number

    def _judge(self, number: int) -> None:
        """Say whether the binding's UDP flows should be placed afresh."""
        binding = self._by_number[number]
        is_lost = binding.row and (self._failed[binding.row] or number in self._retired)
        verdict = "ABANDONED"
        if binding.delivery == self._constants["DELIVERY_PEER"]:
            if binding.backend in self._dead_peers:
                is_lost = True
            else:
                verdict = "ABANDONED_UNLESS_VOUCHED"
        self._records[number].abandoned = self._constants[verdict] if is_lost else 0

    def _remember(self, number: int, binding: Binding) -> None:
        self._known[binding], self._by_number[number] = number, binding
        self._rows.hold(binding.row)
        for address, role in self._roles_of(binding):
            self._roles.acquire(address, role)
        if hops := self._hops.get(binding.delivery):
            hops.add(binding.backend, number)

    def _retire(self, number: int) -> None:
        del self._owners[number]
        self._retired[number] = time.monotonic()
        self._judge(number)

    def _free(self, number: int) -> None:
        binding = self._by_number.pop(number)
        del self._known[binding], self._retired[number]
        self.array[number] = 0
        self.numbers.give_back(number)
        self._rows.release(binding.row)
        for address, role in self._roles_of(binding):
            self._roles.release(address, role)
        if hops := self._hops.get(binding.delivery):
            hops.discard(binding.backend, number)

    def _roles_of(self, binding: Binding) -> list[tuple[bytes, int]]:
        roles = [(binding.vip, "ROLE_VIP")] if binding.service else []
        if binding.delivery != self._constants["DELIVERY_PEER"]:
            is_local = binding.source == NO_ADDRESS
            roles.append(
                (binding.backend, "ROLE_LOCAL_BACKEND" if is_local else "ROLE_NAT_BACKEND")
            )
        return [(address, self._constants[role]) for address, role in roles]
