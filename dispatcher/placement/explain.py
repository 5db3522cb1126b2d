"""Why each backend has its share, in words."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from dispatcher.model.plan import Plan
from dispatcher.model.policy import Algorithm, Policy
from dispatcher.model.status import BackendState, Verdict
from dispatcher.placement.columns import GAUGE_NAMES, Flags, Floats
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.headroom import Headroom
from dispatcher.placement.learner import Learner


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a tick decided, and from what."""

    plan: Plan
    headroom: Headroom
    held: Floats
    up: Flags
    has_room: Flags
    appetite: Floats
    cold: Floats


def explain(
    watched: Watched, outcome: Outcome, fleet: Fleet, learner: Learner
) -> dict[int, Verdict]:
    policy, rows = watched.roster.service.policy, watched.rows
    costs, readings = learner.costs, learner.readings
    shares = _shares(watched, outcome)
    # Plain lists, since NumPy is slow at handing out one number at a time.
    cost = np.where(costs.known[:, rows], costs.cost[:, rows], np.nan).T.tolist()
    usage = np.where(readings.live[:, rows], readings.usage[:, rows], np.nan).T.tolist()
    fits = outcome.headroom.fits[:, rows]
    used = np.where(readings.live[:, rows], readings.usage[:, rows] / fleet.limit[:, rows], -1)
    by_use = outcome.headroom.over[rows] | (np.isinf(fits.min(0)))
    scarcest = np.where(by_use, used.argmax(0), fits.argmin(0)).tolist()
    missing = readings.missing[:, rows].T.tolist()
    limits, any_cost = (each[scarcest, rows].tolist() for each in (fleet.limit, costs.cost))
    least_fit = (fits / outcome.headroom.sharers[:, rows]).min(0)
    rooms = np.where(outcome.headroom.over[rows], 0, least_fit).tolist()

    verdicts = {}
    for index, member in enumerate(watched.roster.members):
        row, gauge = member.row, scarcest[index]
        binding, room, notes = None, None, []
        if not fleet.heeds_load[row]:
            notes.append(f"{policy.algorithm} goes by weight alone")
        elif (reading := usage[index][gauge]) >= 0:
            binding, limit = GAUGE_NAMES[gauge], limits[index]
            relation = "over its limit of" if reading > limit else "of a limit of"
            notes.append(f"{binding} is at {reading:.0%}, {relation} {limit:.0%}")
            guess = (limit - reading) / max(any_cost[index], 1e-6)
            room = round(max(rooms[index] if rooms[index] < np.inf else guess, 0), 1)
        else:
            notes.append("no load is known, so it goes by sessions and weight")
        if lost := list(compress(GAUGE_NAMES, missing[index])):
            notes.append(f"no reading of {', '.join(lost)}, which is not taken for idle")
        if policy.target and fleet.heeds_load[row] and outcome.headroom.off_target[row]:
            binding, room = policy.target.metric, 0
            notes.insert(0, f"{binding} misses its target")
        if policy.max_sessions and outcome.plan.capacity[row] >= policy.max_sessions:
            binding, left = "maxSessions", max(policy.max_sessions - float(outcome.held[row]), 0)
            room = None if room is None else left
            notes.append(f"holds {outcome.held[row]:.0f} of at most {policy.max_sessions} sessions")

        state, remark = _state(row, outcome, fleet, policy, shares[index])
        if not member.backend.weight:
            remark = "its weight is 0"
        verdicts[row] = Verdict(
            state=state,
            share=shares[index],
            room=room,
            binding=binding,
            session_cost={
                name: round(each, 5)
                for name, each in zip(GAUGE_NAMES, cost[index], strict=True)
                if each > 0
            },
            reason="; ".join([remark, *notes] if remark else notes),
        )
    return verdicts


def _state(
    row: int, outcome: Outcome, fleet: Fleet, policy: Policy, share: float
) -> tuple[BackendState, str]:
    if not fleet.willing[row]:
        return BackendState.DRAINING, "draining"
    if not outcome.up[row]:
        if outcome.plan.usable[row]:
            return BackendState.DOWN, "every backend fails its check, so all still get sessions"
        return BackendState.DOWN, "fails its health check"
    if not outcome.has_room[row]:
        return BackendState.FULL, "full, but so are the others" if share else "full"
    if not share and policy.algorithm is Algorithm.SQUEEZE:
        return BackendState.READY, "in reserve until the backends before it are full"
    if not share and policy.devices:
        return BackendState.READY, "in reserve while a preferred device has room"
    if outcome.cold[row] and policy.algorithm is not Algorithm.HASH:
        return BackendState.READY, "starting slowly"
    return BackendState.READY, ""


def _shares(watched: Watched, outcome: Outcome) -> list[float]:
    """Each group is taken to get an equal part of the sessions."""
    shares = np.zeros(len(outcome.up))
    for members in watched.roster.groups.values():
        rows = np.array(members, np.intp)
        rows = rows[outcome.plan.usable[rows]]
        if (roomy := rows[outcome.has_room[rows]]).size:
            rows = roomy[outcome.plan.tier[roomy] == outcome.plan.tier[roomy].min()]
        shares[rows] += outcome.appetite[rows] / outcome.appetite[rows].sum()
    return [float(share) for share in shares[watched.rows] / (shares.sum() or 1)]
