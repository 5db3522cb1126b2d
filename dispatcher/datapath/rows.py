"""The kernel's record of each backend: its plan going in, and its counters coming out."""

import heapq
from collections import Counter, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.maps import Maps, number_key
from dispatcher.model.errors import NoRoomError
from dispatcher.model.plan import UNLIMITED, Counts, Plan
from dispatcher.model.policy import Policy, WhenFull

_FIXED_POINT = 1 << 16
_RUNNING_TOTALS = ("started", "attempts", "accepted", "refused")
_RESERVATION_SECONDS = 15.0  # long enough to connect, and for the load to show


class Numbers:
    """Hands out the lowest free number, so that arrays stay short. 0 is never used."""

    def __init__(self, taken: list[int], limit: int, what: str) -> None:
        self.top = max(taken, default=0) + 1
        self._free = sorted(set(range(1, self.top)) - set(taken))
        self._limit, self._what = limit, what

    def require(self, count: int) -> None:
        if count > len(self._free) + self._limit - self.top:
            raise NoRoomError(f"a node holds at most {self._limit - 1:,} {self._what}")

    def take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        self.top += 1
        return self.top - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)


class Rows:
    """A row belongs to a backend for as long as a Service or a binding holds it."""

    def __init__(self, maps: Maps) -> None:
        self._traffic = maps.traffic
        self._records = maps.backends.share()
        self._array = maps.backends.as_numpy(self._records)
        identities = self._array["identity"]
        self._rows = {int(identities[row]): row for row in np.flatnonzero(identities).tolist()}
        self.numbers = Numbers(list(self._rows.values()), len(identities), "backends")
        self._holders: Counter[int] = Counter()
        self._totals = np.zeros((len(_RUNNING_TOTALS), len(identities)), np.int64)
        self._reservations: deque[tuple[float, int, int]] = deque()
        self._array["reserved"] = 0
        self._array["max_sessions"][0] = UNLIMITED

    def find(self, identity: int) -> int | None:
        return self._rows.get(identity)

    def acquire(self, identity: int, policy: Policy) -> int:
        if identity not in self._rows:
            self._rows[identity] = self.numbers.take()
        row = self._rows[identity]
        record = self._records[row]
        record.identity = identity
        record.max_sessions = policy.max_sessions or UNLIMITED
        record.strict = policy.when_full is not WhenFull.SPREAD
        self.hold(row)
        return row

    def hold(self, row: int) -> None:
        self._holders[row] += 1

    def release(self, row: int) -> None:
        self._holders[row] -= 1
        if row and not self._holders[row]:
            self._free(row)

    def prune(self) -> None:
        for row in [row for row in self._rows.values() if not self._holders[row]]:
            self._free(row)

    def sessions(self, row: int) -> int:
        return int(self._records[row].sessions)

    def reserve(self, row: int, now: float) -> None:
        self._records[row].reserved += 1
        self._reservations.append((now + _RESERVATION_SECONDS, row, self._records[row].identity))

    def expire_reservations(self, now: float) -> None:
        while self._reservations and self._reservations[0][0] <= now:
            _, row, identity = self._reservations.popleft()
            record = self._records[row]
            if record.identity == identity and record.reserved:
                record.reserved -= 1

    def counts(self) -> Counts:
        records = self._array[: self.numbers.top].copy()
        totals = self._totals[:, : len(records)]
        for total, name in zip(totals, _RUNNING_TOTALS, strict=True):
            total += records[name] - total.astype(np.uint32)  # the kernel's wrap at 32 bits
        now = (records[name].astype(np.int64) for name in ("sessions", "pending", "reserved"))
        return Counts(*now, *totals.copy())

    def publish(self, plan: Plan) -> None:
        records = self._array[: len(plan.usable)]
        records["capacity"] = np.minimum(np.maximum(plan.capacity, 0), records["max_sessions"])
        records["tier"] = plan.tier
        records["merit"] = plan.merit * _FIXED_POINT
        records["step"] = plan.step * _FIXED_POINT
        records["usable"] = plan.usable

    def traffic(self) -> NDArray[Any]:
        """Running totals by row, then [requests, replies], then [packets, bytes]."""
        _, values = self._traffic.read(self.numbers.top)
        totals: NDArray[Any] = values.view(np.uint64).reshape(len(values), -1, 2, 2).sum(axis=1)
        return totals

    def _free(self, row: int) -> None:
        del self._holders[row], self._rows[self._records[row].identity]
        self._array[row] = self._totals[:, row] = 0
        self._traffic.put(number_key(row), bytes(self._traffic.value()))
        self.numbers.give_back(row)
