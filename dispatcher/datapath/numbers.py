"""Indexes into the kernel's arrays."""

import heapq

from dispatcher.model.errors import NoRoomError


class Numbers:
    """Hands out the lowest free number, so that arrays stay short. 0 is never used."""

    def __init__(self, taken: list[int], limit: int, what: str) -> None:
        self.top = max(taken, default=0) + 1
        self._free = sorted(set(range(1, self.top)) - set(taken))
        self._limit, self._what = limit, what

    @property
    def left(self) -> int:
        return len(self._free) + self._limit - self.top

    def require(self, count: int) -> None:
        if count > self.left:
            raise NoRoomError(f"a node holds at most {self._limit - 1:,} {self._what}")

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.top += 1
        return self.top - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)
