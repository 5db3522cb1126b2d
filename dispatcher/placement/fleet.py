"""What is configured, by row."""

from dataclasses import dataclass

import numpy as np

from dispatcher.model.division import DistributionType
from dispatcher.model.load import Gauge, Usage
from dispatcher.model.plan import UNLIMITED, Roster
from dispatcher.model.policy import Algorithm, Device, Limits, WhenFull
from dispatcher.placement.columns import GAUGES, Columns, Flags, Floats, Ints, column

_LIGHTEST_WEIGHT = 1e-6


@dataclass(frozen=True, slots=True)
class Watched:
    """A Service, with its number in the arrays that are kept by Service."""

    roster: Roster
    number: int
    rows: Ints


class Fleet(Columns):
    service = column(0, dtype=np.intp)
    """0 for a row that belongs to no backend."""
    willing = column(False, dtype=bool)
    """Is neither draining nor of weight 0."""
    weight = column(1)
    """Relative to the mean of its Service."""
    limit = column(1, GAUGES)
    stated_cost = column(np.nan, GAUGES)
    states_cost = column(False, dtype=bool)
    max_sessions = column(UNLIMITED, dtype=np.int64)
    at_least = column(-np.inf)
    at_most = column(np.inf)
    preference = column(0, len(Device), dtype=np.uint16)
    """The place of each `Device` in the policy's `devices`."""
    turn = column(0, dtype=np.uint16)
    """Its place in the order that `Squeeze` fills."""
    heeds_load = column(False, dtype=bool)
    counts_only = column(False, dtype=bool)
    """Is ranked by sessions alone."""
    waits = column(False, dtype=bool)
    refuses = column(False, dtype=bool)
    acts_on_guess = column(False, dtype=bool)
    """May be called full on a guessed cost, because that only delays or redirects a session."""

    services = 1
    """One more than the highest Service number."""

    def configure(self, watched: Watched) -> None:
        rows, policy = watched.rows, watched.roster.service.policy
        backends = [member.backend for member in watched.roster.members]
        weights = np.array([backend.weight for backend in backends], float)
        typical = weights[weights > 0].mean() if weights.any() else 1
        self.reset(rows)
        self.services = max(self.services, watched.number + 1)
        self.service[rows] = watched.number
        self.willing[rows] = [backend.weight > 0 and not backend.drain for backend in backends]
        self.weight[rows] = np.where(weights, np.maximum(weights / typical, _LIGHTEST_WEIGHT), 1)

        limits = _by_gauge(policy.limits)
        limits[Gauge.NODE_CPU :] = limits[[Gauge.CPU, Gauge.MEMORY]]
        self.limit[:, rows] = np.maximum(limits, 1e-3)
        self.stated_cost[:, rows] = _by_gauge(policy.session_cost)
        self.states_cost[rows] = policy.session_cost != Usage()
        self.max_sessions[rows] = policy.max_sessions or UNLIMITED
        if policy.target and policy.target.at_least is not None:
            self.at_least[rows] = policy.target.at_least
        if policy.target and policy.target.at_most is not None:
            self.at_most[rows] = policy.target.at_most

        squeezes = policy.algorithm is Algorithm.SQUEEZE
        heeds_load = policy.algorithm not in (Algorithm.HASH, Algorithm.RANDOM)
        waits = policy.when_full is WhenFull.WAIT
        ordered = policy.distribution and policy.distribution.type is DistributionType.ORDERED
        has_next = squeezes or policy.devices or ordered or watched.roster.service.has_sites
        overflows = policy.when_full is WhenFull.SPREAD and bool(has_next)
        self.heeds_load[rows] = heeds_load
        self.counts_only[rows] = not squeezes and policy.algorithm is not Algorithm.BALANCE
        self.waits[rows] = waits
        self.refuses[rows] = policy.when_full is WhenFull.REJECT
        self.acts_on_guess[rows] = waits or overflows
        if heeds_load and policy.devices:
            self.preference[:, rows] = [[(*policy.devices, each).index(each)] for each in Device]
        if squeezes:
            order = sorted(range(len(rows)), key=lambda each: (-weights[each], backends[each].name))
            self.turn[rows[order]] = np.arange(len(rows))

    def total(self, values: Floats | Flags) -> Floats:
        """The sum over each Service, by Service number."""
        return np.bincount(self.service, values, self.services).astype(np.float32)

    def mean(self, values: Floats, among: Flags) -> Floats:
        """For each row, the mean over those of its Service that are `among`; 0 if none is."""
        return (self.total(values * among) / np.maximum(self.total(among), 1)).take(self.service)


def _by_gauge(fractions: Limits | Usage) -> Floats:
    names = (Gauge(index).name.lower() for index in range(GAUGES))
    return np.array([[getattr(fractions, name, None)] for name in names], np.float32)
