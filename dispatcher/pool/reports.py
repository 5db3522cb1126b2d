"""What this node tells its peers of its backends, and how often."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import Counts, Plan
from dispatcher.pool.messages import Report
from dispatcher.pool.rows import Rows

BACKEND: np.dtype[Any] = np.dtype(
    [
        ("identity", "<u8"),
        ("sessions", "<i4"),
        ("capacity", "<i4"),
        ("merit", "<f4"),
        ("step", "<f4"),
        ("tier", "<u2"),
        ("is_up", "?"),
        ("gauge", "u1"),
        ("percent", "u1"),
    ]
)
"""`gauge` is the busiest. Of a backend that is not behind the sender, only `sessions` count:
those that no other node sees.
"""

BOUNDLESS = 10**6
"""More room than this means that no load is known."""

_NO_GAUGE = 255
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.09, 5.0  # the first is every tick
_BYTES_A_SECOND = 30_000  # of reports, in each direction
_BYTES_A_REPORT = 220  # its frame, its headers and its acknowledgement
_ENTRY_SECONDS = 2.0


def pooled_shares(plan: Plan, counts: Counts, rows: list[int]) -> list[float]:
    """In proportion to the next sessions, for a plan that several nodes have had a part in."""
    assert plan.elsewhere is not None
    room = plan.capacity[rows] - (counts.sessions + counts.reserved + plan.elsewhere)[rows]
    chosen, tier = plan.usable[rows], plan.tier[rows]
    if (roomy := chosen & (room > 0)).any():
        chosen = roomy & (tier == tier[roomy].min())
        if room[chosen].max() < BOUNDLESS:
            return list(map(float, room * chosen))
    return list(map(float, chosen / np.maximum(plan.step[rows], 1e-6)))


class Reporter:
    def __init__(self, rows: Rows, send: Callable[[Report], None]) -> None:
        self._rows, self._send = rows, send
        self._hand_offs, self._handed_off_at = 0, -_ENTRY_SECONDS
        self._sent_at, self._sent_health = 0.0, b""

    def hurry(self) -> None:
        """A peer has just connected, and knows nothing."""
        self._sent_at = 0.0

    def report(
        self,
        plan: Plan,
        counts: Counts,
        loads: Loads,
        up: NDArray[np.bool_],
        *,
        peers: int,
        now: float,
    ) -> None:
        """Send one if it is due, or if a backend's health has changed. `counts` are our own."""
        assert counts.sockets is not None
        hand_offs = int(counts.attempts[self._rows.are_remote].sum())
        if hand_offs != self._hand_offs:
            self._hand_offs, self._handed_off_at = hand_offs, now
        held = np.where(self._rows.are_remote, counts.sockets, counts.sessions) + counts.reserved
        ours = self._rows.are_ours
        rows = np.flatnonzero(ours | ((self._rows.identities > 0) & (held > 0)))
        size = peers * (_BYTES_A_REPORT + len(rows) * BACKEND.itemsize)
        interval = min(max(_SHORTEST_INTERVAL, size / _BYTES_A_SECOND), _LONGEST_INTERVAL)
        health = up[ours].tobytes()
        if now - self._sent_at < interval and health == self._sent_health:
            return
        self._sent_at, self._sent_health = now, health

        backends = np.zeros(len(rows), BACKEND)
        backends["identity"], backends["sessions"] = self._rows.identities[rows], held[rows]
        backends["is_up"] = up[rows]
        for name in ("capacity", "merit", "step", "tier"):
            backends[name] = getattr(plan, name)[rows]
        usage = np.nan_to_num(loads.usage[rows, : Gauge.TARGET], nan=-1)
        busiest = usage.max(axis=1)
        backends["gauge"] = np.where(busiest < 0, _NO_GAUGE, usage.argmax(axis=1))
        backends["percent"] = (busiest * 100).round().clip(0, 255)
        is_entry = now - self._handed_off_at < _ENTRY_SECONDS
        self._send(Report(backends=backends.tobytes(), is_entry=is_entry, interval=interval))
