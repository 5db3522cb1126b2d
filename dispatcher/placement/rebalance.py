"""When to end a session so that its client reconnects to a backend with room."""

import numpy as np

from dispatcher.placement.columns import Columns, Flags, column
from dispatcher.placement.explain import Outcome
from dispatcher.placement.fleet import Watched


class Rebalancer(Columns):
    strained_since = column(np.inf, dtype=np.float64)
    evicted = column(-np.inf, dtype=np.float64)

    def observe(self, now: float, strained: Flags) -> None:
        self.strained_since = np.where(strained, np.minimum(self.strained_since, now), np.inf)

    def choose(self, now: float, watched: Watched, outcome: Outcome, lag: float) -> int | None:
        """The row of this Service that should lose a session now, if any."""
        rule, rows = watched.roster.service.policy.rebalance, watched.rows
        if not rule or now < self.evicted[rows].max(initial=-np.inf) + 60 / rule.per_minute:
            return None
        # The last eviction may have been enough, and a lone session would strain any backend.
        due = rows[
            (now >= self.strained_since[rows] + rule.after)
            & (now >= self.evicted[rows] + lag)
            & (outcome.held[rows] > 1)
        ]
        welcoming = outcome.has_room & outcome.up
        for row in due[np.argsort(self.evicted[due], kind="stable")].tolist():
            groups = [list(group) for group in watched.roster.groups.values() if row in group]
            if groups and not welcoming[row] and all(welcoming[group].any() for group in groups):
                self.evicted[row] = now
                return int(row)
        return None
