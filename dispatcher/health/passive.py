"""What the kernel's counters say about each backend, without a packet of our own.

Anyone can send flows that go unanswered, or aim them at a closed port. So the counters only raise
a doubt wherever a probe can settle it, and take a backend out only if nothing else explains them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.plan import Counts

Rows = dict[str, NDArray[Any]]

PATIENCE = 1.0
"""How long flows may go unanswered before that is silence; also the least gap between doubts."""
MEMORY = 30.0
"""Evidence older than this is forgotten."""
SILENT_SESSIONS = 5
FIRST_BAN, LONGEST_BAN = 5.0, 60.0

_ROW = [
    ("service", np.intp),
    ("fall", np.int64),  # 0: not watched
    ("one_port", np.bool_),
    ("sole_witness", np.bool_),
    ("primed", np.bool_),  # the totals below have been read once
    ("attempts", np.int64),
    ("accepted", np.int64),
    ("refused", np.int64),
    ("started", np.int64),
    ("recent_attempts", np.float64),
    ("recent_accepted", np.float64),
    ("recent_refused", np.float64),
    ("accepted_at", np.float64),
    ("unanswered", np.int64),  # these three count from the last accepted flow
    ("unanswered_sessions", np.int64),
    ("refusals", np.int64),
    ("silent_since", np.float64),
    ("evidence_at", np.float64),
    ("doubted_at", np.float64),
    ("ban", np.float64),  # the length of the last one; 0 once the backend has proved itself
    ("banned_until", np.float64),
    ("banned_for_silence", np.bool_),
]
_NO_ROWS = np.empty(0, np.intp)


class PassiveChecks:
    def __init__(self) -> None:
        self._columns: Rows = {name: np.zeros(0, kind) for name, kind in _ROW}
        self._now = 0.0
        self._last_totals = b""
        self._judged_at = 0.0

    def grow(self, size: int) -> None:
        for name, column in self._columns.items():
            self._columns[name] = np.pad(column, (0, size - len(column)))

    def clear(self, row: int) -> None:
        for column in self._columns.values():
            column[row] = 0
        self._last_totals = b""

    def watch(
        self, row: int, *, service: int, fall: int, one_port: bool, sole_witness: bool
    ) -> None:
        """`sole_witness`: no probe speaks for the backend, and all its ports should be open."""
        columns = self._columns
        columns["service"][row], columns["fall"][row] = service, fall
        columns["one_port"][row], columns["sole_witness"][row] = one_port, sole_witness
        if not fall:
            self.pardon(row)

    def pardon(self, row: int) -> None:
        for name in ("ban", "banned_until", "refusals", "unanswered", "unanswered_sessions"):
            self._columns[name][row] = 0

    def accepted_since(self, row: int, since: float) -> bool:
        return bool(self._columns["accepted_at"][row] > since)

    def allowed(self, size: int) -> NDArray[np.bool_]:
        return self._columns["banned_until"][:size] <= self._now

    def describe(self, row: int) -> str | None:
        left = self._columns["banned_until"][row] - self._now
        if left <= 0:
            return None
        fault = "did not answer" if self._columns["banned_for_silence"][row] else "refused"
        return f"{fault} its clients; gets another try in {left:.0f} s"

    def observe(self, counts: Counts, now: float) -> NDArray[np.intp]:
        """Take in one tick's counters, and return the rows that deserve a probe now."""
        self._now = now
        # Most ticks bring nothing that cannot wait: only a refusal is news at once.
        totals = counts.refused.tobytes()
        if totals == self._last_totals and now - self._judged_at < PATIENCE / 2:
            return _NO_ROWS
        elapsed = max(now - self._judged_at, 0)
        self._last_totals, self._judged_at = totals, now
        rows = {name: column[: len(counts.sessions)] for name, column in self._columns.items()}
        _gather_evidence(rows, counts, now, elapsed)
        if not (rows["unanswered"] | rows["refusals"]).any():
            return _NO_ROWS
        return _judge(rows, counts.sessions, now)


def _gather_evidence(rows: Rows, counts: Counts, now: float, elapsed: float) -> None:
    def news(name: str) -> NDArray[np.int64]:
        total = getattr(counts, name)
        increase: NDArray[np.int64] = np.maximum(total - rows[name], 0) * rows["primed"]
        rows[name][:] = total
        return increase

    attempts, accepted, refused, started = map(news, ("attempts", "accepted", "refused", "started"))
    rows["primed"][:] = True
    for name, increase in (
        ("recent_attempts", attempts),
        ("recent_accepted", accepted),
        ("recent_refused", refused),
    ):
        rows[name] *= np.exp(-elapsed / MEMORY)
        rows[name] += increase

    answered = accepted > 0
    rows["accepted_at"][answered] = now
    rows["banned_until"][answered] = 0
    rows["ban"][answered | (rows["banned_until"] < now - 10 * LONGEST_BAN)] = 0

    rows["silent_since"][rows["unanswered"] == 0] = now
    rows["evidence_at"][(attempts | refused) > 0] = now
    stands = ~answered & (rows["banned_until"] <= now) & (rows["evidence_at"] > now - MEMORY)
    stands &= rows["fall"] > 0
    for name, increase in (
        ("unanswered", attempts),
        ("unanswered_sessions", started),
        ("refusals", refused),
    ):
        rows[name] += increase
        rows[name] *= stands


def _judge(rows: Rows, sessions: NDArray[np.int64], now: float) -> NDArray[np.intp]:
    # A backend that is back on trial goes out again at its first fault.
    on_trial = rows["ban"] > 0
    refusing = rows["refusals"] >= np.where(on_trial, 1, rows["fall"])
    if refusing.any():
        refusing &= rows["one_port"] | (rows["sole_witness"] & _refuses_alone(rows, sessions))
    silent = (rows["unanswered"] > 0) & (rows["silent_since"] <= now - PATIENCE)

    mute = silent & rows["sole_witness"] & (rows["silent_since"] <= now - 3 * PATIENCE)
    mute &= rows["unanswered_sessions"] >= np.where(on_trial, 1, SILENT_SESSIONS)
    mute &= rows["accepted_at"] > 0  # else it may never answer, by design
    if mute.any():
        mute &= _others_answer(rows, ~mute)

    guilty = mute | refusing
    if guilty.any():
        rows["ban"][guilty] = np.clip(2 * rows["ban"][guilty], FIRST_BAN, LONGEST_BAN)
        rows["banned_until"][guilty] = now + rows["ban"][guilty]
        rows["banned_for_silence"][guilty] = mute[guilty]

    doubted = (silent | (rows["refusals"] > 0)) & (rows["evidence_at"] > rows["doubted_at"])
    doubted &= rows["doubted_at"] <= now - PATIENCE
    rows["doubted_at"][doubted] = now
    return np.flatnonzero(doubted)


def _refuses_alone(rows: Rows, sessions: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Tell a dead backend from a port that none listens on, such as RTCP's beside RTP's."""
    refused = rows["recent_refused"]
    witnesses = np.bincount(rows["service"], (sessions > 0) & (refused < 0.5))
    alone: NDArray[np.bool_] = witnesses[rows["service"]] > 0
    alone &= refused >= 0.75 * (rows["recent_attempts"] - rows["recent_accepted"])
    return alone


def _others_answer(rows: Rows, witnesses: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether the rest of each row's Service answers nearly every flow. In a flood it does not."""
    service = rows["service"]
    attempts = np.bincount(service, rows["recent_attempts"] * witnesses)
    accepted = np.bincount(service, rows["recent_accepted"] * witnesses)
    latest = np.zeros(len(attempts))
    np.maximum.at(latest, service, rows["accepted_at"] * witnesses)
    answer: NDArray[np.bool_] = (accepted >= 0.9 * attempts)[service]
    answer &= latest[service] > rows["silent_since"]
    return answer
