"""Learning what a session costs, as a fraction of each resource of each backend.

Usage divided by sessions would blame them for a neighbour's load, or a model's memory, so it is
only a ceiling. The cost is the slope of *changes* in usage against changes in sessions. Each is
measured over a span that ends, if it can, when every start and end has had time to show.
"""

import numpy as np

from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts
from dispatcher.placement.columns import GAUGES, IS_MEMORY, Columns, Floats, Ints, column
from dispatcher.placement.experience import PRIOR, Experience
from dispatcher.placement.fleet import Fleet
from dispatcher.placement.history import SLOT
from dispatcher.placement.readings import Readings
from dispatcher.placement.sharing import Sharing

_GUESS = np.where(IS_MEMORY, 0.01, 0.05).astype(np.float32)
_MEMORY = 300
"""Evidence fades over this many starts and ends."""
_SATURATED = 0.98
_OUTLIER = 4
"""A change of more than this many sessions' cost is likely a neighbour's."""
_FAIR_TRIAL = 30
"""After this many sessions, a backend that seems small has half the benefit of the doubt."""
_MEAN_OVER = 600.0
_SLACK = np.float32(0.1)


class Costs(Columns):
    evidence = column(0, GAUGES)
    """How many starts and ends have been measured."""
    measured = column(0, GAUGES)
    """Their mean cost."""
    scatter = column(0, GAUGES)
    """The mean square of their deviations from it."""

    cost = column(_GUESS, GAUGES)
    """The best estimate."""
    known = column(False, GAUGES, dtype=bool)
    """Whether that is more than a guess."""
    hope = column(1, GAUGES)
    """The part of `cost` that may prove real. A backend whose first sessions were heavy seems
    small, and with no more sessions it would never show otherwise."""
    bound = column(1, GAUGES)
    """What a session is unlikely to exceed on average, given how little has been measured."""
    batch = column(2, GAUGES)
    """How many sessions that evidence can vouch for, however cheap they seem."""

    # Fading sums, while there are sessions.
    usage_seconds = column(0, GAUGES)
    session_seconds = column(0, GAUGES)

    # Where the current span began.
    began = column(np.nan, GAUGES, dtype=np.float64)
    usage = column(0, GAUGES)
    shown = column(0, GAUGES)
    doubt = column(0, GAUGES)
    changes = column(0, GAUGES)
    all_changes = column(0, dtype=np.int64)

    def learn(
        self, readings: Readings, counts: Counts, sharing: Sharing, unsettled: Floats, lag: Floats
    ) -> None:
        """Call once a slot. `unsettled` counts the starts and ends of the last `lag` seconds."""
        all_changes = 2 * counts.started - counts.sessions
        self.changes += (all_changes - self.all_changes).astype(np.float32)
        self.all_changes = all_changes
        shown = sharing.siblings.total(readings.shown)
        doubt = sharing.siblings.total(np.tile(unsettled, (GAUGES, 1)))

        seconds = (readings.live & (shown > 0)) * np.float32(SLOT)
        self.usage_seconds += seconds * (readings.usage - self.usage_seconds / _MEAN_OVER)
        self.session_seconds += seconds * (shown - self.session_seconds / _MEAN_OVER)

        # A busy backend never settles. Its spans are long, so their blurred ends matter little.
        age = readings.taken - self.began
        ended = readings.live & ~(age <= (doubt > 0) * (4 * lag + 1))
        cells = np.flatnonzero(ended & (shown != self.shown) & (age > 0))
        if len(cells):
            sessions = shown.take(cells) - self.shown.take(cells)
            changes = sharing.siblings.total(self.changes).take(cells)
            blur = doubt.take(cells) ** 2 + self.doubt.take(cells) ** 2
            weight = sessions**2 / np.maximum(changes + blur, abs(sessions))
            self._weigh(cells, readings.usage.take(cells), sessions, weight)

        np.copyto(self.began, readings.taken, where=ended)
        np.copyto(self.began, np.nan, where=readings.missing)
        np.copyto(self.usage, readings.usage, where=ended)
        np.copyto(self.shown, shown, where=ended)
        np.copyto(self.doubt, doubt, where=ended)
        self.changes *= ~ended

    def unexplained(self, readings: Readings, sharing: Sharing) -> Floats:
        """How far usage has risen in this span, beyond the sessions that are taken to show."""
        sessions = sharing.siblings.total(readings.shown) - self.shown
        rise = readings.usage - self.usage - self.cost * sessions
        return np.where(readings.live & ~np.isnan(self.began), rise, np.float32(0))

    def _weigh(self, cells: Ints, usage: Floats, sessions: Floats, weight: Floats) -> None:
        """Add one span of each of `cells` to its running mean and scatter."""
        before, cost = self.usage.take(cells), self.cost.take(cells)
        measured, evidence = self.measured.take(cells), self.evidence.take(cells)
        slope = (usage - before) / sessions
        novice = evidence < PRIOR
        # A gauge that is stuck at its top can show that sessions cost more, but never less.
        weight = weight * ((np.maximum(usage, before) < _SATURATED) | (novice & (slope > cost)))
        utmost = np.where(novice, 1, _OUTLIER * cost + 0.02)
        error = np.clip(slope - measured, -utmost, utmost)

        evidence = evidence * np.exp(-weight / _MEMORY) + weight
        gain = weight / np.maximum(evidence, 1e-6)
        scatter = self.scatter.take(cells) + gain * error**2 * abs(sessions)
        self.evidence.put(cells, evidence)
        self.measured.put(cells, measured + gain * error)
        self.scatter.put(cells, (1 - gain) * scatter)

    def estimate(
        self, fleet: Fleet, experience: Experience, loads: Loads, sharing: Sharing, brief: Floats
    ) -> None:
        """Weigh each backend's own evidence against its Service's, and that against a guess."""
        size = experience.sizes(fleet, loads)
        # Capped, so that the busiest backend does not speak for all.
        experience.absorb(fleet, self.measured * size, np.minimum(self.evidence, PRIOR))

        pooled = np.minimum(experience.evidence, PRIOR).take(fleet.service, axis=1)
        stated = fleet.stated_cost >= 0
        learned = pooled >= 1
        # Sessions that come and go within moments are not the heavy kind that the guess fears.
        guess = np.where(stated, fleet.stated_cost, _GUESS / (size * (1 + brief)))
        prior = np.where(learned, experience.cost.take(fleet.service, axis=1) / size, guess)
        # Sessions that all cost the same soon need no second opinion.
        unsure = np.minimum(
            2 * self.scatter / (self.measured**2 + 1e-9) + 2 / (1 + self.evidence), 1
        )
        say = np.maximum(pooled, 1) * unsure / (1 + self.evidence / (2 * PRIOR))
        cost = (self.measured * self.evidence + prior * say) / (self.evidence + say)
        # Err high, and let the ceiling correct that: it is exact where nothing else is running.
        variance = self.scatter + (self.measured - cost) ** 2 * (self.evidence > 0)
        cost += 2 * np.sqrt(variance / (self.evidence + say))
        most = (self.usage_seconds + _SLACK) / (self.session_seconds + _SLACK)
        np.copyto(most, 1, where=stated & ~learned)
        self.cost = sharing.siblings.mean(np.maximum(np.minimum(cost, np.minimum(most, 1)), 0))
        self.known = learned | stated
        tried = np.maximum(self.evidence, (self.all_changes / 2).astype(np.float32))
        usual = np.clip((sharing.siblings.mean(prior) + 1e-4) / (self.cost + 1e-4), 0.1, 1)
        self.hope = usual ** (_FAIR_TRIAL / (_FAIR_TRIAL + tried))

        if fleet.waits.any():
            # An untried backend may be a quarter the size of the others, or fit only two sessions.
            trials = 1 + np.maximum(self.evidence, self.shown) + brief
            trusted = fleet.states_cost & ~learned
            feared = np.maximum(self.cost, self.measured) * (1 + 3 / trials)
            self.bound = np.where(trusted, self.cost, feared)
            self.batch = np.where(trusted, np.inf, 2 * trials**2)
