"""How a total, of sessions or of replicas, is divided between groups."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator

from dispatcher.model.base import Choice, Model, NestedError, refuse_repeats

MAX_GROUPS = 1024
MAX_WEIGHT = 10**6

Count = Annotated[int, Field(ge=0, le=10**9)]
GroupName = Annotated[str, Field(min_length=1, max_length=317)]
GroupWeight = Annotated[int, Field(ge=0, le=MAX_WEIGHT)]


class DistributionType(Choice):
    EVEN = "Even"
    WEIGHTED = "Weighted"
    ORDERED = "Ordered"


class WeightOverride(Model):
    name: GroupName
    weight: GroupWeight
    """A group of weight 0 gets only what `balance` assures it."""


class Distribution(Model):
    """Which group gets the next session or replica."""

    type: DistributionType = DistributionType.EVEN
    default_weight: GroupWeight = 1
    """With `Weighted`: for the groups that have no override."""
    overrides: Annotated[tuple[WeightOverride, ...], Field(max_length=MAX_GROUPS)] = ()
    """With `Weighted`."""
    order: Annotated[tuple[GroupName, ...], Field(max_length=MAX_GROUPS)] = ()
    """With `Ordered`: fill each of these, then overflow to the next. Other groups come last."""

    @model_validator(mode="after")
    def _keys_go_with_the_type(self) -> Self:
        if self.overrides and self.type is not DistributionType.WEIGHTED:
            raise NestedError("overrides need type: Weighted", "overrides")
        if self.order and self.type is not DistributionType.ORDERED:
            raise NestedError("an order needs type: Ordered", "order")
        refuse_repeats((each.name for each in self.overrides), "overrides", "name")
        refuse_repeats(self.order, "order")
        return self


class SessionDistribution(Distribution):
    """How new sessions are divided between groups. The algorithm then works within the group."""

    by: GroupName
    """The backend label that names the groups. In Kubernetes, a pod's label, or else its node's."""


class BalanceType(Choice):
    NONE = "None"
    LIMIT_RANGE = "LimitRange"
    CLASSFUL = "Classful"


class _Bounds(Model):
    @model_validator(mode="after")
    def _each_is_at_least_the_last(self) -> Self:
        given = self.model_dump(exclude_none=True).items()
        for (lower, low), (higher, high) in pairwise(given):
            if high < low:
                raise NestedError(f"expected at least {lower}, which is {low}, not {high}", higher)
        return self


class LimitRange(_Bounds):
    min: Count = 0
    """Groups that hold fewer are served first."""
    max: Count | None = None
    """No group holds more."""


class Classful(_Bounds):
    assured: Count = 0
    """Every group is filled to this first."""
    soft_limit: Count | None = None
    """No group passes this until all have reached it."""
    hard_limit: Count | None = None
    """No group holds more."""


class Balance(Model):
    """Bounds on each group, which override the distribution."""

    type: BalanceType
    """`None` sets no bounds, and never moves a replica from one group to another."""
    limit_range: LimitRange | None = None
    classful: Classful | None = None

    @model_validator(mode="after")
    def _bounds_go_with_the_type(self) -> Self:
        for kind, key, bounds in (
            (BalanceType.LIMIT_RANGE, "limitRange", self.limit_range),
            (BalanceType.CLASSFUL, "classful", self.classful),
        ):
            if (self.type is kind) != (bounds is not None):
                raise NestedError(f"type: {kind} needs {key}, and no other type takes it", key)
        return self
