"""The entries that we mean a map to hold, so that a change writes only what differs."""

from collections import Counter
from collections.abc import Mapping

from dispatcher.datapath.layouts import raw
from dispatcher.datapath.maps import Map, Maps
from dispatcher.model.errors import NoRoomError

Entries = Mapping[bytes, bytes]


class Ledger:
    """Several owners may want one entry. It goes when the last lets go of it."""

    def __init__(self, target: Map) -> None:
        self.map = target
        self._owners: Counter[bytes] = Counter()

    def require_room(self, entries: Entries) -> None:
        if len(self._owners) + len(entries.keys() - self._owners.keys()) > self.map.capacity:
            raise NoRoomError(f"the kernel's `{self.map.name}` holds {self.map.capacity:,} entries")

    def write(self, old: Entries, new: Entries) -> None:
        for key, value in new.items():
            if old.get(key) != value:
                self.map.put(key, value)
                self._owners[key] += key not in old

    def erase(self, old: Entries, new: Entries) -> None:
        for key in old.keys() - new.keys():
            self._owners[key] -= 1
            if not self._owners[key]:
                del self._owners[key]
                self.map.discard(key)

    def prune(self) -> None:
        """Remove what an earlier daemon left and nobody has asked for since."""
        for key in set(self.map.list_keys()) - self._owners.keys():
            self.map.discard(key)


class Roles:
    """What each address is to us, both exactly and in the filter that packets meet first."""

    def __init__(self, maps: Maps) -> None:
        self._exact = maps.roles
        self._filter = maps.role_filter.share()[0].roles
        self._owners: Counter[tuple[bytes, int]] = Counter()
        self._sharers: Counter[tuple[int, int]] = Counter()

    def acquire(self, address: bytes, role: int) -> None:
        if not self._owners[address, role]:
            self._exact.put(self._key(address, role), b"\1")
            self._sharers[_filter_index(address), role] += 1
            self._filter[_filter_index(address)] |= role
        self._owners[address, role] += 1

    def release(self, address: bytes, role: int) -> None:
        self._owners[address, role] -= 1
        if not self._owners[address, role]:
            del self._owners[address, role]
            self._sharers[_filter_index(address), role] -= 1
            self._remove(address, role)

    def prune(self) -> None:
        for key in map(self._exact.key.from_buffer_copy, self._exact.list_keys()):
            if (bytes(key.address), key.role) not in self._owners:
                self._remove(bytes(key.address), key.role)

    def _remove(self, address: bytes, role: int) -> None:
        self._exact.discard(self._key(address, role))
        if not self._sharers[_filter_index(address), role]:
            del self._sharers[_filter_index(address), role]
            self._filter[_filter_index(address)] &= ~role

    def _key(self, address: bytes, role: int) -> bytes:
        return bytes(self._exact.key(raw(address), role))


def _filter_index(address: bytes) -> int:
    return int.from_bytes(address[14:], "little")
