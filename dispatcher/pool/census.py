"""Shared load. A backend's own node decides what it can take, and its peers go by that."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.load import Gauge
from dispatcher.model.plan import Counts, Plan, Roster
from dispatcher.model.status import BackendState
from dispatcher.pool.colleague import Colleague
from dispatcher.pool.messages import Report
from dispatcher.pool.reports import BACKEND, BOUNDLESS
from dispatcher.pool.rows import Rows, grown

_MOST_MERIT, _MOST_STEP = 2**30, 2**15 - 1  # see `Plan`


class Census:
    """What peers have reported, by row."""

    def __init__(self) -> None:
        self.rows = Rows()
        self._told: NDArray[Any] = np.zeros(0, BACKEND)
        self._unseen = np.zeros(0, np.int64)
        """What a backend's own node counted, less what we had handed to it."""
        self._last_gap = np.zeros(0, np.int64)
        self._direct: dict[str, tuple[NDArray[np.intp], NDArray[Any]]] = {}
        """Each peer's sessions that pass no other node: full NAT, sockets and placements."""
        self._all_direct, self._elsewhere, self._started = np.zeros((3, 0), np.int64)
        self._entries: set[str] = set()
        """The peers that are placing sessions."""
        self._grow(1)  # row 0 stands for any backend that we do not know

    def watch(self, roster: Roster) -> None:
        self.rows.watch(roster)
        self._grow(len(self.rows.identities))

    def forget(self, service: str) -> None:
        self.rows.forget(service)

    def receive(self, peer: str, report: Report, counts: Counts) -> None:
        """`counts` must be as of now, or a session just handed off counts twice or not at all."""
        assert counts.sockets is not None
        (self._entries.add if report.is_entry else self._entries.discard)(peer)
        backends = np.frombuffer(report.backends, BACKEND, len(report.backends) // BACKEND.itemsize)
        backends = backends[
            np.isfinite(backends["merit"]) & (backends["step"] >= 0) & (backends["sessions"] >= 0)
        ]
        rows = self.rows.find(backends["identity"])
        is_theirs = self.rows.are_on([peer])[rows]
        theirs = rows[is_theirs]
        self._told[theirs] = backends[is_theirs]
        handed_off = counts.sessions[theirs] - counts.sockets[theirs]
        gap = backends["sessions"][is_theirs] - handed_off
        # A report may have crossed a hand-off, so a shortfall counts once two in a row show it.
        self._unseen[theirs] = np.maximum(gap, np.minimum(self._last_gap[theirs], 0))
        self._last_gap[theirs] = gap
        self._direct.pop(peer, None)
        if (is_direct := ~is_theirs & (rows > 0)).any():
            self._direct[peer] = rows[is_direct], backends[is_direct]

    def widen(
        self, counts: Counts, up: NDArray[np.bool_], *, living: Collection[str]
    ) -> tuple[Counts, NDArray[np.bool_]]:
        """This node's counts and health, made the pool's."""
        self._grow(len(up))
        is_told = self._is_told()
        self._all_direct[:] = 0
        self._direct = {peer: each for peer, each in self._direct.items() if peer in living}
        for rows, backends in self._direct.values():
            is_current = self.rows.identities[rows] == backends["identity"]
            self._all_direct[rows] += backends["sessions"] * is_current
        before, self._elsewhere = self._elsewhere, self._unseen * is_told + self._all_direct
        self._started += np.maximum(self._elsewhere - before, 0)
        sessions = np.maximum(counts.sessions + self._elsewhere, 0)
        is_up = (self._told["is_up"] | ~is_told) & self.rows.are_on(living)
        widened = replace(counts, sessions=sessions, started=counts.started + self._started)
        return widened, np.where(self.rows.are_remote, is_up, up)

    def overlay(
        self, plan: Plan, *, silent: Collection[str], draining: Collection[str], is_draining: bool
    ) -> Plan:
        """Put each peer's decisions in place of our guesses about its backends."""
        rows, told = self.rows, self._told
        usable = plan.usable & ~rows.are_on(draining) & ~(is_draining & rows.are_ours)
        if not rows.are_remote.any():
            return replace(plan, usable=usable, elsewhere=self._elsewhere)
        decided = self._is_told() & ~rows.are_on(silent)
        if (unheard := usable & rows.are_remote & ~decided).any():
            # Rather than refuse a session, send it to a node whose daemon is only restarting.
            usable &= ~unheard | rows.lack_an_alternative(usable & ~unheard)
        # Between reports we see only our own debits, so each stands for one from every entry node.
        entries = 1 + len(self._entries.difference(silent))
        step = np.minimum(told["step"].astype(float) * entries, _MOST_STEP)
        merit = told["merit"] + (step - told["step"]) * (told["sessions"] + self._all_direct)
        return replace(
            plan,
            usable=usable,
            capacity=np.where(decided, told["capacity"], plan.capacity),
            tier=np.where(decided, told["tier"], plan.tier),
            merit=np.where(decided, merit.clip(-_MOST_MERIT, _MOST_MERIT), plan.merit),
            step=np.where(decided, step, plan.step),
            elsewhere=self._elsewhere,
        )

    def describe(self, row: int, node: str, peer: Colleague | None, now: float) -> dict[str, Any]:
        """What a peer last said of its backend, as fields of a BackendStatus."""
        told = self._told[row]
        if not (peer and peer.is_active(now) and told["identity"] == self.rows.identities[row]):
            why = "does not answer" if peer and peer.is_dead(now) else "has not reported it lately"
            reason = f"its node, {node}, {why}"
            return {"state": BackendState.DOWN, "reason": reason, "health": "unknown"}
        room = int(told["capacity"]) - int(told["sessions"] + self._all_direct[row])
        gauge = int(told["gauge"])
        load = {Gauge(gauge).label: int(told["percent"]) / 100} if gauge < Gauge.TARGET else {}
        state, why = BackendState.READY if room > 0 else BackendState.FULL, "decides its room"
        if peer.state.draining:
            state, why = BackendState.DRAINING, "is draining"
        return {
            "state": state,
            "reason": f"its node, {node}, {why}",
            "room": max(room, 0) if load and room < BOUNDLESS else None,
            "load": load,
            "load_age": round(now - (peer.reported or now), 2),
            "binding": next(iter(load), None),
            "health": "passing" if told["is_up"] else "failing",
        }

    def _is_told(self) -> NDArray[np.bool_]:
        """Rows are reused, so a record counts only while it names the row's backend."""
        is_current: NDArray[np.bool_] = self._told["identity"] == self.rows.identities
        return is_current & self.rows.are_remote

    def _grow(self, length: int) -> None:
        self.rows.grow(length)
        self._told, self._unseen = grown(self._told, length), grown(self._unseen, length)
        self._last_gap = grown(self._last_gap, length)
        self._all_direct = grown(self._all_direct, length)
        self._elsewhere = grown(self._elsewhere, length)
        self._started = grown(self._started, length)
