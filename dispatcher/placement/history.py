"""The last few seconds of each row, and how late its Service's load follows its sessions."""

import numpy as np

from dispatcher.model.plan import Counts
from dispatcher.placement.columns import Columns, Floats, Ints, column

SLOT = 0.25
"""Seconds between two entries."""
MAX_LAG = 15.0
_SLOTS = 80
_RESPONSE_SLOTS = 64


class History(Columns):
    """Rings with an entry for each slot of time. Totals wrap, and their differences are right."""

    started = column(0, _SLOTS, dtype=np.int32)
    sessions = column(0, _SLOTS, dtype=np.int32)
    work = column(0, _SLOTS, dtype=np.float16)
    """How much the row's load rose since the slot before."""

    slot: int | None = None

    def begin(self, rows: Ints, counts: Counts) -> None:
        """Take the sessions that new rows already have for old ones, which readings show."""
        self.started[:, rows] = counts.started[rows]
        self.sessions[:, rows] = counts.sessions[rows]

    def is_due(self, now: float) -> bool:
        return self.slot is None or now // SLOT > self.slot

    def record(self, now: float, counts: Counts, rise: Floats) -> None:
        slot = int(now // SLOT)
        last = slot - 1 if self.slot is None else self.slot
        for missed in range(max(last + 1, slot - _SLOTS), slot):
            self.started[missed % _SLOTS] = self.started[last % _SLOTS]
            self.sessions[missed % _SLOTS] = self.sessions[last % _SLOTS]
            self.work[missed % _SLOTS] = 0
        self.started[slot % _SLOTS] = counts.started
        self.sessions[slot % _SLOTS] = counts.sessions
        self.work[slot % _SLOTS] = rise
        self.slot = slot

    def since(self, when: Floats, rows: Ints, counts: Counts) -> tuple[Ints, Ints]:
        """How many sessions `rows` have started since `when`, and how many they had then."""
        assert self.slot is not None
        age = np.clip(self.slot - (when / SLOT + 0.5).astype(np.intp), 0, _SLOTS - 1)
        entries = ((self.slot - np.arange(_SLOTS)) % _SLOTS * self.length)[age] + rows
        started = counts.started.astype(np.int32)[rows] - self.started.take(entries)
        return started, self.sessions.take(entries)

    def changes(self) -> tuple[Ints, Ints]:
        """The starts and ends of the latest slot whose whole response is on record."""
        after, before = self._ring(-_RESPONSE_SLOTS + 1), self._ring(-_RESPONSE_SLOTS)
        starts = self.started[after] - self.started[before]
        return starts, starts - (self.sessions[after] - self.sessions[before])

    def responses(self, rows: Ints) -> Floats:
        """How the load of `rows` moved in each slot from those changes on."""
        return self.work[:, rows][self._ring(np.arange(-_RESPONSE_SLOTS, 0) + 1)].astype(np.float32)

    def _ring(self, offset: Ints | int) -> Ints:
        assert self.slot is not None
        return np.remainder(self.slot + offset, _SLOTS, dtype=np.intp)


class Lags(Columns):
    """By Service: the seconds until a reading shows that a session has started, or has ended.

    Averaging what load did after many starts cancels all else, and leaves a peak at the lag.
    Until a peak stands out, starts are taken to show late and ends at once: the safe errors.
    """

    start = column(MAX_LAG)
    end = column(0)
    response = column(0, 2, _RESPONSE_SLOTS)
    events = column(0, 2)

    _ROWS_A_SLOT = 128
    _LEAST_EVENTS = 8
    _MEMORY = 500
    _LARGEST_RISE = 0.1  # so that one jump from another cause can't pass for a peak
    _SIGNIFICANT = 7  # median deviations, which is 4.7 standard ones

    def learn(self, history: History, service: Ints) -> None:
        for kind, changes in enumerate(history.changes()):
            rows = np.flatnonzero(changes > 0)
            if not len(rows):
                continue
            stride = len(rows) // self._ROWS_A_SLOT + 1
            rows = rows[(history.slot or 0) % stride :: stride]
            services, member = np.unique(service[rows], return_inverse=True)
            belongs = (member[:, None] == np.arange(len(services))).astype(np.float32)
            rises = history.responses(rows).clip(-self._LARGEST_RISE, self._LARGEST_RISE)
            events = belongs.sum(0)
            kept = np.exp(-events / self._MEMORY)
            response = self.response[kind][:, services] * kept + rises @ belongs
            self.response[kind][:, services] = response
            self.events[kind, services] += events
            self._read_peaks(kind, services, -response if kind else response)

    def _read_peaks(self, kind: int, services: Ints, response: Floats) -> None:
        middle = _RESPONSE_SLOTS // 2
        response = response - np.sort(response, axis=0)[middle]
        noise = self._SIGNIFICANT * np.sort(abs(response), axis=0)[middle] + 0.02
        peak = response.max(0)
        clear = (peak > noise) & (self.events[kind, services] >= self._LEAST_EVENTS)
        high = response >= np.maximum(peak / 3, 0.8 * noise)
        if kind:
            self.end[services[clear]] = high.argmax(0)[clear] * SLOT
        else:
            last = _RESPONSE_SLOTS - high[::-1].argmax(0)
            self.start[services[clear]] = np.minimum(last[clear] * SLOT * 1.1, MAX_LAG)
