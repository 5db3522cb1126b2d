"""Reads local meters in threads, because a driver can block a call for ever."""

import threading
import time
from typing import Protocol

from dispatcher.load.meter import Attempt, Deliver, Meter, Reading, cause

# The part of a core that one lane may use. Past that, it reads its meters less often.
SHARE_PER_METER = 0.0001
MIN_SHARE, MAX_SHARE = 0.01, 0.06

GRACE = 2.0  # how late a reading may be, on top of two turns of its lane


class LocalMeter(Meter, Protocol):
    @property
    def lane(self) -> str:
        """Meters of one lane share a thread, so one that hangs stops no other lane."""

    @property
    def period(self) -> float: ...

    def read(self, now: float) -> Reading: ...


class Lane:
    """A thread that reads some meters in turn, and ends when it has none."""

    def __init__(self, name: str, deliver: Deliver) -> None:
        self._name, self._deliver = name, deliver
        self._meters: dict[LocalMeter, None] = {}
        self._changed = threading.Condition()
        self._running = False

    def add(self, meter: LocalMeter) -> None:
        with self._changed:
            self._meters[meter] = None
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name=f"load: {self._name}", daemon=True).start()

    def remove(self, meter: LocalMeter) -> None:
        with self._changed:
            del self._meters[meter]
            if not self._meters:
                self._changed.notify()

    def _run(self) -> None:
        cost = 0.0  # of one reading, in CPU seconds
        while meters := self._next_turn():
            share = min(max(SHARE_PER_METER * len(meters), MIN_SHARE), MAX_SHARE)
            period = max(meters[0].period, len(meters) * cost / share)
            started, spent = time.monotonic(), time.thread_time()
            for meter in meters:
                self._read(meter, lasts=2 * period + GRACE)
            # Follow the cost slowly, so that one dear turn does not delay the next.
            latest = (time.thread_time() - spent) / len(meters)
            cost += (latest - cost) * min(period / 2, 1)
            with self._changed:
                rest = started + period - time.monotonic()
                if self._meters:
                    self._changed.wait(max(rest, period / 2))

    def _next_turn(self) -> list[LocalMeter]:
        with self._changed:
            self._running = bool(self._meters)
            return list(self._meters)

    def _read(self, meter: LocalMeter, *, lasts: float) -> None:
        now = time.monotonic()
        outcome: Reading | str
        try:
            outcome = meter.read(now)
        except Exception as error:  # whatever a driver does, the other meters go on
            outcome = cause(error)
        self._deliver(meter, Attempt(outcome, now, lasts))
