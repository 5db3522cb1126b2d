"""When recurring work comes round."""

import asyncio
import time


async def next_beat(seconds: float) -> float:
    """On the clock's own beat, so that all who wait for it share one wake-up. Returns the time."""
    await asyncio.sleep(seconds - time.monotonic() % seconds)
    return time.monotonic()


class Every:
    def __init__(self) -> None:
        self._due: dict[float, float] = {}

    def __call__(self, seconds: float, now: float) -> bool:
        """True once in each period. Periods of the same length are one chore."""
        if now < self._due.setdefault(seconds, now + seconds):
            return False
        self._due[seconds] = now + seconds
        return True
