"""What is known from one meter, and which backends listen to it."""

from dispatcher.load.meter import Attempt, Key, Meter, Reading
from dispatcher.load.table import MISSING, NOTHING, Table
from dispatcher.model.load import Gauge

MAX_PROBLEMS = 8
_GAUGES = tuple(Gauge)


class Feed:
    __slots__ = ("_known", "_missing", "_problems", "_table", "cells", "lead", "meter", "rows")

    def __init__(self, meter: Meter, table: "Table[Feed]") -> None:
        self.meter = meter
        self.rows: set[int] = set()
        self.cells: dict[Key, int] = {}
        self.lead: Meter | None = None
        self._table = table
        self._known: tuple[Key, ...] = ()
        self._missing: tuple[Key, ...] = meter.promises
        self._problems: tuple[str, ...] = ("no reading yet",) if meter.promises else ()

    def keep(self, key: Key) -> int:
        """The key's cell. Of the application's metrics, only those asked for here are kept."""
        if key not in self.cells:
            self.cells[key] = self._table.allocate(self)
        return self.cells[key]

    def known(self) -> dict[Key, int]:
        return {key: self.cells[key] for key in self._known}

    def missing(self) -> dict[Key, int]:
        """What it should be giving, and is not."""
        return {key: self.cells.get(key, MISSING) for key in self._missing}

    def problems(self) -> list[str]:
        problems = list(self._problems)
        if self._missing and not problems:
            names = sorted(key if isinstance(key, str) else key.label for key in self._missing)
            problems = [f"the last reading of {', '.join(names)} is stale"]
        return [f"{self.meter.name}: {problem}" for problem in problems]

    def accept(self, attempt: Attempt, *, merge: bool = False) -> bool:
        """Store an outcome. True if that changes which values there are.

        With `merge`, the values that it does not mention stay as they were.
        """
        reading = attempt.outcome
        if isinstance(reading, str):
            reading = Reading(problems=[reading], refused={*self._known, *self._missing})
        expires = attempt.taken + max(attempt.lasts, reading.lasts)
        known = tuple(filter(self._is_wanted, reading.values))
        missing = tuple(filter(self._is_wanted, reading.refused))
        for key in known:
            value = reading.values[key]
            self._table.write(self.keep(key), value, taken=attempt.taken, expires=expires)
        if merge:
            mentioned = known + missing
            known += tuple(key for key in self._known if key not in mentioned)
            missing += tuple(key for key in self._missing if key not in mentioned)
        self._problems = tuple(reading.problems[:MAX_PROBLEMS])
        if (lead := reading.leads_to) and (not self.lead or lead.identity != self.lead.identity):
            self.lead = lead

        if (known, missing) == (self._known, self._missing):
            return False
        for key in self._known:
            if key not in known:
                self._table.clear(self.cells[key])
        self._known, self._missing = known, missing
        return True

    def _is_wanted(self, key: Key) -> bool:
        return key in self.cells or isinstance(key, Gauge)

    def expire(self, cell: int) -> None:
        self._table.clear(cell)
        self._missing += tuple(key for key in self._known if self.cells[key] == cell)
        self._known = tuple(key for key in self._known if self.cells[key] != cell)
        self._problems = ()

    def close(self) -> None:
        for cell in self.cells.values():
            self._table.release(cell)


def choose_cells(feeds: list[Feed], target: str | None) -> list[int]:
    """For each gauge, the first feed that knows it; failing that, the first that should."""
    cells: dict[Key, int] = {}
    for feed in reversed(feeds):
        cells |= feed.missing()
    for feed in reversed(feeds):
        cells |= feed.known()
    if target:
        cells[Gauge.TARGET] = cells.get(target, MISSING)
    return [cells.get(gauge, NOTHING) for gauge in _GAUGES]
