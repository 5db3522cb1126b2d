"""What is known from one meter, and which backends listen to it."""

from dispatcher.load.meter import Delivery, Key, Meter, Reading
from dispatcher.load.table import MISSING, NOTHING, Table
from dispatcher.model.load import Gauge

MAX_PROBLEMS = 8
_GAUGES = tuple(Gauge)


class Feed:
    __slots__ = ("_known", "_problems", "_promised", "_table", "cells", "lead", "meter", "rows")

    def __init__(self, meter: Meter, table: "Table[Feed]") -> None:
        self.meter = meter
        self.rows: set[int] = set()
        self.cells: dict[Key, int] = {}
        self.lead: Meter | None = None
        self._table = table
        self._known: tuple[Key, ...] = ()
        self._promised: tuple[Key, ...] = meter.promises
        self._problems: tuple[str, ...] = ("no reading yet",) if meter.promises else ()

    def keep(self, key: Key) -> int:
        """The key's cell. Of the application's metrics, only those asked for here are kept."""
        if key not in self.cells:
            self.cells[key] = self._table.allocate(self)
        return self.cells[key]

    def known(self) -> dict[Key, int]:
        return {key: self.cells[key] for key in self._known}

    def expected(self) -> dict[Key, int]:
        return dict.fromkeys(self._promised, MISSING) | self.cells

    def problems(self) -> list[str]:
        return [f"{self.meter.name}: {problem}" for problem in self._problems]

    def accept(self, delivery: Delivery, *, merge: bool = False) -> bool:
        """Store an outcome. True if that changes which values there are."""
        before = self._known, self._promised, self.lead
        reading = delivery.outcome
        if isinstance(reading, str):
            reading = Reading(problems=[reading], refused=set(self._promised))
        expires = delivery.taken + max(delivery.lasts, reading.lasts)
        known = []
        for key, value in reading.values.items():
            if key in self.cells or isinstance(key, Gauge):
                self._table.write(self.keep(key), value, taken=delivery.taken, expires=expires)
                known.append(key)
        for key in self._known:
            if key not in reading.values:
                if merge and key not in reading.refused:
                    known.append(key)
                else:
                    self._table.clear(self.cells[key])
        self._known = tuple(known)
        self._promised = tuple(reading.refused)
        self._problems = tuple(reading.problems[:MAX_PROBLEMS])
        if (lead := reading.leads_to) and (not self.lead or lead.identity != self.lead.identity):
            self.lead = lead
        return before != (self._known, self._promised, self.lead)

    def expire(self, cell: int) -> None:
        self._table.clear(cell)
        self._known = tuple(key for key in self._known if self.cells[key] != cell)
        self._problems = ("the last reading is stale",)

    def close(self) -> None:
        for cell in self.cells.values():
            self._table.release(cell)


def choose_cells(feeds: list[Feed], target: str | None) -> list[int]:
    """For each gauge, the first feed that knows it; failing that, the first that should."""
    cells: dict[Key, int] = {}
    for feed in reversed(feeds):
        cells |= feed.expected()
    for feed in reversed(feeds):
        cells |= feed.known()
    if target:
        cells[Gauge.TARGET] = cells.get(target, MISSING)
    return [cells.get(gauge, NOTHING) for gauge in _GAUGES]
