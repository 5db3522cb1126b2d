"""What every source of load has in common."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dispatcher.model.errors import HeadroomError
from dispatcher.model.load import Gauge, Resource
from dispatcher.model.text import printable

Key = Gauge | str
"""A resource, or the name of one of the application's own metrics."""

RESOURCES = {resource: Gauge[resource.name] for resource in Resource}

# A backend may report more than all of a resource, when work is queueing. Far more than that is a
# percentage sent in place of a fraction.
MAX_USAGE = 2.0
MAX_METRIC = 1e30  # readings are kept as 32-bit floats


class ReadError(HeadroomError):
    """Why a source gave no reading."""


class Value(NamedTuple):
    usage: float
    size: float = math.nan
    device: Hashable = None
    """What is being used up. Values with the same device share their headroom."""


@dataclass(slots=True)
class Reading:
    values: dict[Key, Value] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Why a value is missing."""
    refused: set[Key] = field(default_factory=set)
    """The values that should be here, and are not."""
    lasts: float = 0
    """For how long it stays true, if longer than the meter's pace suggests."""
    leads_to: "Meter | None" = None
    """Another meter that the same backends should read from now on."""

    def add(self, key: Key, number: float, device: Hashable = None) -> None:
        """Take a number from outside, unless it can't be right."""
        if isinstance(key, str) and not abs(number) <= MAX_METRIC:
            self.refuse(key, f"{printable(key[:64])} is {number:g}; expected a finite number")
        elif isinstance(key, Gauge) and not 0 <= number <= MAX_USAGE:
            self.refuse(key, f"{key.label} is {number:g}; expected a fraction such as 0.85")
        else:
            self.values[key] = Value(number, device=device)

    def refuse(self, key: Key, problem: str) -> None:
        self.values.pop(key, None)
        self.refused.add(key)
        self.problems.append(problem)


class Meter(Protocol):
    """One thing to read. Backends whose meters have the same identity share one of them.

    A `LocalMeter` blocks, and is read in a thread. A `RemoteMeter` is read in the event loop.
    """

    @property
    def identity(self) -> Hashable: ...

    @property
    def name(self) -> str:
        """What the operator would call it."""

    @property
    def promises(self) -> tuple[Gauge, ...]:
        """What to expect of it, until it has shown what it gives."""


class Attempt(NamedTuple):
    """One try at reading a meter."""

    outcome: Reading | str
    """A reading, or why there is none."""
    taken: float
    lasts: float


Deliver = Callable[[Meter, Attempt], None]


def cause(error: Exception) -> str:
    """One short line that is safe to print, though a backend may have chosen the words."""
    return printable(str(error)[:200] or type(error).__name__)
