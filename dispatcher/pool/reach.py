"""Whether this node can reach its LAN. One that cannot owns nothing."""

from collections.abc import Collection

from dispatcher.model.pool import Segment
from dispatcher.pool.kernel import Vips, Ways

_ASK_SECONDS = 0.25
_MOST_UNANSWERED = 4
_SETTLING_SECONDS = 2.0  # after a link returns, peers look dead until they have been found again


class Reach:
    """A peer's answer is proof. Failing that, neighbours are asked, and any ARP or NDP will do."""

    def __init__(self, vips: Vips, ways: Ways) -> None:
        self._vips, self._ways = vips, ways
        self._heard = vips.neighbours_heard
        self._asked, self._unanswered = 0.0, 0
        self._lost: dict[int, float] = {}
        self._is_alone = False
        self._is_proved = True
        """Since the last peer fell silent. Until then, it may be our own link that has failed."""

    def update(self, segments: Collection[Segment], *, is_alone: bool, now: float) -> list[Segment]:
        """The segments that can be reached."""
        heard, self._heard = self._heard, self._vips.neighbours_heard
        was_alone = self._is_alone
        self._is_alone = is_alone and any(each.gateways for each in segments)
        if not self._is_alone or (was_alone and heard != self._heard):
            self._is_proved, self._unanswered = True, 0
        elif not was_alone:
            self._is_proved, self._asked = False, 0.0
        if self._is_alone and now - self._asked >= _ASK_SECONDS:
            self._asked, self._unanswered = now, self._unanswered + 1
            for segment in segments:
                self._ways.ask_around(segment)
        is_cut_off = self._unanswered > _MOST_UNANSWERED
        lost = {each.ifindex for each in segments if is_cut_off or not each.has_carrier}
        self._lost.update(dict.fromkeys(lost, now))
        return [each for each in segments if each.ifindex not in lost]

    def is_sure_of(self, segment: Segment, now: float) -> bool:
        """Whether a peer's silence is its own fault, and not our link's."""
        lost = self._lost.get(segment.ifindex)
        return self._is_proved and (lost is None or now - lost > _SETTLING_SECONDS)
