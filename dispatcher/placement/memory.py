"""What was learned, in the form that outlives a reboot."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, ValidationError

from dispatcher.model.base import Model
from dispatcher.placement.columns import GAUGE_NAMES, Floats
from dispatcher.placement.history import MAX_LAG

VERSION = 1

_Lag = Annotated[float, Field(ge=0, le=MAX_LAG)]
_Cost = Annotated[float, Field(ge=0, le=1)]
_Evidence = Annotated[float, Field(ge=0, le=10**9)]
Lessons = dict[str, tuple[_Cost, _Evidence]]
"""By gauge: a session's cost, and how many starts and ends that rests on."""


class ServiceMemory(Model):
    start_lag: _Lag = MAX_LAG
    end_lag: _Lag = 0
    typical: Lessons = {}
    backends: dict[str, Lessons] = {}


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


def lessons(cost: Floats, evidence: Floats) -> list[Lessons]:
    """Those of each column."""
    costs = cost.T.astype(float).clip(0, 1).round(6).tolist()
    counts = evidence.T.astype(float).round(2).tolist()
    return [
        {name: (c, n) for name, c, n in zip(GAUGE_NAMES, *entry, strict=True) if n}
        for entry in zip(costs, counts, strict=True)
    ]


def recall(known: Lessons, cost: Floats, evidence: Floats) -> None:
    """Fill one column of `cost` and of `evidence`."""
    for gauge, name in enumerate(GAUGE_NAMES):
        if name in known:
            cost[gauge], evidence[gauge] = known[name]
