"""Runs the probes: when each is due, how many at once, and what a run of results means."""

import asyncio
import errno
import heapq
import math
import os
import resource
import ssl
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count

from dispatcher.health.probes import Probe, ProbeError, probe_for
from dispatcher.health.target import Target
from dispatcher.model.health import CheckType

STEP = 0.05
"""Probes start in batches this far apart, because waking up costs more than a TCP probe."""
PROBES_A_SECOND = {
    CheckType.TCP: 1000,
    CheckType.UDP: 400,
    CheckType.HTTP: 200,
    CheckType.HTTPS: 40,
    CheckType.GRPC: 40,
}
"""For each lane."""
_URGENT_SPEEDUP = 4
_SLOW_TIMEOUT = 2.0
_OUR_FAULT = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


@dataclass(slots=True, eq=False)
class Check:
    """One target, and what its probes have found."""

    target: Target
    rows: set[int] = field(default_factory=set)
    up: bool | None = None
    """None until the first result."""
    streak: int = 0
    """Results in a row that contradict `up`."""
    fell_at: float | None = None
    """When it went from up to down. None while it is up, or if it never was."""
    finding: str = "not checked yet"
    ticket: int | None = None
    """Names its live entry in a lane. None while a probe is out."""

    def record(self, failure: str | None, now: float) -> bool:
        """Take in one result, and say whether it changed the verdict."""
        passed = failure is None
        self.finding = failure or "passed"
        self.streak = 0 if passed == self.up else self.streak + 1
        needed = self.target.check.rise if passed else self.target.check.fall
        if self.up is not None and self.streak < needed:
            return False
        self.fell_at = now if self.up else None
        self.up, self.streak = passed, 0
        return True


class Purpose(Enum):
    URGENT = auto()
    """A first result, or a doubt to settle."""
    ROUTINE = auto()
    RECOVERY = auto()


@dataclass(slots=True)
class _Lane:
    """Probes of one type, purpose and pace: dead, costly or slow targets never delay the rest."""

    waiting: list[tuple[float, int, Check]] = field(default_factory=list)
    running: int = 0


class Prober:
    def __init__(
        self, *, on_change: Callable[[Check], None], is_serving: Callable[[Check, float], bool]
    ) -> None:
        self.checks: dict[Target, Check] = {}
        self.undecided: set[Check] = set()
        self._on_change = on_change
        self._is_serving = is_serving
        self._probes: dict[CheckType, Probe] = {}
        self._lanes: dict[tuple[CheckType, Purpose, bool], _Lane] = defaultdict(_Lane)
        self._running: set[asyncio.Future[None]] = set()
        self._tickets = count()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._wake_at = math.inf
        self._next_step = 0.0
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_running = descriptors // 2
        self._lane_width = min(1024, descriptors // 8)

    def subscribe(self, target: Target, row: int) -> Check:
        if target.type not in self._probes:
            self._probes[target.type] = probe_for(target.type)
        if (check := self.checks.get(target)) is None:
            check = self.checks[target] = Check(target)
            self.undecided.add(check)
            self._queue(check, Purpose.URGENT, time.monotonic())
        check.rows.add(row)
        return check

    def release(self, check: Check) -> None:
        """Stop probing, if no row is left that wants the result."""
        if not check.rows and self.checks.get(check.target) is check:
            del self.checks[check.target]
            self.undecided.discard(check)
            check.ticket = None

    def hasten(self, check: Check) -> None:
        """Probe now, unless the target is in doubt or down already."""
        if check.up and not check.streak and check.ticket is not None:
            self._queue(check, Purpose.URGENT, time.monotonic())

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            self._step()
            await self._loop.create_future()
        finally:
            self._loop = None
            if self._timer:
                self._timer.cancel()
            for outcome in self._running:
                outcome.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    def _queue(self, check: Check, purpose: Purpose, due: float) -> None:
        check.ticket = next(self._tickets)
        slow = check.target.check.timeout > _SLOW_TIMEOUT
        waiting = self._lanes[check.target.type, purpose, slow].waiting
        heapq.heappush(waiting, (due, check.ticket, check))
        if len(waiting) > 2 * len(self.checks):
            # Superseded entries pile up under a long interval. A sorted list is a heap.
            waiting[:] = sorted(entry for entry in waiting if entry[1] == entry[2].ticket)
        self._wake_by(due)

    def _wake_by(self, due: float) -> None:
        due = max(due, self._next_step)
        if self._loop and due < self._wake_at:
            if self._timer:
                self._timer.cancel()
            self._wake_at = due
            self._timer = self._loop.call_later(due - time.monotonic(), self._step)

    def _step(self) -> None:
        now = time.monotonic()
        self._timer, self._wake_at, self._next_step = None, math.inf, now + STEP
        for (kind, purpose, _), lane in list(self._lanes.items()):
            speedup = _URGENT_SPEEDUP if purpose is Purpose.URGENT else 1
            allowance = PROBES_A_SECOND[kind] * speedup * STEP
            waiting = lane.waiting
            # Starting a little early lets batches merge, where starting late would scatter them.
            while waiting and waiting[0][0] < now + STEP / 2:
                full = lane.running >= self._lane_width or len(self._running) >= self._max_running
                if full or allowance < 1:
                    break
                _, ticket, check = heapq.heappop(waiting)
                if ticket != check.ticket:
                    continue
                if purpose is Purpose.ROUTINE and self._is_serving(check, now):
                    self._record(check, None, now)
                else:
                    allowance -= 1
                    self._start(check, lane, now)
            if waiting:
                self._wake_by(waiting[0][0])

    def _start(self, check: Check, lane: _Lane, now: float) -> None:
        check.ticket = None
        target = check.target
        try:
            outcome = asyncio.ensure_future(self._probes[target.type](target))
        except OSError as error:
            self._record(check, error, now)
            return
        if outcome.done():
            self._record(check, outcome.exception(), now)
            return
        deadline = outcome.get_loop().call_later(target.check.timeout, outcome.cancel)
        lane.running += 1
        self._running.add(outcome)
        outcome.add_done_callback(partial(self._finish, check, lane, now, deadline))

    def _finish(
        self,
        check: Check,
        lane: _Lane,
        started: float,
        deadline: asyncio.TimerHandle,
        outcome: asyncio.Future[None],
    ) -> None:
        deadline.cancel()
        lane.running -= 1
        self._running.remove(outcome)
        silence = None if check.target.passes_in_silence else TimeoutError()
        error = silence if outcome.cancelled() else outcome.exception()
        if self._loop and check.rows:
            self._record(check, error, started)

    def _record(self, check: Check, error: BaseException | None, started: float) -> None:
        if isinstance(error, OSError) and error.errno in _OUR_FAULT:
            check.finding = f"this node could not probe: {_explain(error)}"
        elif check.record(_explain(error) if error else None, time.monotonic()):
            self.undecided.discard(check)
            self._on_change(check)

        interval = check.target.check.interval
        if check.up is None or (check.up and check.streak):
            self._queue(check, Purpose.URGENT, started + interval / 4)
        else:
            self._queue(
                check, Purpose.ROUTINE if check.up else Purpose.RECOVERY, started + interval
            )


def _explain(error: BaseException) -> str:
    match error:
        case ProbeError():
            return str(error)
        case TimeoutError():
            return "timed out"
        case ssl.SSLCertVerificationError():
            return f"bad certificate: {error.verify_message}"
        case ssl.SSLError():
            return f"TLS failed: {error.reason}"
        case OSError(errno=int(code)):
            return os.strerror(code).lower()
        case _:
            return type(error).__name__
