"""Learning how late a Service's load follows its sessions.

Averaging what load did after many starts cancels all else, and leaves a peak at the lag. Until a
peak stands out, starts are taken to show late and ends at once: the safe errors.
"""

import numpy as np

from dispatcher.placement.columns import Columns, Flags, Floats, Ints, column
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.history import SLOT, History

MAX_LAG = 15.0
_AGES = 64
"""The slots after a change for which load is watched."""
_ROWS_A_SLOT = 1024
_LEAST_EVENTS = 6
_LEAST_AGES = 16
_MEMORY = 500
"""Evidence fades over this many changes."""
_LARGEST_RISE = 0.1
"""So that one jump from another cause can't pass for a peak."""
_SIGNIFICANT = 7
"""In median deviations, which is 4.7 standard ones."""
_LEAST_PEAK = 0.005
_STARTS, _ENDS = range(2)


class Lags(Columns):
    """By Service, in seconds."""

    start = column(MAX_LAG)
    """Until a reading typically shows that a session has started."""
    end = column(0)
    settled = column(MAX_LAG)
    """Until it shows either in full."""

    # By kind of change and by age: how far load moved the expected way, over how many changes.
    response = column(0, 2, _AGES)
    events = column(0, 2, _AGES)

    _next_row = 0

    def learn(self, fleet: Fleet, history: History, rise: Floats) -> None:
        """`rise` is how much each row's load grew in the latest slot. A large fleet takes turns."""
        first = self._next_row if self._next_row < fleet.length else 0
        self._next_row = first + _ROWS_A_SLOT
        rows = slice(first, self._next_row)
        rise = rise[rows].clip(-_LARGEST_RISE, _LARGEST_RISE)
        services, member = np.unique(fleet.service[rows], return_inverse=True)
        patient = fleet.total(fleet.waits)[services] > 0

        for kind, changed in enumerate(history.changes(rows, _AGES)):
            age, row = np.divmod(np.flatnonzero(changed), len(rise) or 1)
            if not len(row):
                continue
            bins, shape = age * len(services) + member[row], (_AGES, len(services))
            events = np.bincount(bins, None, _AGES * len(services)).reshape(shape)
            moves = np.bincount(bins, rise[row], events.size).reshape(shape)
            kept = np.exp(-events / _MEMORY)
            events = self.events[kind][:, services] * kept + events
            response = self.response[kind][:, services] * kept + (-moves if kind else moves)
            self.events[kind][:, services], self.response[kind][:, services] = events, response
            if history.slot % 4 == kind or fleet.length > _ROWS_A_SLOT:
                self._read_peaks(kind, services, response, events, patient)

    def _read_peaks(
        self, kind: int, services: Ints, response: Floats, events: Floats, patient: Flags
    ) -> None:
        watched = events > _LEAST_EVENTS - 0.5
        mean = response / np.maximum(events, 1)
        height = (mean - _median(mean, watched)) * np.sqrt(events) * watched
        noise = _SIGNIFICANT * _median(abs(height), watched) + _LEAST_PEAK
        peak = height.max(0)
        # Where a wrong lag would let a crowd in, wait to see that no later peak follows.
        clear = (peak > noise) & (watched.sum(0) >= np.where(patient, _AGES, _LEAST_AGES))

        high = (height >= np.maximum(peak / 4, 0.8 * noise))[:, clear]
        risen = (height[:, clear] * high).cumsum(0)
        halfway = np.minimum((risen >= risen[-1] / 2).argmax(0) * SLOT, MAX_LAG)
        if kind == _ENDS:
            self.end[services[clear]] = halfway
        else:
            last = _AGES - high[::-1].argmax(0)
            # A debit that ends early lets a burst in, so err late.
            self.start[services[clear]] = np.minimum(halfway + SLOT / 2, MAX_LAG)
            self.settled[services[clear]] = np.minimum((last * 1.05 + 1) * SLOT, MAX_LAG)


def _median(values: Floats, among: Flags) -> Floats:
    """Of each column. Much quicker than `nanmedian` on small arrays."""
    ranked = np.sort(np.where(among, values, 1e9), axis=0)
    medians: Floats = ranked[among.sum(0) // 2, np.arange(values.shape[1])]
    return medians
