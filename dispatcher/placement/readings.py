"""The latest reading of each cell, and how many sessions it reflects."""

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts
from dispatcher.placement.columns import GAUGES, IS_MEMORY, Columns, Floats, Ints, column
from dispatcher.placement.history import History

_HIGHEST = 16.0
_DEEPEST_DIP = 9
"""In jitters, which is six standard deviations. A reading that falls further has really fallen."""
_IS_WORK = (~IS_MEMORY[:, 0]).astype(np.float32)


class Readings(Columns):
    usage = column(0, GAUGES)
    """Kept while the source is silent."""
    live = column(False, GAUGES, dtype=bool)
    missing = column(False, GAUGES, dtype=bool)
    """Should be there, and is not."""
    taken = column(-np.inf, GAUGES, dtype=np.float64)
    silence = column(0, GAUGES)
    """Seconds for which it has been missing."""
    shown = column(0, GAUGES)
    """The sessions whose load is in the reading."""
    peak = column(0, GAUGES)
    """The top of the reading's noise, so that a chance dip admits nobody."""
    jitter = column(0, GAUGES)
    """How far the reading typically moves by itself."""
    work = column(0)

    def update(self, loads: Loads, elapsed: float) -> None:
        usage = np.ascontiguousarray(loads.usage[:, :GAUGES].T)
        self.live = usage >= 0
        self.missing = loads.expected[:, :GAUGES].T & ~self.live
        self.silence = (self.silence + np.float32(elapsed)) * self.missing
        usage = np.where(self.live, np.minimum(usage, _HIGHEST), self.usage)

        # Follows the median move, and so ignores the rare large ones that sessions cause.
        moved = abs(usage - self.usage)
        pace = (self.jitter + np.float32(0.002)) * np.float32(min(elapsed, 0.5))
        self.jitter += np.sign(moved - self.jitter) * pace * (moved > 0) * np.float32(0.5)
        self.jitter = abs(self.jitter)
        sunk = self.peak - self.jitter * np.float32(elapsed / 2)
        self.peak = np.minimum(np.maximum(sunk, usage), usage + _DEEPEST_DIP * self.jitter)
        self.usage = usage

    def rise(self) -> Floats:
        """How much each row's processors have gained in load since the last call."""
        before, self.work = self.work, np.einsum("g,gr->r", _IS_WORK, self.usage)
        rise: Floats = self.work - before
        return rise

    def match(
        self, loads: Loads, counts: Counts, history: History, start_lag: Floats, end_lag: Floats
    ) -> None:
        """Work out which sessions each new reading reflects."""
        taken = loads.taken[:, :GAUGES].T
        cells: Ints = np.flatnonzero(self.live & (taken != self.taken))
        if not len(cells):
            return
        rows = cells - cells // self.length * self.length
        when = taken.take(cells)
        sessions = counts.sessions.astype(np.int32)[rows]
        starts, _ = history.since(when - start_lag[rows], rows, counts)
        later_starts, before = history.since(when - end_lag[rows], rows, counts)
        # Sessions that both began and ended in the gap are neither debited nor credited.
        debit = np.minimum(starts, sessions)
        credit = np.minimum(later_starts + before - sessions, before)
        self.taken.reshape(-1)[cells] = when
        self.shown.reshape(-1)[cells] = sessions - debit + credit

    def doubt(self, counts: Counts, history: History, settled: Floats) -> Floats:
        """By row: the starts and ends that some reading may show only in part."""
        oldest = np.where(self.live, self.taken, np.inf).min(0)
        when = np.nan_to_num(oldest, posinf=0) - settled
        starts, before = history.since(when, np.arange(self.length), counts)
        ends = starts + before - counts.sessions
        # However many came and went, a reading can be wrong by only about those open at one time.
        return np.minimum(starts + ends, before + counts.sessions + 1).astype(np.float32)
