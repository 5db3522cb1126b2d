"""The last few seconds of each row's sessions."""

import numpy as np

from dispatcher.model.plan import Counts
from dispatcher.placement.columns import Columns, Flags, Floats, Ints, column

SLOT = 0.25
"""Seconds between two entries."""
_SLOTS = 80


class History(Columns):
    """Rings with an entry for each slot of time. Totals wrap, and their differences are right."""

    started = column(0, _SLOTS, dtype=np.int32)
    sessions = column(0, _SLOTS, dtype=np.int32)

    slot = -_SLOTS
    """The number of the latest."""

    def begin(self, rows: Ints, counts: Counts) -> None:
        """Take the sessions that new rows already have for old ones, which readings show."""
        self.started[:, rows] = counts.started[rows]
        self.sessions[:, rows] = counts.sessions[rows]

    def is_due(self, now: float) -> bool:
        return now // SLOT > self.slot

    def record(self, now: float, counts: Counts) -> None:
        slot, last = int(now // SLOT), self.slot
        for missed in range(max(last + 1, slot - _SLOTS), slot):
            self.started[missed % _SLOTS] = self.started[last % _SLOTS]
            self.sessions[missed % _SLOTS] = self.sessions[last % _SLOTS]
        self.started[slot % _SLOTS] = counts.started
        self.sessions[slot % _SLOTS] = counts.sessions
        self.slot = slot

    def since(self, when: Floats, rows: Ints, counts: Counts) -> tuple[Ints, Ints]:
        """How many sessions `rows` have started since `when`, and how many they had then."""
        age = np.clip(self.slot - (when / SLOT + 0.5).astype(np.intp), 0, _SLOTS - 1)
        entries = ((self.slot - np.arange(_SLOTS)) % _SLOTS * self.length)[age] + rows
        started = counts.started.astype(np.int32)[rows] - self.started.take(entries)
        return np.maximum(started, 0), self.sessions.take(entries)

    def changes(self, rows: slice, ages: int) -> tuple[Flags, Flags]:
        """By age in slots and by row: whether sessions started, and whether any ended."""
        entries = (self.slot - np.arange(ages + 1)) % _SLOTS
        started, sessions = self.started[entries, rows], self.sessions[entries, rows]
        starts = started[:-1] - started[1:]
        return starts > 0, starts > sessions[:-1] - sessions[1:]
