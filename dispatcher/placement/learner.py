"""All that is learned from watching sessions and load together."""

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts
from dispatcher.placement.columns import GAUGE_NAMES, Flags, Floats, Ints
from dispatcher.placement.costs import Costs
from dispatcher.placement.experience import Experience
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.history import History
from dispatcher.placement.lags import MAX_LAG, Lags
from dispatcher.placement.memory import Lessons, ServiceMemory
from dispatcher.placement.readings import Readings
from dispatcher.placement.sharing import Sharing

_BRIEF_WINDOW = 2.0


class Learner:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._history, self._experience = History(), Experience()
        self.readings, self.costs, self.lags = Readings(), Costs(), Lags()
        self.brief: Floats = np.zeros(0, np.float32)
        """By row: the sessions of the last moments that are already over."""
        self._estimate_due = True

    @property
    def knows_lag(self) -> Flags:
        """By row."""
        return (self.lags.start < MAX_LAG).take(self._fleet.service)

    def grow(self, rows: int, services: int) -> None:
        for by_row in (self._history, self.readings, self.costs):
            by_row.grow(rows)
        for by_service in (self._experience, self.lags):
            by_service.grow(services)

    def reset(self, rows: Ints) -> None:
        for by_row in (self._history, self.readings, self.costs):
            by_row.reset(rows)

    def begin_service(self, name: str, number: int, memory: ServiceMemory) -> None:
        experience = self._experience
        experience.reset([number])
        self.lags.reset([number])
        self.lags.start[number], self.lags.end[number] = memory.start_lag, memory.end_lag
        self.lags.settled[number] = memory.settled_lag
        experience.unit[:, number] = [memory.units.get(gauge, 0) for gauge in GAUGE_NAMES]
        memory.typical.recall({name: number}, experience.cost, experience.evidence)

    def begin_rows(self, rows: dict[str, int], memory: ServiceMemory, counts: Counts) -> None:
        added = np.fromiter(rows.values(), np.intp)
        self.reset(added)
        self._history.begin(added, counts)
        memory.backends.recall(rows, self.costs.measured, self.costs.evidence)
        self._estimate_due = True

    def remember(self, watched: Watched) -> ServiceMemory:
        rows, number, roster = watched.rows, watched.number, watched.roster
        costs, experience = self.costs, self._experience
        names = [member.backend.name for member in roster.members]
        units = zip(GAUGE_NAMES, experience.unit[:, number].tolist(), strict=True)
        return ServiceMemory.model_construct(
            start_lag=round(float(self.lags.start[number]), 2),
            end_lag=round(float(self.lags.end[number]), 2),
            settled_lag=round(float(self.lags.settled[number]), 2),
            typical=Lessons.of(
                [roster.service.name],
                experience.cost[:, [number]],
                experience.evidence[:, [number]],
            ),
            units={gauge: unit for gauge, unit in units if unit},
            backends=Lessons.of(names, costs.measured[:, rows], costs.evidence[:, rows]),
        )

    def observe(
        self, now: float, elapsed: float, loads: Loads, counts: Counts, sharing: Sharing
    ) -> None:
        fleet, history, readings = self._fleet, self._history, self.readings
        readings.update(loads, elapsed)
        new_slot = history.is_due(now)
        if new_slot:
            history.record(now, counts)
            self.lags.learn(fleet, history, readings.rise())
        settled = self.lags.settled[fleet.service]
        # The typical lag ranks best. Where room is a promise, a debit must last to the end.
        start_lag = np.where(
            fleet.acts_on_guess | fleet.refuses, settled, self.lags.start[fleet.service]
        )
        readings.match(loads, counts, history, start_lag, self.lags.end[fleet.service])
        starts, _ = history.since(np.array([now - _BRIEF_WINDOW]), np.arange(fleet.length), counts)
        self.brief = np.maximum(starts - counts.sessions, 0).astype(np.float32)

        if new_slot:
            self.costs.learn(
                readings, counts, sharing, readings.doubt(counts, history, settled), settled
            )
        if new_slot or self._estimate_due:
            self.costs.estimate(fleet, self._experience, loads, sharing, self.brief)
            self._estimate_due = False
