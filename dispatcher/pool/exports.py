"""For routed sites: the VIPs that this node can serve, in a table that BIRD or FRR exports."""

import time

import numpy as np

from dispatcher.model.plan import Roster
from dispatcher.model.service import Address
from dispatcher.pool.kernel import Vips

_RECHECK_SECONDS = 2.0  # mends what another tool has removed
_RECHECK_SHARE = 0.005  # of our time, for a large table


class Exports:
    def __init__(self, vips: Vips) -> None:
        self._vips = vips
        self._rosters: dict[str, Roster] = {}
        self.healthy = np.zeros(0, np.bool_)
        """The rows that could take a session, on any node."""
        self._basis: tuple[int | None, bool, bytes] | None = None
        self._was_informed = False
        self._exported: tuple[int | None, set[Address]] = None, set()
        self._recheck_at = 0.0

    def watch(self, roster: Roster) -> None:
        self._rosters[roster.service.name], self._basis = roster, None

    def forget(self, service: str) -> None:
        del self._rosters[service]
        self._basis = None

    async def keep_up(
        self, table: int | None, *, is_wanted: bool, is_informed: bool, now: float
    ) -> None:
        """Until we have once been informed, an earlier daemon's routes stay as they are."""
        self._was_informed |= is_informed
        if is_wanted and not self._was_informed:
            return
        basis = table, is_wanted, self.healthy.tobytes() if table else b""
        if basis != self._basis:
            wanted = table, self._servable() if table and is_wanted else set()
            if wanted != self._exported:
                self._exported, self._recheck_at = wanted, now
            self._basis = basis
        if now >= self._recheck_at:
            began = time.thread_time()
            await self._vips.route(self._exported[1], table)
            took = time.thread_time() - began
            self._recheck_at = now + max(_RECHECK_SECONDS, took / _RECHECK_SHARE)

    def _servable(self) -> set[Address]:
        healthy = set(np.flatnonzero(self.healthy).tolist())
        return {
            vip
            for roster in self._rosters.values()
            for vip in roster.service.vips
            if any(
                each.row in healthy and each.backend.address_of(vip.version)
                for each in roster.members
            )
        }
