"""What a node is told about the cluster that it is in."""

from dataclasses import dataclass, field
from pathlib import Path

from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.sources.document import Document
from dispatcher.sources.kubernetes.mirror import Pace
from dispatcher.sources.kubernetes.overflow import Overflow


class ClusterSettings(NodeSettings):
    overflow: tuple[Overflow, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    settings: NodeSettings
    """The cluster adds the peers, and whether this node is cordoned."""
    overflow: tuple[Overflow, ...] = ()
    state_dir: Path
    lb_class: str | None = None
    pool_label: str
    namespace: str = ""
    """Of the dispatchers' pods."""
    peer_selector: str | None = None
    """The labels of the dispatchers' pods. Without it this node has no peers."""
    peer_grace: float = 120
    """How long a node stays a peer with no ready dispatcher. Its programs forward meanwhile."""
    cgroup_root: Path = Path("/sys/fs/cgroup")
    kubelet_socket: Path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    pace: Pace = field(default_factory=Pace)

    def __post_init__(self) -> None:
        if self.peer_selector and not self.settings.pool:
            raise InvalidError("--peer-selector needs pool.keyFile in the --settings file")


def read_settings(path: Path | None, node: str | None) -> ClusterSettings:
    settings = ClusterSettings()
    if path:
        document = Document.read(path)
        settings = document.validate(ClusterSettings, document.parse() or {})
    return validate(ClusterSettings, {**dict(settings), "node": node or settings.node.lower()})
