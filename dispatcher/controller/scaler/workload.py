"""What is known of one target, and who may scale it. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from dispatcher.model.scaler import ScaleTarget, TargetState, TargetStatus

UNSEEN = (TargetState.UNREACHABLE, TargetState.BAD_KUBECONFIG)
"""Its pods may well be running."""
REFUSED = (TargetState.NOT_FOUND, TargetState.NOT_SCALABLE, TargetState.ALREADY_SCALED)
"""It has no part in the division."""


@dataclass(eq=False)
class Workload:
    scaler: str
    target: ScaleTarget
    state: TargetState | None = None
    """None until it has been looked at."""
    message: str | None = None
    uid: str | None = None
    replicas: int | None = None
    pods: int = 0
    selector: str = ""
    scale_path: str = ""
    wanted: int | None = None
    room: int | None = None
    short_at: float = 0
    """When it was last seen to lack room."""
    _pending_since: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def is_ours(self) -> bool:
        return self.state is TargetState.SCALED

    @property
    def change(self) -> int:
        """What has been decided, and not yet written."""
        return self.wanted - (self.replicas or 0) if self.is_ours and self.wanted is not None else 0

    def recall(self, status: TargetStatus, now: float) -> None:
        self.uid, self.replicas, self.pods = status.uid, status.replicas, status.pods
        self.room, self.short_at = status.room, now

    def mark(self, state: TargetState, message: str | None = None) -> None:
        self.state, self.message = state, message
        if state in REFUSED:
            self.uid, self.replicas, self.pods, self.room = None, None, 0, None

    def count_pods(
        self, running: int, pending: Collection[str], *, patience: float, now: float
    ) -> None:
        """Pods are timed from when we first see them: another cluster's clock may be off."""
        self._pending_since = {uid: self._pending_since.get(uid, now) for uid in pending}
        stuck = sum(now - since >= patience for since in self._pending_since.values())
        fits, replicas = running + len(pending) - stuck, self.replicas or 0
        if stuck and fits < replicas:
            self.room, self.short_at = fits, now
        elif self.room is not None:
            self.room = max(self.room, min(running, replicas))

    def status(self) -> TargetStatus:
        is_short = self.is_ours and self.room is not None
        return TargetStatus(
            name=self.name,
            state=TargetState.NO_ROOM if is_short else self.state or TargetState.UNREACHABLE,
            message=f"pods past the first {self.room} stayed Pending" if is_short else self.message,
            uid=self.uid,
            replicas=self.replicas,
            pods=self.pods,
            room=self.room,
        )


class Owners:
    """Whichever target had a workload first keeps it.

    Workloads are told apart by UID, since two kubeconfigs may lead to one cluster.
    """

    def __init__(self) -> None:
        self._owners: WeakValueDictionary[tuple[str, str], Workload] = WeakValueDictionary()

    def claim(self, namespace: str, uid: str, claimant: Workload) -> Workload:
        """Returns the owner. One that has given up its `uid` is no longer that."""
        owner = self._owners.get((namespace, uid))
        if owner is None or owner.uid != uid:
            owner = self._owners[namespace, uid] = claimant
            owner.uid = uid
        return owner
