"""Noticing that the wall clock was set. Nothing that steers traffic goes by it."""

import time

_LEAST_STEP = 5.0
_REPORTED_FOR = 600.0


class WallClock:
    def __init__(self) -> None:
        self._offset = _offset()
        self._step, self._reported_until = 0.0, 0.0

    def has_stepped(self) -> bool:
        """Since the last call."""
        former, self._offset = self._offset, _offset()
        if abs(self._offset - former) < _LEAST_STEP:
            return False
        self._step, self._reported_until = self._offset - former, time.monotonic() + _REPORTED_FOR
        return True

    @property
    def problem(self) -> str | None:
        if time.monotonic() >= self._reported_until:
            return None
        return f"was stepped by {self._step:+,.0f} s, so times in the log and the history jump"


def _offset() -> float:
    return time.time() - time.monotonic()
