"""This node as a member of its pool, which may be a pool of one."""

import asyncio
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import HeadroomError
from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts, Plan, Roster
from dispatcher.model.pool import Segment
from dispatcher.model.status import PeerStatus
from dispatcher.pacing import Every
from dispatcher.pool.census import Census
from dispatcher.pool.company import Company
from dispatcher.pool.exports import Exports
from dispatcher.pool.kernel import Journal, Vips, Ways
from dispatcher.pool.keys import Keys
from dispatcher.pool.messages import Eviction, Message, Overrides, Report, State
from dispatcher.pool.overrides import Register
from dispatcher.pool.reports import Reporter
from dispatcher.pool.steward import Steward

_MOST_REQUESTS = 1024


class PoolNode:
    def __init__(
        self, settings: NodeSettings, state_dir: Path, *, vips: Vips, journal: Journal, ways: Ways
    ) -> None:
        """Raises if the pool's key cannot be read: there is no pool without one."""
        self._settings, self._journal, self._ways = settings, journal, ways
        self._keys = Keys()
        self._keys.load(settings.pool.key_file if settings.pool else None)
        self.register = Register(state_dir)
        self.requests: asyncio.Queue[Overrides | Eviction] = asyncio.Queue(_MOST_REQUESTS)
        """What operators have asked of our peers, for the daemon to do here too."""
        self._company = Company(
            self._keys,
            vips=vips,
            journal=journal,
            greeting=self._greeting,
            receive=self._receive,
            on_change=self._on_change,
        )
        self._steward = Steward(settings.node, vips, ways, self._keys, self._company)
        self._census, self._exports = Census(), Exports(vips)
        self._reporter = Reporter(self._census.rows, self.tell)
        self._rosters: dict[str, Roster] = {}
        self._state = State()
        self._key_problem: str | None = None
        self._every = Every()
        self._is_live = False

    def watch(self, roster: Roster) -> None:
        former = self._rosters.get(roster.service.name)
        self._rosters[roster.service.name] = roster
        self._steward.serve(roster.service.vips, former.service.vips if former else ())
        self._census.watch(roster)
        self._exports.watch(roster)

    def forget(self, service: str) -> None:
        self._steward.serve((), self._rosters.pop(service).service.vips)
        self._census.forget(service)
        self._exports.forget(service)

    @property
    def has_heard_all(self) -> bool:
        return self._company.is_introduced(time.monotonic())

    def go_live(self) -> None:
        """No VIP is taken before its packets can be forwarded."""
        self._is_live = True
        self.review()

    def close(self) -> None:
        self._company.leave()

    async def keep_up(
        self, settings: NodeSettings, segments: tuple[Segment, ...], now: float
    ) -> None:
        """Follow the settings and the host. For each tick."""
        former, self._settings = self._settings, settings
        if settings.node != former.node:
            self._steward.rename(settings.node)
        has_changed = settings is not former and settings != former
        if self._every(1, now) or has_changed or not self._is_live:
            self._reload_keys(now)
            pool, ways = settings.pool, self._ways
            await self._company.join(settings.node, ways.own_address, pool.port if pool else None)
            self._company.set_peers(ways.addresses, now)
        await self._steward.fit(segments)
        if self._every(0.25, now) or has_changed:
            self._steer(now)
        if self._is_live:
            await self._export(now)

    def review(self) -> None:
        """Act on whatever has changed about who should own what, and tell our peers."""
        self._steward.review(wants_vips=self._wants_vips, is_live=self._is_live)
        state = State.model_construct(
            wants_vips=self._wants_vips,
            draining=self.register.draining,
            networks=self._steward.networks,
            claims=tuple(self._steward.claims.items()),
            tunnel_token=self._ways.token,
        )
        if state != self._state:
            self._state = state
            self.tell(state)

    def tell(self, message: Message) -> None:
        self._company.broadcast(message)

    def decide(
        self,
        place: Callable[[Counts, NDArray[np.bool_]], Plan],
        counts: Counts,
        loads: Loads,
        up: NDArray[np.bool_],
        now: float,
    ) -> Plan:
        """Have `place` plan for the whole pool, and give peers the last word on their backends."""
        company, census = self._company, self._census
        pool_counts, pool_up = census.widen(counts, up, living=company.living(now))
        own_plan = place(pool_counts, pool_up)
        plan = census.overlay(
            own_plan,
            silent=company.silent(now),
            draining=company.draining(),
            is_draining=self.register.draining,
        )
        self._exports.healthy = plan.usable & pool_up
        if self._is_live and company.peers:
            self._reporter.report(own_plan, counts, loads, up, peers=len(company.peers), now=now)
        return plan

    def describe(self, row: int, node: str) -> dict[str, Any]:
        """What we know of a peer's backend, as fields of a BackendStatus."""
        return self._census.describe(row, node, self._company.peers.get(node), time.monotonic())

    @property
    def vips(self) -> tuple[str, ...]:
        return tuple(map(str, self._steward.claims))

    def peers(self) -> list[PeerStatus]:
        now, latest = time.monotonic(), self._steward.latest
        ours = PeerStatus(
            name=self._settings.node,
            address=str(self._ways.own_address or ""),
            state="self",
            draining=self.register.draining,
            report_age=None,
            handoff=None,
            vips=self.vips,
        )
        theirs = (
            peer.status(name, self._ways.handoffs.get(name), latest, now)
            for name, peer in self._company.peers.items()
        )
        return sorted([ours, *theirs], key=lambda each: each.name)

    def problems(self) -> dict[str, str]:
        singles = {"pool key": self._key_problem, "pool state": self.register.problem}
        ours = {place: text for place, text in singles.items() if text}
        return ours | self._company.problems(time.monotonic())

    @property
    def _wants_vips(self) -> bool:
        return not (self._settings.cordoned or self.register.draining)

    def _reload_keys(self, now: float) -> None:
        pool, self._key_problem = self._settings.pool, None
        try:
            if self._keys.load(pool.key_file if pool else None):
                self._steward.renew(now)
        except HeadroomError as error:
            self._key_problem = str(error)

    async def _export(self, now: float) -> None:
        """A route draws sessions in mid-stream, so none is added before we know where they are."""
        peers = self._company.peers.values()
        await self._exports.keep_up(
            self._settings.route_table,
            is_wanted=self._wants_vips or not any(each.could_take_over(now) for each in peers),
            is_informed=self._company.is_introduced(now),
            now=now,
        )

    def _steer(self, now: float) -> None:
        tokens = {name: each.state.tunnel_token for name, each in self._company.peers.items()}
        self._ways.steer(tokens, self._company.peers.keys() - self._company.living(now))

    def _on_change(self) -> None:
        self.review()
        self._steer(time.monotonic())

    def _greeting(self) -> Iterator[Message]:
        self._reporter.hurry()
        self.review()
        yield self._state
        yield Overrides(written=tuple(self.register.written.values()))

    def _receive(self, peer: str, message: Message) -> None:
        if isinstance(message, Report):
            self._census.receive(peer, message, self._journal.counts())
        elif isinstance(message, Overrides | Eviction) and not self.requests.full():
            self.requests.put_nowait(message)
