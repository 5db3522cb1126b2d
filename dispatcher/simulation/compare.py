"""Runs scenarios against every balancer, in as many processes as there are cores."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import get_context
from signal import SIG_IGN, SIGINT, signal

import numpy as np

from dispatcher.datapath.build import require_root
from dispatcher.datapath.sandbox import Sandbox
from dispatcher.simulation.headroom import Headroom
from dispatcher.simulation.rivals import ORACLE, RIVALS, Oracle
from dispatcher.simulation.scenario import MAX_BACKENDS, MAX_SESSIONS, Scenario
from dispatcher.simulation.workload import Workload
from dispatcher.simulation.world import Score, World

HEADROOM = "Headroom"


@dataclass(frozen=True, slots=True)
class Comparison:
    scenario: Scenario
    scores: dict[str, Score]
    """By balancer."""

    @property
    def overloaded(self) -> dict[str, float]:
        """The mean over the seeds."""
        return {name: float(score.overloaded.mean()) for name, score in self.scores.items()}

    @property
    def excess(self) -> float | None:
        """Headroom's excess over the oracle, against the best rival's. None if that has none."""
        means = self.overloaded
        rival = min(means[name] for name in RIVALS) - means[ORACLE]
        return (means[HEADROOM] - means[ORACLE]) / rival if rival > 0.05 else None


def compare(scenarios: Sequence[Scenario], seeds: range) -> Iterator[Comparison]:
    """Needs root, to load the C."""
    require_root()
    batches = [_batches(scenario, seeds) for scenario in scenarios]
    # A process for each batch, whose exit frees the programs and their maps.
    context = get_context("spawn")
    with context.Pool(initializer=signal, initargs=(SIGINT, SIG_IGN), maxtasksperchild=1) as pool:
        results = pool.imap(_run, [batch for each in batches for batch in each])
        for scenario, own in zip(scenarios, batches, strict=True):
            parts = [next(results) for _ in own]
            joined = {
                name: Score(*np.concatenate([part[name] for part in parts], axis=1))
                for name in parts[0]
            }
            yield Comparison(scenario, joined)


def _batches(scenario: Scenario, seeds: range) -> list[tuple[Scenario, range]]:
    size = min(MAX_BACKENDS // scenario.backends, MAX_SESSIONS // scenario.arrivals) or 1
    return [(scenario, seeds[first : first + size]) for first in range(0, len(seeds), size)]


def _run(batch: tuple[Scenario, range]) -> dict[str, Score]:
    workload = Workload(*batch)
    sandbox = asyncio.run(Sandbox.create(max_flows=2 * MAX_SESSIONS, seed=workload.seeds[0]))
    return {
        **{name: World(workload).run(rival(workload)) for name, rival in RIVALS.items()},
        HEADROOM: World(workload).run(Headroom(workload, sandbox)),
        ORACLE: World(workload).run(Oracle(workload)),
    }
