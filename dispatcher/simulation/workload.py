"""Everything that chance decides, drawn once so that every balancer meets the same."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dispatcher.simulation.scenario import TICK, Scenario

_SPREAD = 0.8
"""The deviation of the logarithm of a session's length."""


class Client(NamedTuple):
    site: int
    cost: float
    ticks: int


class Workload:
    """A scenario at several sites, one for each seed, which are simulated side by side."""

    def __init__(self, scenario: Scenario, seeds: Sequence[int]) -> None:
        self.scenario, self.seeds = scenario, seeds
        machines = [each for each in scenario.machines for _ in range(each.count)]
        self.capacity = np.array([each.capacity for each in machines])
        self.pods = np.array([each.pods for each in machines])
        self.machine = np.repeat(np.arange(len(machines)), self.pods)
        """The machine under each backend."""
        self.arrivals: dict[int, list[Client]] = defaultdict(list)
        self.crowded = np.zeros((scenario.ticks, len(seeds), len(machines)), bool)
        """Whether a neighbour is busy, by tick, site and machine."""
        self.ready_at = np.zeros((len(seeds), len(machines)))
        for site, seed in enumerate(seeds):
            random = np.random.default_rng(seed)
            self.ready_at[site] = random.uniform(0, scenario.ready_within, len(machines))
            if scenario.neighbours.load:
                self._draw_neighbours(site, random)
            self._draw_clients(site, random)

    def neighbours(self, tick: int) -> NDArray[np.float64]:
        """The work of neighbours, by site and machine."""
        work: NDArray[np.float64] = self.crowded[tick] * self.capacity
        return work * self.scenario.neighbours.load

    def _draw_neighbours(self, site: int, random: np.random.Generator) -> None:
        spec = self.scenario.neighbours
        for machine in range(len(self.capacity)):
            tick, busy = 0, random.random() < spec.busy / (spec.busy + spec.idle)
            while tick < self.scenario.ticks:
                span = int(random.exponential(spec.busy if busy else spec.idle) / TICK) + 1
                self.crowded[tick : tick + span, site, machine] = busy
                tick, busy = tick + span, not busy

    def _draw_clients(self, site: int, random: np.random.Generator) -> None:
        spec, ticks = self.scenario.sessions, self.scenario.ticks
        free = self.capacity @ (1 - self.scenario.neighbours.load * self.crowded[:, site].mean(0))
        bursts = random.poisson(spec.load * free / spec.lasting * TICK / spec.burst, ticks)
        starts = np.repeat(np.arange(ticks), bursts * spec.burst)
        seconds = random.lognormal(np.log(spec.lasting) - _SPREAD**2 / 2, _SPREAD, len(starts))
        lengths = np.maximum(seconds, 2 * spec.ramp + TICK / 2) / TICK
        stays = [(0, ticks)] * spec.at_once + list(zip(starts, np.ceil(lengths), strict=True))

        costs, odds = np.array([(kind.cost, kind.share) for kind in spec.kinds]).T
        odds = odds / odds.sum()
        drawn = random.choice(costs / (costs @ odds), len(stays), p=odds)
        for (start, length), cost in zip(stays, drawn.tolist(), strict=True):
            self.arrivals[int(start)].append(Client(site, cost, int(length)))
