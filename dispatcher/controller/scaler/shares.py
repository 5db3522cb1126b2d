"""How many replicas each target should have now, and the selector that covers them. No I/O."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

from dispatcher.controller.scaler.workload import REFUSED, UNSEEN, Workload
from dispatcher.model.scaler import PoolScalerSpec, TargetState
from dispatcher.placement.division import divide

_EQUALITY = re.compile(r"(?:^|,)([\w./-]+)==?([\w.-]*)(?=,|$)")


def decide(spec: PoolScalerSpec, workloads: Sequence[Workload], now: float) -> None:
    """Set each one's `wanted`. Raises InvalidError, with none set, if the bounds can't be met."""
    for each in workloads:
        each.wanted = None
    members = [each for each in workloads if _takes_part(each)]
    if not members:
        return
    split = partial(divide, spec.replicas, distribution=spec.distribution, balance=spec.balance)
    if strangers := [each for each in members if each.replicas is None]:
        _assume_shares(
            strangers, split(_held(members)), spec.replicas - sum(_held(members).values())
        )

    held = _held(members)
    room = {each.name: each.room for each in members if each.room is not None}
    room |= {each.name: held[each.name] for each in members if each.state in UNSEEN}
    shares = split(held, room=room)

    # A target that lacked room is tried with extra replicas: none is moved until they run.
    if tried := [each for each in members if _is_due(each, spec, now)]:
        hopes = split(held, room={name: room[name] for name in room.keys() - _held(tried)})
        for each in tried:
            shares[each.name] = max(shares[each.name], hopes[each.name])
            if room[each.name] >= hopes[each.name]:
                each.room = None

    for each in members:
        each.wanted = shares[each.name]
    # Growth goes first, so that a target which refuses it costs the others no pods.
    if any(each.change > 0 for each in members):
        for each in members:
            each.wanted = max(shares[each.name], held[each.name])


def common_selector(selectors: Iterable[str]) -> str:
    """Selects the pods of every one, by the labels that they all test for equality."""
    found = [dict(_EQUALITY.findall(each)) for each in selectors if each]
    terms = []
    for key in sorted(set.intersection(*map(set, found)) if found else ()):
        first, *others = values = sorted({each[key] for each in found})
        terms.append(f"{key} in ({','.join(values)})" if others else f"{key}={first}")
    return ",".join(terms)


def _takes_part(workload: Workload) -> bool:
    was_never_valid = workload.state is TargetState.BAD_KUBECONFIG and workload.replicas is None
    return workload.state not in REFUSED and not was_never_valid


def _held(workloads: Iterable[Workload]) -> dict[str, int]:
    return {each.name: each.replicas or 0 for each in workloads}


def _assume_shares(strangers: Iterable[Workload], shares: dict[str, int], unplaced: int) -> None:
    """A cluster that has never answered may hold its share, but no pod is ended on that guess."""
    for each in strangers:
        each.replicas = max(min(shares[each.name], unplaced), 0)
        unplaced -= each.replicas


def _is_due(workload: Workload, spec: PoolScalerSpec, now: float) -> bool:
    is_short = workload.is_ours and workload.room is not None
    return is_short and now - workload.short_at >= spec.retry_after
