"""The kernel's record of each backend: its plan going in, and its counters coming out."""

from collections import Counter, deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.datapath.maps import Maps, number_key
from dispatcher.datapath.numbers import Numbers
from dispatcher.datapath.zones import FIXED_POINT, ZoneTable
from dispatcher.model.plan import UNLIMITED, Counts, Delivery, Plan
from dispatcher.model.policy import Policy, WhenFull

_PRESENT = ("sessions", "pending", "reserved", "sockets")
_RUNNING_TOTALS = ("started", "attempts", "accepted", "refused")
_RESERVATION_SECONDS = 15.0  # long enough to connect, and for the load to show


class Rows:
    """A row belongs to a backend for as long as a Service or a binding holds it."""

    def __init__(self, maps: Maps) -> None:
        self._traffic = maps.traffic
        self._zones = ZoneTable(maps)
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

    def acquire(self, identity: int, policy: Policy, delivery: Delivery) -> int:
        if identity not in self._rows:
            self._rows[identity] = self.numbers.take()
        row = self._rows[identity]
        record = self._records[row]
        record.identity = identity
        record.max_sessions = policy.max_sessions or UNLIMITED
        record.strict = policy.when_full is not WhenFull.SPREAD
        record.is_remote = delivery is Delivery.PEER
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
        """On every node of the pool."""
        return max(0, int(self._records[row].sessions + self._records[row].elsewhere))

    def sessions_held(self) -> int:
        """Those that this node translates."""
        records = self._array[1 : self.numbers.top]
        return int((records["sessions"] - records["sockets"])[~records["is_remote"]].sum())

    def identities(self) -> NDArray[np.uint64]:
        return self._array["identity"][: self.numbers.top]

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
        present = {name: records[name].astype(np.int64) for name in _PRESENT}
        return Counts(**present, **dict(zip(_RUNNING_TOTALS, totals.copy(), strict=True)))

    def publish(self, plan: Plan) -> None:
        records = self._array[: len(plan.usable)]
        if plan.elsewhere is not None:
            records["elsewhere"] = plan.elsewhere
        self._zones.publish(plan.zones, records)
        records["capacity"] = np.minimum(np.maximum(plan.capacity, 0), records["max_sessions"])
        records["tier"] = plan.tier
        records["merit"] = plan.merit * FIXED_POINT
        records["step"] = plan.step * FIXED_POINT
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
