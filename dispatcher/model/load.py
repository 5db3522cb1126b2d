"""Where a backend's load is read, and the readings that placement works from."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.base import Fraction, Model, PortNumber


class Usage(Model):
    """A fraction of each resource: a reading, or what one session costs."""

    cpu: Fraction | None = None
    memory: Fraction | None = None
    gpu: Fraction | None = None
    gpu_memory: Fraction | None = None
    encoder: Fraction | None = None
    decoder: Fraction | None = None
    vpu: Fraction | None = None


class Report(Usage):
    """A reading pushed over REST."""

    metrics: dict[str, float] = {}
    """The application's own figures, such as `fps`, for a policy's `target`."""


class Orca(Model):
    port: PortNumber


class ReportedLoad(Model):
    """A port on the backend itself. This is all that a policy may name."""

    orca: Orca | None = None


class LoadSpec(ReportedLoad):
    """A backend's own sources."""

    cgroup: str | None = None
    """A path below the cgroup root."""
    pid: int | None = None
    """A process, with its descendants."""
    gpu: tuple[str, ...] = ()
    """The GPUs that the backend uses."""


class Gauge(IntEnum):
    """The columns of `Loads`."""

    CPU = 0
    MEMORY = 1
    GPU = 2
    GPU_MEMORY = 3
    ENCODER = 4
    DECODER = 5
    VPU = 6
    NODE_CPU = 7
    NODE_MEMORY = 8
    TARGET = 9
    """The application metric that the policy's `target` names, in its own unit."""


@dataclass(frozen=True, slots=True)
class Loads:
    """The latest readings. Each array has a row for each backend and a column for each `Gauge`."""

    usage: NDArray[np.float32]
    """The fraction in use; above 1 when work is queueing. NaN when missing or stale."""
    size: NDArray[np.float32]
    """What a usage of 1 is in absolute terms (cores, bytes, GPUs). NaN where nothing says."""
    taken: NDArray[np.float64]
    """When the reading was taken, on the monotonic clock."""
    device: NDArray[np.int32]
    """Rows with the same positive number in a column share one device. 0: the backend's own."""
    expected: NDArray[np.bool_]
    """Whether some source should be giving this reading, so that NaN means it has failed."""
