"""The PoolScaler: one count of replicas, divided between workloads."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from dispatcher.model.base import Choice, Duration, Model, NestedError, refuse_repeats
from dispatcher.model.division import MAX_GROUPS, Balance, Distribution

MAX_REPLICAS = 100_000

_DOMAIN = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?"

ObjectName = Annotated[str, Field(pattern=rf"^{_DOMAIN}$", max_length=253)]


class Reference(Model):
    """A workload with a scale subresource, in a namespace named like the PoolScaler's."""

    api_version: Annotated[str, Field(pattern=rf"^({_DOMAIN}/)?[a-z0-9]+$", max_length=317)]
    kind: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9]*$", max_length=63)]
    name: ObjectName


class ScaleTarget(Model):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=253)]
    """What `distribution` and the status call it."""
    ref: Reference
    kubeconfig_secret: ObjectName | None = None
    """A Secret in this namespace with the kubeconfig of its cluster. By default, this cluster."""


class PoolScalerSpec(Model):
    """Divides replicas between workloads in several node pools or clusters."""

    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)]
    """In all the targets together."""
    targets: Annotated[tuple[ScaleTarget, ...], Field(min_length=1, max_length=MAX_GROUPS)]
    """One that is taken off this list keeps the replicas that it has."""
    distribution: Distribution = Distribution()
    balance: Balance | None = None
    pending_timeout: Duration = 120
    """The replicas of pods that stay Pending this long move to a target with room."""
    retry_after: Duration = 600
    """How long until a target that lacked room is tried again."""
    selector: Annotated[str, Field(min_length=1, max_length=4096)] | None = None
    """The pods that an HPA should measure. By default, what the targets' selectors share."""

    @model_validator(mode="after")
    def _targets_can_work(self) -> Self:
        refuse_repeats((each.name for each in self.targets), "targets", "name")
        for index, target in enumerate(self.targets):
            if target.ref.kind == "PoolScaler":  # They could form a loop.
                raise NestedError("expected a workload, not a PoolScaler", "targets", index, "ref")
        return self


class TargetState(Choice):
    SCALED = "Scaled"
    NO_ROOM = "NoRoom"
    UNREACHABLE = "Unreachable"
    BAD_KUBECONFIG = "BadKubeconfig"
    NOT_FOUND = "NotFound"
    NOT_SCALABLE = "NotScalable"
    ALREADY_SCALED = "AlreadyScaled"


class TargetStatus(Model):
    name: str
    state: TargetState
    message: str | None = None
    uid: str | None = None
    """Of the workload, while this PoolScaler is the one that scales it."""
    replicas: int | None = None
    """What it is set to. While it cannot be reached, what it is taken to hold."""
    pods: int = 0
    room: int | None = None
    """How many replicas it was found to have room for."""
