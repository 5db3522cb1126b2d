"""Draws the VIPs' traffic to this node when it should have it, alone or in a pool."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

from dispatcher.model.pool import Segment
from dispatcher.model.service import Address
from dispatcher.pool.company import Company
from dispatcher.pool.kernel import Vips
from dispatcher.pool.ownership import Ownership
from dispatcher.pool.reach import Reach
from dispatcher.pool.succession import View

log = logging.getLogger(__name__)

_ORDER_SECONDS = 0.25


class Steward:
    def __init__(self, name: str, vips: Vips) -> None:
        self.name, self._vips = name, vips
        self.ownership, self._reach = Ownership(name, vips), Reach(vips)
        self._served: Counter[Address] = Counter()
        self._segments: tuple[Segment, ...] = ()
        self._placed: dict[Address, Segment] | None = None
        self._is_stale = True
        self.reachable: list[Segment] = []
        self._views: dict[str, View] = {}
        self._ordered = 0.0
        self._was_introduced = False

    def serve(self, added: Iterable[Address], removed: Iterable[Address]) -> None:
        before = len(self._served)
        self._served.update(added)
        grown = len(self._served)
        for vip in removed:
            self._served[vip] -= 1
            if not self._served[vip]:
                del self._served[vip]
        self._is_stale |= not before == grown == len(self._served)

    def is_on_link(self, vip: Address) -> bool:
        return vip in (self._placed or ())

    async def fit(self, segments: tuple[Segment, ...]) -> None:
        """Find the VIPs on our subnets, but for the node's own addresses."""
        if not self._is_stale and segments == self._segments:
            return
        self._is_stale, self._segments = False, segments
        own = {segment.source for segment in segments}
        widest_first = sorted(segments, key=lambda each: each.network.prefixlen)
        placed = {
            vip: each
            for each in widest_first
            for vip in self._served.keys() - own
            if vip in each.network
        }
        former, self._placed = self._placed or {}, None  # no review until the kernel agrees
        await self._vips.place({vip: segment.ifindex for vip, segment in placed.items()})
        self._placed, self._views = placed, {}
        if any(former.get(vip, each) != each for vip, each in placed.items()):  # a new MAC, or link
            self.ownership.renew(placed, time.monotonic())

    def review(
        self, company: Company | None, *, wants_vips: bool, may_start: bool, now: float
    ) -> None:
        """Cheap unless something has changed, so call it often."""
        if self._placed is None:
            return
        is_alone = bool(company and company.is_alone())
        self.reachable = self._reach.update(self._segments, is_alone=is_alone, now=now)
        networks = tuple(segment.network for segment in self.reachable)
        views = company.views(now) if company else {}
        self._note_changes(views, now)
        views[self.name] = View(False, True, wants_vips, networks, self.ownership.claims)
        if views != self._views or self.ownership.is_busy:
            self._views = views
            is_introduced = may_start and (company is None or company.is_introduced(now))
            self._was_introduced |= is_introduced
            segments = {vip: each for vip, each in self._placed.items() if each in self.reachable}

            def may_take(vip: Address) -> bool:
                knows_enough = (
                    self._was_introduced if vip in self.ownership.latest else is_introduced
                )
                has_settled = len(views) == 1 or self._reach.has_settled(segments[vip], now)
                return knows_enough and has_settled and self._reach.is_proved

            self.ownership.review(segments, views, may_take, now)
        if company:
            company.liveness.watch_closely(self.ownership.heir_to)
            if now - self._ordered >= _ORDER_SECONDS:
                for name, datagram in self.ownership.orders(views):
                    company.liveness.send(name, datagram)
                    self._ordered = now

    def _note_changes(self, views: dict[str, View], now: float) -> None:
        for name in views.keys() & self._views.keys():
            if views[name].is_dead != self._views[name].is_dead:
                log.warning(
                    "peer %s %s", name, "does not answer" if views[name].is_dead else "is back"
                )
            has_returned = self._views[name].is_dead and not views[name].is_dead
            contested = (
                self._views[name].claims.keys() ^ views[name].claims.keys()
            ) & self.ownership.claims.keys()
            if has_returned or contested:
                self.ownership.announce_again(now)
