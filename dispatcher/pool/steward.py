"""Draws the VIPs' traffic to this node when it should have it, alone or in a pool."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from dispatcher.model.pool import Claim, Segment
from dispatcher.model.service import Address, Network
from dispatcher.pool.company import Company
from dispatcher.pool.kernel import Vips, Ways
from dispatcher.pool.keys import Keys
from dispatcher.pool.ownership import Ownership
from dispatcher.pool.reach import Reach
from dispatcher.pool.succession import View

_ORDER_SECONDS = 0.25


class Steward:
    def __init__(self, name: str, vips: Vips, ways: Ways, keys: Keys, company: Company) -> None:
        self._name, self._vips, self._keys, self._company = name, vips, keys, company
        self._ownership, self._reach = Ownership(name, vips, keys), Reach(vips, ways)
        self._served: Counter[Address] = Counter()
        self._segments: tuple[Segment, ...] = ()
        self._placed: dict[Segment, set[Address]] | None = None
        """The VIPs on each of our subnets. None while the kernel is being told."""
        self._is_stale = True
        self._views: dict[str, View] = {}
        self._ordered = 0.0
        self.networks: tuple[Network, ...] = ()
        """Where we could answer ARP or NDP now."""

    @property
    def claims(self) -> Mapping[Address, Claim]:
        return self._ownership.claims

    @property
    def latest(self) -> Mapping[Address, Claim]:
        return self._ownership.latest

    def rename(self, name: str) -> None:
        self._name, self._ownership = name, Ownership(name, self._vips, self._keys)
        self.renew(time.monotonic())

    def renew(self, now: float) -> None:
        self._ownership.renew(now)

    def serve(self, added: Iterable[Address], removed: Iterable[Address]) -> None:
        """Services may share a VIP."""
        before = len(self._served)
        self._served.update(added)
        most = len(self._served)
        for vip in removed:
            self._served[vip] -= 1
            if not self._served[vip]:
                del self._served[vip]
        self._is_stale |= not before == most == len(self._served)

    async def fit(self, segments: tuple[Segment, ...]) -> None:
        """Find the VIPs on our subnets, but for the node's own addresses."""
        has_moved = segments != self._segments
        if not (self._is_stale or has_moved):
            return
        self._is_stale, self._segments, self._placed = False, segments, None
        vips = self._served.keys() - {segment.source for segment in segments}
        widest_first = sorted(segments, key=lambda each: each.network.prefixlen)
        homes = {vip: each for each in widest_first for vip in vips if vip in each.network}
        self._ownership.keep_only(set(homes), "it is no longer served on a subnet of ours")
        self._ownership.latest = {vip: self.latest[vip] for vip in self.latest.keys() & homes}
        await self._vips.place({vip: segment.ifindex for vip, segment in homes.items()})
        self._placed, self._views = defaultdict(set), {}
        for vip, segment in homes.items():
            self._placed[segment].add(vip)
        if has_moved:  # a new MAC, or another link
            self.renew(time.monotonic())

    def review(self, *, wants_vips: bool, is_live: bool) -> None:
        """Cheap unless something has changed, so call it often."""
        if self._placed is None:
            return
        now, company, ownership = time.monotonic(), self._company, self._ownership
        reachable = self._reach.update(self._segments, is_alone=company.is_alone(), now=now)
        self.networks = tuple(segment.network for segment in reachable)
        views = {name: peer.view(now) for name, peer in company.peers.items()}
        views[self._name] = View(False, True, wants_vips, self.networks, self.claims)

        def may_take(segment: Segment, is_orphan: bool) -> bool:
            is_sure = self._reach.is_sure_of(segment, now) or not company.peers
            return is_live and is_sure and (is_orphan or is_introduced)

        if views != self._views or ownership.is_busy:
            is_introduced, ours = company.is_introduced(now), dict(self.claims)
            self._note_changes(views, now)
            self._views = views
            placed = {each: vips for each, vips in self._placed.items() if each in reachable}
            ownership.review(placed, views, may_take, now)
            company.liveness.watch_closely(ownership.heir_to)
            if ours != self.claims:
                company.flows.note_move()
        if ownership.orders and now - self._ordered >= _ORDER_SECONDS:
            self._ordered = now
            for name, datagram in ownership.orders:
                company.liveness.send(name, datagram)

    def _note_changes(self, views: Mapping[str, View], now: float) -> None:
        for name, view in views.items():
            was = self._views.get(name, view)
            if was == view:
                continue
            changed = was.claims.keys() ^ view.claims.keys()
            if (was.is_dead and not view.is_dead) or not changed.isdisjoint(self.claims):
                self._ownership.announce_again(now)
            if changed or (was.is_dead, was.wants_vips) != (view.is_dead, view.wants_vips):
                self._company.flows.note_move()
