"""All that is learned from watching sessions and load together."""

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts
from dispatcher.placement.columns import Floats, Ints
from dispatcher.placement.costs import Costs, Experience
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.history import History, Lags
from dispatcher.placement.memory import ServiceMemory, lessons, recall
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

    def grow(self, rows: int, services: int) -> None:
        for by_row in (self._history, self.readings, self.costs):
            by_row.grow(rows)
        for by_service in (self._experience, self.lags):
            by_service.grow(services)

    def reset(self, rows: Ints) -> None:
        for by_row in (self._history, self.readings, self.costs):
            by_row.reset(rows)

    def begin_service(self, number: int, memory: ServiceMemory) -> None:
        experience = self._experience
        experience.reset([number])
        self.lags.reset([number])
        self.lags.start[number], self.lags.end[number] = memory.start_lag, memory.end_lag
        recall(memory.typical, experience.cost[:, number], experience.evidence[:, number])

    def begin_rows(self, rows: dict[int, str], memory: ServiceMemory, counts: Counts) -> None:
        self._history.begin(np.fromiter(rows, np.intp), counts)
        for row, name in rows.items():
            if known := memory.backends.get(name):
                recall(known, self.costs.measured[:, row], self.costs.evidence[:, row])
        self._estimate_due = True

    def remember(self, watched: Watched) -> ServiceMemory:
        rows, number, experience = watched.rows, watched.number, self._experience
        backends = lessons(self.costs.measured[:, rows], self.costs.evidence[:, rows])
        return ServiceMemory.model_construct(
            start_lag=round(float(self.lags.start[number]), 2),
            end_lag=round(float(self.lags.end[number]), 2),
            typical=lessons(experience.cost[:, [number]], experience.evidence[:, [number]])[0],
            backends={
                member.backend.name: known
                for member, known in zip(watched.roster.members, backends, strict=True)
                if known
            },
        )

    def observe(
        self, now: float, elapsed: float, loads: Loads, counts: Counts, sharing: Sharing
    ) -> None:
        fleet, history, readings = self._fleet, self._history, self.readings
        readings.update(loads, elapsed)
        new_slot = history.is_due(now)
        if new_slot:
            history.record(now, counts, readings.rise())
            self.lags.learn(history, fleet.service)
        start_lag = self.lags.start[fleet.service]
        readings.match(loads, counts, history, start_lag, self.lags.end[fleet.service])
        starts, _ = history.since(np.array([now - _BRIEF_WINDOW]), np.arange(fleet.length), counts)
        self.brief = np.maximum(starts - counts.sessions, 0).astype(np.float32)

        # Learning and estimating take turns, so that no tick pays for both.
        if self._estimate_due:
            self.costs.estimate(fleet, self._experience, loads, readings, self.brief)
            self._estimate_due = False
        elif new_slot:
            self.costs.learn(readings, counts, sharing, start_lag)
            self._estimate_due = True
