"""For routed sites: the VIPs that this node can serve, in a table that BIRD or FRR exports."""

import numpy as np

from dispatcher.model.plan import Roster
from dispatcher.model.service import Address
from dispatcher.pacing import Every
from dispatcher.pool.kernel import Vips

_RECHECK_SECONDS = 5.0  # mends what another tool has removed


class Exports:
    def __init__(self, vips: Vips) -> None:
        self._vips = vips
        self._rosters: dict[str, Roster] = {}
        self.healthy = np.zeros(0, np.bool_)
        """The rows that could take a session, on any node."""
        self._basis: tuple[int | None, bool, bytes] | None = None
        self._was_informed = False
        self._every = Every()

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
        if basis != self._basis or self._every(_RECHECK_SECONDS, now):
            self._basis = basis
            await self._vips.route(self._servable() if table and is_wanted else (), table)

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
