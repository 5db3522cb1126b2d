"""Where a backend's load is read, and the readings that placement works from."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

from dispatcher.model.base import Choice, Duration, Fraction, Model, PortNumber, UrlPath
from dispatcher.model.sites import RemoteSite

_GPU_NAME = re.compile(
    r"(\d{1,3}|(GPU|MIG)-[\w/-]{1,80}|nvidia\d{1,3}(/vgpu\d+)?|tegra"
    r"|(card|renderD|accel)\d{1,4}(-\d+)?|[\da-fA-F]{4,8}:[\da-fA-F]{2}:[\da-fA-F]{2}\.\d)(::\d+)?",
    re.ASCII,
)


def _below_the_root(path: str) -> str:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if ".." in parts or not path.isprintable():
        raise ValueError("expected a path below the cgroup root, such as /system.slice/app.service")
    if len(parts) > 32:
        raise ValueError("expected a path at most 32 cgroups deep")
    return "/" + "/".join(parts)


def is_gpu_name(name: str) -> bool:
    return _GPU_NAME.fullmatch(name) is not None


def _gpu_name(name: str) -> str:
    if not is_gpu_name(name):
        raise ValueError(
            "expected an NVIDIA index or UUID, tegra, a PCI address, "
            "or a name such as card0, renderD128 or accel0"
        )
    return name


CgroupPath = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_below_the_root)]
GpuName = Annotated[str, AfterValidator(_gpu_name)]
MetricName = Annotated[str, Field(pattern=r"^[A-Za-z_:][A-Za-z0-9_:]*$", max_length=253)]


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

    metrics: Annotated[dict[str, float], Field(max_length=256)] = {}
    """The application's own figures, such as `fps`, for a policy's `target`."""


class Resource(Choice):
    CPU = "cpu"
    MEMORY = "memory"
    GPU = "gpu"
    GPU_MEMORY = "gpuMemory"
    ENCODER = "encoder"
    DECODER = "decoder"
    VPU = "vpu"


class Endpoint(Model):
    port: PortNumber
    """A port on the backend's own address."""
    interval: Duration = 1
    """The time between readings, from 100ms to 1m."""

    @field_validator("interval")
    @classmethod
    def _sane_interval(cls, seconds: float) -> float:
        if not 0.1 <= seconds <= 60:
            raise ValueError("expected a duration from 100ms to 1m")
        return seconds


class Orca(Endpoint):
    """Open Request Cost Aggregation, as gRPC and Envoy define it."""

    path: UrlPath | None = None
    """Read the `endpoint-load-metrics` header of this HTTP path, instead of the gRPC stream."""


class Agent(Endpoint):
    """HAProxy's agent-check protocol. A weight of 25% reads as a usage of 0.75."""

    send: Annotated[str, Field(max_length=1024)] = ""
    """Sent first, like HAProxy's `agent-send`."""
    resource: Resource = Resource.CPU
    """What the reply stands for."""


class Prometheus(Endpoint):
    """A page in Prometheus's text format. A policy's `target` is looked up on it too."""

    path: UrlPath = "/metrics"
    metric: MetricName | None = None
    """The load. A name that ends in `_total` is a counter, and its rate is used."""
    labels: Annotated[dict[str, str], Field(max_length=16)] = {}
    """The labels that the metric's series must have. Of several series, the highest counts."""
    resource: Resource = Resource.CPU
    """What the metric stands for."""
    full: Annotated[float, Field(gt=0)] = 1
    """The metric's value at full use: 100 for a percentage."""


class ReportedLoad(Model):
    """A port on the backend itself. This is all that a policy may name."""

    orca: Orca | None = None
    agent: Agent | None = None
    prometheus: Prometheus | None = None


class LoadSpec(ReportedLoad):
    """A backend's own sources."""

    cgroup: CgroupPath | None = None
    """A path below the cgroup root."""
    pid: Annotated[int, Field(ge=1, le=2**22)] | None = None
    """A process, with its descendants."""
    gpu: Annotated[tuple[GpuName, ...], Field(max_length=64)] = ()
    """The GPUs and NPUs that the backend uses. By default, those that its processes have open."""
    site: RemoteSite | None = None

    @model_validator(mode="after")
    def _one_way_to_find_processes(self) -> Self:
        if self.cgroup and self.pid:
            raise ValueError("expected cgroup or pid, not both")
        if self.site and any(value for key, value in self if key != "site"):
            raise ValueError("expected no other source beside site")
        return self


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

    @property
    def label(self) -> str:
        """The name that users see, such as `gpuMemory`."""
        return _LABELS[self]


_LABELS = [to_camel(gauge.name.lower()) for gauge in Gauge]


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

    @classmethod
    def unknown(cls, rows: int) -> Self:
        """With no source and no reading."""
        shape = (rows, len(Gauge))
        usage, size = np.full((2, *shape), np.nan, np.float32)
        return cls(usage, size, np.zeros(shape), np.zeros(shape, np.int32), np.zeros(shape, bool))

    def known(self, row: int) -> dict[str, float]:
        """The readings of one backend that are neither missing nor stale, by name."""
        readings = zip(_LABELS, self.usage[row].tolist(), strict=True)
        return {label: round(value, 4) for label, value in readings if not math.isnan(value)}

    def oldest(self, rows: list[int]) -> list[float]:
        """When the oldest known reading of each backend was taken; infinity if it has none."""
        taken = np.where(np.isnan(self.usage[rows]), np.inf, self.taken[rows])
        return list(taken.min(axis=1).tolist())
