"""The schema of a scenario file. Work is counted in mean sessions."""

import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from dispatcher.model.base import Duration, Fraction, Model, Name
from dispatcher.model.errors import InvalidError
from dispatcher.model.policy import Policy

BUILT_IN = Path(__file__).with_name("scenarios.yaml")
TICK = 0.2
MAX_BACKENDS = 1024
MAX_SESSIONS = 200_000
"""In one run of a scenario."""
MAX_READINGS = 2_000_000

Span = Annotated[Duration, Field(ge=TICK)]


class Machines(Model):
    """Devices of one size."""

    count: Annotated[int, Field(ge=1, le=MAX_BACKENDS)] = 1
    capacity: Annotated[float, Field(ge=0.1, le=10**6)]
    """How many mean sessions overload one."""
    pods: Annotated[int, Field(ge=1, le=64)] = 1
    """The backends that share each."""


class Kind(Model):
    cost: Annotated[float, Field(ge=0.001, le=1000)] = 1
    """Against the other kinds."""
    share: Annotated[float, Field(gt=0, le=1000)] = 1


class Sessions(Model):
    load: Annotated[float, Field(ge=0, le=4)] = 0
    """The work that arrives, as a fraction of what the machines can do."""
    lasting: Span = 60
    """The mean of a log-normal length."""
    burst: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many arrive together."""
    at_once: Annotated[int, Field(ge=0, le=5000)] = 0
    """Clients that all connect at the start, and stay."""
    kinds: Annotated[tuple[Kind, ...], Field(min_length=1, max_length=64)] = (Kind(),)
    ramp: Duration = 1
    """A session does no work for this long."""


class Neighbours(Model):
    """Work on each machine that no balancer placed. It comes and goes at random."""

    load: Annotated[float, Field(ge=0, le=0.9)] = 0
    busy: Span = 300
    idle: Span = 700


class Readings(Model):
    noise: Fraction = 0.02
    delay: Annotated[Duration, Field(le=60)] = TICK


class Scenario(Model):
    name: Name
    machines: Annotated[tuple[Machines, ...], Field(min_length=1, max_length=64)]
    ready_within: Duration = 0
    """Each machine becomes ready at a random time up to this."""
    sessions: Sessions
    neighbours: Neighbours = Neighbours()
    readings: Readings = Readings()
    policy: Policy = Policy()
    duration: Span = 1500
    warm_up: Duration = 300
    """The first part, which is not scored."""

    @property
    def ticks(self) -> int:
        return round(self.duration / TICK)

    @property
    def backends(self) -> int:
        return sum(each.count * each.pods for each in self.machines)

    @property
    def arrivals(self) -> int:
        """About how many sessions one run has."""
        capacity = sum(each.count * each.capacity for each in self.machines)
        steady = self.sessions.load * capacity * self.duration / self.sessions.lasting
        return math.ceil(steady) + self.sessions.at_once

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        backends, arrivals = self.backends, self.arrivals
        if self.policy.rules or self.policy.target or self.policy.rebalance:
            raise ValueError("expected a policy with no rules, target or rebalance")
        if self.warm_up >= self.duration:
            raise ValueError("expected a duration longer than warmUp")
        if not arrivals:
            raise ValueError("expected sessions.load or sessions.atOnce")
        if backends > MAX_BACKENDS:
            raise ValueError(f"expected at most {MAX_BACKENDS:,} backends")
        if arrivals > MAX_SESSIONS:
            raise ValueError(f"expected at most {MAX_SESSIONS:,} sessions, not {arrivals:,.0f}")
        if self.ticks * max(backends, 8) > MAX_READINGS:
            longest = MAX_READINGS * TICK / max(backends, 8)
            raise ValueError(f"expected a duration of at most {longest:.0f}s for these backends")
        return self


class ScenarioFile(Model):
    scenarios: Annotated[tuple[Scenario, ...], Field(min_length=1, max_length=64)]

    def named(self, names: list[str] | None) -> list[Scenario]:
        """All of them, if no name is given."""
        known = [each.name for each in self.scenarios]
        if unknown := [name for name in names or () if name not in known]:
            raise InvalidError(f"no scenario {unknown[0]!r}; expected one of {', '.join(known)}")
        return [each for each in self.scenarios if not names or each.name in names]
