"""Where the kubelet keeps a pod's cgroup."""

import glob
from pathlib import Path


class PodCgroups:
    """The cgroupfs driver names it `kubepods/burstable/pod<uid>`. The systemd driver names it
    `kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod<uid>.slice`, with underscores
    in the UID. Guaranteed pods lack the middle step, and `--cgroup-root` adds steps in front.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kubepods: list[Path] = []

    def find(self, uid: str) -> str | None:
        """The path below the cgroup root."""
        tree = self._root if (self._root / "cgroup.controllers").exists() else self._root / "cpu"
        if not self._kubepods:
            self._kubepods = _find_kubepods(tree)
        name = "*pod" + glob.escape(uid).replace("-", "[-_]") + "*"
        for kubepods in self._kubepods:
            for pattern in (name, f"*burstable*/{name}", f"*besteffort*/{name}"):
                for found in kubepods.glob(pattern):
                    return f"/{found.relative_to(tree)}"
        return None


def _find_kubepods(tree: Path) -> list[Path]:
    for depth in range(4):
        if found := list(tree.glob("*/" * depth + "*kubepods*")):
            return found
    return []
