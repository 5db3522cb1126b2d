"""This node's claims to VIPs: taking them, announcing them, and giving them up."""

import logging
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping

from dispatcher.model.pool import Claim, Segment
from dispatcher.model.service import Address
from dispatcher.pool.kernel import Vips
from dispatcher.pool.keys import Keys
from dispatcher.pool.succession import Succession, View

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.5  # what each heir gives those before it, whose daemons may have just died
_ANNOUNCE_AFTER = (0.0, 0.1, 0.3, 1.0, 2.0)  # one may be lost, or crossed by the old owner's answer
_YIELDED_SECONDS = 1.5  # a node that tells us to yield is alive, even if it cannot hear us


class Ownership:
    def __init__(self, name: str, vips: Vips, keys: Keys) -> None:
        self._name, self._vips, self._keys = name, vips, keys
        self.claims = vips.claims(name)
        self.latest = dict(self.claims)
        """The highest claim that we know of, held or not."""
        self.heir_to: set[str] = set()
        """The owners whose VIPs would pass to us."""
        self.orders: list[tuple[str, bytes]] = []
        """For each node that may still answer for a VIP of ours, what makes its datapath stop."""
        self._waiting: dict[Address, float] = {}
        self._announcements: dict[Address, list[float]] = {}
        self._yields, self._yielded = vips.yields, -_YIELDED_SECONDS

    @property
    def is_busy(self) -> bool:
        """Whether there is something to do, even if no peer has changed."""
        return bool(self._waiting or self._announcements) or self._yields != self._vips.yields

    def review(
        self,
        reachable: Mapping[Segment, Collection[Address]],
        views: Mapping[str, View],
        may_take: Callable[[Segment, bool], bool],
        now: float,
    ) -> None:
        """Our own view must share `claims`. `may_take` is told if the VIP has lost its owner."""
        self._notice_yields(now)
        self.keep_only(set().union(*reachable.values()), "its LAN cannot be reached")
        for view in views.values():
            for vip, claim in view.claims.items():
                self.latest[vip] = max(claim, self.latest.get(vip, claim))

        waiting, self._waiting, self.heir_to = self._waiting, {}, set()
        for segment, vips in reachable.items():
            rules = Succession(segment.network, views)
            for vip in vips:
                latest = self.latest.get(vip)
                is_orphan = latest is not None and not rules.is_held(vip, latest)
                if latest and not is_orphan:
                    self._defer_to(vip, latest, rules)
                if (place := rules.place_in_line(self._name, vip, latest)) is not None:
                    self._waiting[vip] = waiting.get(vip, now)
                    if self._is_our_turn(vip, place, now) and may_take(segment, is_orphan):
                        self._take(vip, rules, now)
                self._announce(vip, segment, now)
        self.orders = list(self._orders(views))

    def keep_only(self, vips: set[Address], why: str) -> None:
        for vip in self.claims.keys() - vips:
            self._release(vip, why)

    def announce_again(self, now: float) -> None:
        """After a partition, hosts on its other side have learned another owner."""
        self._announcements = {vip: [now + each for each in _ANNOUNCE_AFTER] for vip in self.claims}

    def renew(self, now: float) -> None:
        """Write our claims again, after a change of key or of interface."""
        self._notice_yields(now)
        for vip in self.claims:
            self._write(vip)
        self.announce_again(now)

    def _defer_to(self, vip: Address, claim: Claim, rules: Succession) -> None:
        if claim != self.claims.get(vip, claim):
            self._release(vip, f"{claim.owner} has a higher claim")
        heirs = (name for name in rules.heirs_of(claim.owner) if name != claim.owner)
        if next(heirs, None) == self._name:
            self.heir_to.add(claim.owner)

    def _is_our_turn(self, vip: Address, place: int, now: float) -> bool:
        was_ours = vip in self.latest and self.latest[vip].owner == self._name
        is_ousted = was_ours and now - self._yielded < _YIELDED_SECONDS
        return now - self._waiting[vip] >= place * _TURN_SECONDS and not is_ousted

    def _notice_yields(self, now: float) -> None:
        if self._yields != self._vips.yields:
            self._yields, self._yielded = self._vips.yields, now
            self.keep_only(set(self._vips.claims(self._name)), "a peer has a higher claim")

    def _take(self, vip: Address, rules: Succession, now: float) -> None:
        latest = self.latest.get(vip)
        self.claims[vip] = self.latest[vip] = Claim(
            epoch=latest.epoch + 1 if latest else 1,
            owner=self._name,
            nonce=secrets.randbits(63),
            is_provisional=latest is None and rules.first_choice(vip) != self._name,
        )
        self._write(vip)
        self._announcements[vip] = [now + each for each in _ANNOUNCE_AFTER]
        del self._waiting[vip]
        log.info("answering for %s%s", vip, f", after {latest.owner}" if latest else "")

    def _write(self, vip: Address) -> None:
        claim = self.claims[vip]
        self._vips.own(vip, claim, next(self._yield_tokens(vip, claim), 0))

    def _release(self, vip: Address, why: str) -> None:
        self._vips.disown(vip)
        del self.claims[vip]
        self._announcements.pop(vip, None)
        log.info("no longer answering for %s: %s", vip, why)

    def _announce(self, vip: Address, segment: Segment, now: float) -> None:
        if (times := self._announcements.get(vip)) and times[0] <= now:
            self._vips.announce(vip, segment)
            times[:] = [each for each in times if each > now]
            if not times:
                del self._announcements[vip]

    def _orders(self, views: Mapping[str, View]) -> Iterator[tuple[str, bytes]]:
        for name, view in views.items():
            for vip in view.claims.keys() & self.claims.keys():
                if view.claims[vip] < self.claims[vip]:
                    for token in self._yield_tokens(vip, view.claims[vip]):
                        yield name, self._vips.signal("YIELD", token, vip)

    def _yield_tokens(self, vip: Address, claim: Claim) -> Iterator[int]:
        """Each is good against this one claim, so replaying it gains nothing."""
        message = f"yield {vip} {claim.epoch} {claim.owner} {claim.nonce}".encode()
        return (int.from_bytes(each[:8]) for each in self._keys.signatures(message))
