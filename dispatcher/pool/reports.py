"""Shared load. A backend's own node decides what it can take, and its peers go by that."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import Counts, Delivery, Member, Plan, Roster
from dispatcher.model.status import BackendState
from dispatcher.pool.messages import Report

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
"""`gauge` is the busiest. Of a backend behind full NAT, only the sender's `sessions` count."""

_NO_GAUGE = 255
_SHORTEST_INTERVAL = 0.09  # every tick
_BYTES_A_SECOND = 30_000  # of reports, in each direction
_BYTES_A_REPORT = 220  # its frame, its headers and its acknowledgement
_ENTRY_SECONDS = 2.0
_BOUNDLESS = 10**6
_OURS, _NAT = -1, -2


def pooled_shares(plan: Plan, counts: Counts, rows: list[int]) -> list[float]:
    """In proportion to the next sessions, for a plan that several nodes have had a part in."""
    assert plan.elsewhere is not None
    room = plan.capacity[rows] - (counts.sessions + counts.reserved + plan.elsewhere)[rows]
    chosen, tier = plan.usable[rows], plan.tier[rows]
    if (roomy := chosen & (room > 0)).any():
        chosen = roomy & (tier == tier[roomy].min())
        if room[chosen].max() < _BOUNDLESS:
            return list(map(float, room * chosen))
    return list(map(float, chosen / np.maximum(plan.step[rows], 1e-6)))


class Reports:
    """By row. `home` is a peer's number, `_OURS` or `_NAT`; 0 where the row is not in use."""

    def __init__(self) -> None:
        self._rosters: dict[str, Roster] = {}
        self._numbers: dict[str, int] = {}
        self._home = np.zeros(0, np.int32)
        self._service = np.zeros(0, np.int64)
        self._told: NDArray[Any] = np.zeros(0, BACKEND)
        self._is_told = np.zeros(0, np.bool_)
        self._order: NDArray[np.intp] | None = None
        self._inbox: dict[str, NDArray[Any]] = {}
        self._nat_sessions: dict[str, tuple[NDArray[np.intp], NDArray[np.int32]]] = {}
        self._elsewhere, self._started = np.zeros((2, 0), np.int64)
        self._entries: set[str] = set()
        self._attempts, self._placed_at, self._sent_at = 0, -_ENTRY_SECONDS, 0.0
        self._sent_health = b""

    def watch(self, roster: Roster) -> None:
        known = {each.row: each for each in self._members(roster.service.name)}
        self._grow(max((each.row for each in roster.members), default=0) + 1)
        self._home[list(known)] = 0
        self._rosters[roster.service.name] = roster
        for member in roster.members:
            row, node = member.row, member.backend.node or ""
            home = {Delivery.LOCAL: _OURS, Delivery.NAT: _NAT}.get(member.delivery)
            self._home[row] = home or self._numbers.setdefault(node, len(self._numbers) + 1)
            self._service[row] = roster.members[0].row
            if self._told["identity"][row] != member.identity or row not in known:
                self._told[row], self._is_told[row] = 0, False
                self._told["identity"][row], self._order = member.identity, None

    def forget(self, service: str) -> None:
        self._home[[each.row for each in self._members(service)]] = 0
        self._rosters.pop(service, None)

    def receive(self, peer: str, report: Report) -> None:
        self._inbox[peer] = np.frombuffer(
            report.backends, BACKEND, len(report.backends) // BACKEND.itemsize
        )
        self._entries = self._entries | {peer} if report.is_entry else self._entries - {peer}

    def widen(
        self, counts: Counts, up: NDArray[np.bool_], *, dead: Collection[str]
    ) -> tuple[Counts, NDArray[np.bool_]]:
        """This node's counts and health, made the pool's."""
        self._grow(len(up))
        before = self._elsewhere.copy()
        for peer in list(self._inbox):
            self._take_in(peer, self._inbox.pop(peer), counts)
        self._elsewhere[self._home <= 0] = 0
        for peer in self._nat_sessions.keys() & dead:
            del self._nat_sessions[peer]
        for rows, sessions in self._nat_sessions.values():
            self._elsewhere[rows] += sessions * (self._home[rows] == _NAT)
        self._started += np.maximum(self._elsewhere - before, 0)
        sessions = np.maximum(counts.sessions + self._elsewhere, 0)
        is_up = (self._told["is_up"] | ~self._is_told) & ~self._on(dead)
        widened = replace(counts, sessions=sessions, started=counts.started + self._started)
        return widened, np.where(self._home > 0, is_up, up)

    def overlay(
        self, plan: Plan, *, silent: Collection[str], draining: Collection[str], is_draining: bool
    ) -> Plan:
        """Put each peer's decisions in place of our guesses about its backends."""
        remote, told = self._home > 0, self._told
        usable = plan.usable & ~self._on(draining) & ~(is_draining & (self._home == _OURS))
        # Rather than refuse a session, send it to a node whose daemon is only restarting.
        unheard = self._on(silent) | (remote & ~self._is_told)
        has_others = np.bincount(self._service, usable & ~unheard, len(usable))[self._service] > 0
        usable &= ~(unheard & has_others)
        # Between reports we see only our own debits, so each stands for one from every entry node.
        entries = 1 + len(self._entries.difference(silent))
        step = np.minimum(told["step"].astype(float) * entries, 2**15 - 1)
        merit = (told["merit"] + (step - told["step"]) * told["sessions"]).clip(-(2**30), 2**30)
        decided = remote & ~unheard
        return replace(
            plan,
            usable=usable,
            capacity=np.where(decided, told["capacity"], plan.capacity),
            tier=np.where(decided, told["tier"], plan.tier),
            merit=np.where(decided, merit, plan.merit),
            step=np.where(decided, step, plan.step),
            elsewhere=self._elsewhere,
        )

    def report(
        self,
        plan: Plan,
        counts: Counts,
        loads: Loads,
        up: NDArray[np.bool_],
        *,
        peers: int,
        now: float,
    ) -> Report | None:
        """Ours, if one is due. `counts` are this node's own."""
        attempts = int(counts.attempts[self._home > 0].sum())
        if attempts != self._attempts:
            self._attempts, self._placed_at = attempts, now
        held = counts.sessions + counts.reserved
        rows = np.flatnonzero((self._home == _OURS) | ((self._home == _NAT) & (held > 0)))
        size = peers * (_BYTES_A_REPORT + len(rows) * BACKEND.itemsize)
        interval, health = (
            min(max(_SHORTEST_INTERVAL, size / _BYTES_A_SECOND), 5),
            up[self._home == _OURS].tobytes(),
        )
        if now - self._sent_at < interval and health == self._sent_health:
            return None
        self._sent_at, self._sent_health = now, health

        backends = np.zeros(len(rows), BACKEND)
        backends["identity"], backends["sessions"] = self._told["identity"][rows], held[rows]
        backends["is_up"] = up[rows]
        for name in ("capacity", "merit", "step", "tier"):
            backends[name] = getattr(plan, name)[rows]
        usage = np.nan_to_num(loads.usage[rows, : Gauge.TARGET], nan=-1)
        backends["gauge"] = np.where(
            usage.max(axis=1, initial=-1) < 0, _NO_GAUGE, usage.argmax(axis=1)
        )
        backends["percent"] = (usage.max(axis=1, initial=0) * 100).round().clip(0, 255)
        is_entry = now - self._placed_at < _ENTRY_SECONDS
        return Report(backends=backends.tobytes(), is_entry=is_entry, interval=interval)

    def hurry(self) -> None:
        """A peer has just connected, and knows nothing."""
        self._sent_at = 0.0

    def describe(self, row: int) -> dict[str, Any] | None:
        """What a peer last said of its backend, as fields of a BackendStatus."""
        if not self._is_told[row]:
            return None
        told = self._told[row]
        room, gauge = int(told["capacity"]) - int(told["sessions"]), int(told["gauge"])
        load = {Gauge(gauge).label: int(told["percent"]) / 100} if gauge < Gauge.TARGET else {}
        return {
            "state": BackendState.READY if room > 0 else BackendState.FULL,
            "room": max(room, 0) if load and room < _BOUNDLESS else None,
            "load": load,
            "binding": next(iter(load), None),
            "health": "passing" if told["is_up"] else "failing",
        }

    def _take_in(self, peer: str, backends: NDArray[Any], counts: Counts) -> None:
        identities = self._told["identity"]
        if self._order is None or len(self._order) != len(identities):
            identities[self._home == 0] = 0
            self._order = np.argsort(identities)
        rows = self._order[
            np.searchsorted(identities, backends["identity"], sorter=self._order) % len(identities)
        ]
        is_known = identities[rows] == backends["identity"]
        is_sane = (
            np.isfinite(backends["merit"]) & (backends["step"] >= 0) & (backends["sessions"] >= 0)
        )
        is_theirs = is_known & is_sane & self._on([peer])[rows]
        theirs = rows[is_theirs]
        self._told[theirs], self._is_told[theirs] = backends[is_theirs], True
        self._elsewhere[theirs] = backends["sessions"][is_theirs] - counts.sessions[theirs]
        is_nat = is_known & is_sane & (self._home[rows] == _NAT)
        self._nat_sessions[peer] = rows[is_nat], backends["sessions"][is_nat]

    def _on(self, peers: Collection[str]) -> NDArray[np.bool_]:
        marked = np.zeros(len(self._numbers) + 3, np.bool_)  # the last two are `_OURS` and `_NAT`
        marked[[self._numbers[name] for name in peers if name in self._numbers]] = True
        return marked[self._home]

    def _members(self, service: str) -> tuple[Member, ...]:
        return self._rosters[service].members if service in self._rosters else ()

    def _grow(self, length: int) -> None:
        if length > len(self._home):
            for name in ("_home", "_service", "_told", "_is_told", "_elsewhere", "_started"):
                old = getattr(self, name)
                setattr(self, name, np.concatenate([old, np.zeros(length - len(old), old.dtype)]))
