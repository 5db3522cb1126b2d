"""Turns running totals into rates."""

from collections.abc import Sequence

# Two CFS periods, or twenty scheduler ticks. Over less, a steady load reads as noise.
WINDOW = 0.2


class Rates:
    """How fast some counters rose over the last `window` seconds."""

    __slots__ = ("_history", "window")

    def __init__(self, window: float = WINDOW) -> None:
        self.window = window
        self._history: list[tuple[float, Sequence[float]]] = []

    def update(self, now: float, totals: Sequence[float]) -> list[float] | None:
        """None until a whole window has passed, and again after a counter is reset."""
        history = self._history
        history.append((now, totals))
        old_enough = now - self.window * 0.9  # readings are never exactly on time
        while len(history) > 1 and history[1][0] <= old_enough:
            del history[0]
        then, before = history[0]
        if then > old_enough:
            return None
        rates = [(new - old) / (now - then) for new, old in zip(totals, before, strict=True)]
        if min(rates) < 0:
            del history[:-1]
            return None
        return rates
