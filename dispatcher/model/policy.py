"""How a Service's sessions are placed. The same schema is a DispatchPolicy's spec."""

from typing import Annotated, Self

from pydantic import Field, IPvAnyNetwork, model_validator

from dispatcher.model.base import Choice, Duration, Fraction, Model, Name, NestedError, PortNumber
from dispatcher.model.division import Balance, BalanceType, SessionDistribution
from dispatcher.model.health import HealthCheck
from dispatcher.model.load import ReportedLoad, Usage


class Algorithm(Choice):
    BALANCE = "Balance"
    SQUEEZE = "Squeeze"
    ROUND_ROBIN = "RoundRobin"
    LEAST_SESSIONS = "LeastSessions"
    HASH = "Hash"
    RANDOM = "Random"


class Device(Choice):
    GPU = "gpu"
    VPU = "vpu"
    CPU = "cpu"


class WhenFull(Choice):
    SPREAD = "Spread"
    REJECT = "Reject"
    WAIT = "Wait"


class Limits(Model):
    """The fraction of each resource past which a backend is full."""

    cpu: Fraction = 0.85
    memory: Fraction = 0.9
    gpu: Fraction = 0.9
    gpu_memory: Fraction = 0.9
    encoder: Fraction = 0.9
    decoder: Fraction = 0.9
    vpu: Fraction = 0.9


class Target(Model):
    """An application metric. A backend that misses it is full."""

    metric: Name
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("expected atLeast or atMost")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise NestedError("expected no less than atLeast", "atMost")
        return self


class Rebalance(Model):
    """Evict sessions from a backend that stays over its limit."""

    after: Duration = 120
    per_minute: Annotated[int, Field(ge=1, le=6000)] = 2


class Match(Model):
    """Which sessions a rule applies to. An empty list matches all."""

    sources: Annotated[tuple[IPvAnyNetwork, ...], Field(max_length=1024)] = ()
    ports: Annotated[tuple[PortNumber, ...], Field(max_length=64)] = ()


class Rule(Model):
    match: Match = Match()
    backends: dict[str, str]
    """The labels that a backend must have."""

    def selects(self, labels: dict[str, str]) -> bool:
        return self.backends.items() <= labels.items()


class Policy(Model):
    algorithm: Algorithm = Algorithm.BALANCE
    devices: tuple[Device, ...] = ()
    """In order of preference."""
    limits: Limits = Limits()
    target: Target | None = None
    load: ReportedLoad | None = None
    """For the backends that name no source of their own."""
    max_sessions: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """For each backend."""
    session_cost: Usage = Usage()
    """A first guess, until it is learned."""
    session_ports: Annotated[tuple[PortNumber, ...], Field(max_length=64)] = ()
    """Every flow to these is a session of its own, despite affinity."""
    when_full: WhenFull = WhenFull.SPREAD
    rebalance: Rebalance | None = None
    health_check: HealthCheck = HealthCheck()
    rules: Annotated[tuple[Rule, ...], Field(max_length=64)] = ()
    """The first that matches applies."""
    distribution: SessionDistribution | None = None
    balance: Balance | None = None

    @model_validator(mode="after")
    def _bounds_have_groups(self) -> Self:
        if self.balance and self.balance.type is not BalanceType.NONE and not self.distribution:
            raise NestedError("expected distribution.by too, to name the groups", "balance")
        return self
