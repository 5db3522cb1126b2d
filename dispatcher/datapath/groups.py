"""Each group's members and Maglev table, stored in pages so that memory follows their size."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.maps import Maps, number_key
from dispatcher.model.errors import NoRoomError
from dispatcher.model.policy import Algorithm, Policy

_METHODS = {
    Algorithm.BALANCE: "METHOD_BEST_DRAW",
    Algorithm.SQUEEZE: "METHOD_COMPARE",
    Algorithm.LEAST_SESSIONS: "METHOD_COMPARE",
    Algorithm.ROUND_ROBIN: "METHOD_TURN",
    Algorithm.HASH: "METHOD_HASH",
    Algorithm.RANDOM: "METHOD_RANDOM",
}


class Groups:
    def __init__(self, maps: Maps) -> None:
        self._groups, self._tables, self._pages = maps.groups, maps.tables, maps.pages
        self._constants = maps.constants
        self._members, self._a, self._b = (
            maps.constants[f"BANK_{n}"] for n in ("MEMBERS", "A", "B")
        )
        self._page_rows = ctypes.sizeof(self._pages.value) // 2
        self._written: dict[int, tuple[Sequence[int], bytes]] = {}
        self._only_a_shortcut: set[int] = set()
        self._table_pages: Counter[int] = Counter()
        self._all_table_pages = 0

    def require_room(self, groups: Iterable[int]) -> None:
        if (
            len(self._written) + sum(each not in self._written for each in groups)
            > self._groups.capacity
        ):
            raise NoRoomError(
                f"a node's rules make at most {self._groups.capacity:,} groups of backends"
            )

    def put(self, group: int, rows: Sequence[int], policy: Policy, *, compares_all: bool) -> None:
        """With `compares_all`, the first page of members that has room does not end the search."""
        method = self._constants[_METHODS[policy.algorithm]]
        when_full = self._constants[f"WHEN_FULL_{policy.when_full.name}"]
        record = bytes(self._groups.value(len(rows), method, when_full, compares_all))
        if self._written.get(group) == (rows, record):
            return
        if policy.algorithm is not Algorithm.HASH:  # comparing members is right meanwhile
            self._tables.discard(number_key(group, 8))
        pages = self._write_pages(group, self._members, np.array(rows, np.uint16))
        self._groups.put(number_key(group, 8), record)
        self._erase_pages(group, self._members, pages)
        self._written[group] = rows, record
        self._only_a_shortcut.discard(group)
        if policy.algorithm is Algorithm.BALANCE:
            self._only_a_shortcut.add(group)

    def put_table(self, group: int, slots: NDArray[np.uint16]) -> None:
        """Once tables have filled their part of the map, a group has its members compared."""
        wanted = 2 * -(-len(slots) // self._page_rows) - self._table_pages[group]
        part = 0.25 if group in self._only_a_shortcut else 0.75
        if group not in self._written or (
            wanted > 0 and self._all_table_pages + wanted > part * self._pages.capacity
        ):
            return
        self._table_pages[group] += max(wanted, 0)
        self._all_table_pages += max(wanted, 0)
        current = self._tables.get(number_key(group, 8)) or self._tables.value()
        bank = self._b if current.bank == self._a else self._a
        self._erase_pages(group, bank, self._write_pages(group, bank, slots))
        table = self._tables.value(len(slots), bank, current.turn)
        self._tables.put(number_key(group, 8), bytes(table))

    def remove(self, group: int) -> None:
        self._written.pop(group, None)
        self._only_a_shortcut.discard(group)
        self._all_table_pages -= self._table_pages.pop(group, 0)
        self._groups.discard(number_key(group, 8))
        self._tables.discard(number_key(group, 8))
        for bank in (self._members, self._a, self._b):
            self._erase_pages(group, bank, 0)

    def prune(self) -> None:
        for group in set(self._groups.read()[0].tolist()) - self._written.keys():
            self.remove(group)

    def _write_pages(self, group: int, bank: int, rows: NDArray[np.uint16]) -> int:
        count = -(-len(rows) // self._page_rows)
        if count:
            keys = np.empty(count, self._pages.key)
            keys["group"], keys["bank"], keys["page"] = group, bank, np.arange(count)
            pages = np.zeros(count * self._page_rows, np.uint16)
            pages[: len(rows)] = rows
            self._pages.put_many(keys, pages)
        return count

    def _erase_pages(self, group: int, bank: int, first: int) -> None:
        for page in itertools.count(first):
            if not self._pages.discard(bytes(self._pages.key(group, bank, page))):
                return
