"""Chores that come round less often than the tick."""


class Every:
    def __init__(self) -> None:
        self._due: dict[float, float] = {}

    def __call__(self, seconds: float, now: float) -> bool:
        """True once in each period. Periods of the same length are one chore."""
        if now < self._due.setdefault(seconds, now + seconds):
            return False
        self._due[seconds] = now + seconds
        return True
