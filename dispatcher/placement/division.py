"""Divides a total between groups: replicas here, and sessions in the kernel, by the same ladders.

A group's ladder gives each of its units a priority, which never falls as the group grows. The
lowest priorities are served. So a larger total only ever adds to what each group has.
"""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from math import inf

from dispatcher.model.division import Balance, BalanceType, Distribution, DistributionType
from dispatcher.model.errors import InvalidError
from dispatcher.model.plan import UNLIMITED, Rung

Ladder = tuple[Rung, ...]

UNNAMED = ""
"""The group of backends that lack the label. It is served after all others."""

_BAND = 2.0**44
"""Sets the rungs apart: 16 million sessions at the longest step stay within one."""


def ladders(
    groups: Sequence[str], distribution: Distribution, balance: Balance | None
) -> dict[str, Ladder]:
    """Under `Ordered`, the groups that `order` leaves out follow it as they come."""
    assured, soft, hard = _bounds(balance)
    overrides = {each.name: each.weight for each in distribution.overrides}
    is_weighted = distribution.type is DistributionType.WEIGHTED
    default = distribution.default_weight if is_weighted else 1
    weights = {name: overrides.get(name, default) for name in groups if name != UNNAMED}
    heaviest = max([1, *weights.values()])
    places = {name: n for n, name in enumerate(dict.fromkeys([*distribution.order, *groups]))}

    def ladder(name: str) -> Ladder:
        if name == UNNAMED:
            return (Rung(hard, 3 * _BAND, 0),)
        if distribution.type is DistributionType.ORDERED:
            base, step = float(places[name]), 0.0
        else:
            step = heaviest / max(weights[name], 1)
            base = step / 2  # Webster's method, which favours neither large groups nor small.
        ends = (assured, soft, hard) if weights[name] else (assured,)
        return tuple(
            Rung(end, band * _BAND + base, step)
            for band, end in enumerate(ends)
            if not band or end > ends[band - 1]
        )

    return {name: ladder(name) for name in groups}


def priority(ladder: Ladder, held: int) -> float:
    """Of a group's next unit; infinite if it may have no more."""
    return next((each.base + each.step * held for each in ladder if held < each.until), inf)


def divide(
    total: int,
    held: Mapping[str, int],
    distribution: Distribution,
    balance: Balance | None = None,
    *,
    room: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Divide `total` between the groups of `held`, moving as little of what they hold as it can.

    A group gets more than its `room` only to reach `min`, or when no other has any.
    Raises InvalidError if the bounds can't be met.
    """
    least = balance.limit_range.min if balance and balance.limit_range else 0
    if total < least * len(held):
        raise InvalidError(
            f"a min of {least} in each of {len(held)} needs {least * len(held)}, not {total}"
        )
    never_moves = balance is not None and balance.type is BalanceType.NONE

    def claims(place: int, name: str, ladder: Ladder) -> Iterator[tuple[tuple[float, ...], str]]:
        fits = max((room or {}).get(name, total), least)
        for n in count():
            urgency, is_new, lacks_room = priority(ladder, n), n >= held[name], n >= fits
            if never_moves and not is_new:
                yield (False, False, lacks_room, urgency, place), name
            elif urgency == inf:
                return
            else:  # Between two groups that lack room, moving would gain nothing.
                yield (True, lacks_room, lacks_room and is_new, urgency, is_new, place), name

    by_group = ladders(list(held), distribution, balance).items()
    queue = heapq.merge(*(claims(place, *group) for place, group in enumerate(by_group)))
    parts = Counter(name for _, name in islice(queue, total))
    if parts.total() < total:
        raise InvalidError(f"the bounds and weights allow {parts.total()} in all, not {total}")
    return {name: parts[name] for name in held}


def _bounds(balance: Balance | None) -> tuple[int, int, int]:
    """`LimitRange` is `Classful` without a soft limit."""
    assured, soft, hard = 0, None, None
    if balance and (limits := balance.limit_range):
        assured, hard = limits.min, limits.max
    elif balance and (classes := balance.classful):
        assured, soft, hard = classes.assured, classes.soft_limit, classes.hard_limit
    hard = UNLIMITED if hard is None else hard
    return assured, hard if soft is None else soft, hard
