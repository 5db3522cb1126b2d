"""What was learned, in the form that outlives a reboot."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from dispatcher.model.base import Model
from dispatcher.placement.columns import GAUGE_NAMES, Floats
from dispatcher.placement.lags import MAX_LAG

VERSION = 1

_Lag = Annotated[float, Field(ge=0, le=MAX_LAG)]


class Lessons(Model):
    """By gauge, a figure for each name. Columns, because ten thousand small objects are slow."""

    names: list[str] = []
    cost: dict[str, list[Annotated[float, Field(ge=0, le=1)]]] = {}
    evidence: dict[str, list[Annotated[float, Field(ge=0, le=10**9)]]] = {}

    @classmethod
    def of(cls, names: list[str], cost: Floats, evidence: Floats) -> "Lessons":
        gauges = np.flatnonzero(evidence.any(axis=1))
        labels = [GAUGE_NAMES[gauge] for gauge in gauges]
        costs = cost[gauges].astype(float).clip(0, 1).round(6).tolist()
        counts = evidence[gauges].astype(float).round(2).tolist()
        return cls.model_construct(
            names=names,
            cost=dict(zip(labels, costs, strict=True)),
            evidence=dict(zip(labels, counts, strict=True)),
        )

    def recall(self, entries: Mapping[str, int], cost: Floats, evidence: Floats) -> None:
        """Fill in what is known of each name, at its entry."""
        known = [index for index, name in enumerate(self.names) if name in entries]
        places = [entries[self.names[index]] for index in known]
        for gauge, label in enumerate(GAUGE_NAMES):
            if label in self.cost:
                cost[gauge, places] = np.take(self.cost[label], known)
                evidence[gauge, places] = np.take(self.evidence[label], known)

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        columns = [*self.cost.values(), *self.evidence.values()]
        ragged = any(len(each) != len(self.names) for each in columns)
        if ragged or self.cost.keys() != self.evidence.keys():
            raise ValueError("expected a cost and its evidence for each name")
        return self


class ServiceMemory(Model):
    start_lag: _Lag = MAX_LAG
    end_lag: _Lag = 0
    settled_lag: _Lag = MAX_LAG
    typical: Lessons = Lessons()
    """Under the Service's own name: what seeds a backend that has no lessons yet."""
    units: dict[str, Annotated[float, Field(ge=1e-6, le=1e18)]] = {}
    """By gauge: the size of the backend that `typical` describes."""
    backends: Lessons = Lessons()


def parse(learned: object) -> dict[str, ServiceMemory]:
    """Keep each Service that is sound. The rest is simply learned again."""
    memories = {}
    if isinstance(learned, Mapping) and learned.get("version") == VERSION:
        services = learned.get("services")
        for name, stored in services.items() if isinstance(services, Mapping) else ():
            with suppress(ValidationError):
                memories[str(name)] = ServiceMemory.model_validate(stored)
    return memories


def dump(memories: Mapping[str, ServiceMemory]) -> dict[str, Any]:
    services = {name: memory.model_dump(mode="json") for name, memory in memories.items()}
    return {"version": VERSION, "services": services}
