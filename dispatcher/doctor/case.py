"""What a check is given, and what it finds."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dispatcher.datapath.host import Link
from dispatcher.load.host import Host
from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import HostError
from dispatcher.model.service import Service
from dispatcher.model.status import NodeStatus, PeerStatus

PATIENCE = 30.0


@dataclass(kw_only=True)
class Case:
    settings: NodeSettings
    pin_dir: Path
    state_dir: Path
    services: Sequence[Service] = ()
    node: NodeStatus | None = None
    """What a running daemon says of itself."""
    silence: str | None = None
    """Why one that is running says nothing."""
    peers: Sequence[PeerStatus] = ()
    links: Sequence[Link] = ()
    """The uplinks."""
    host: Host = field(default_factory=Host)

    def sysctl(self, name: str) -> int | None:
        """None if this kernel, or this namespace, lacks it."""
        path = self.host.proc / "sys" / name.replace(".", "/")
        return int(path.read_text()) if path.exists() else None


class Finding(NamedTuple):
    level: Literal["ok", "warning", "failure"]
    """With a failure, Headroom or a configured feature cannot work."""
    text: str
    remedy: str | None = None


def fine(text: str) -> Finding:
    return Finding("ok", text)


def warning(text: str, remedy: str) -> Finding:
    return Finding("warning", text, remedy)


def failure(text: str, remedy: str) -> Finding:
    return Finding("failure", text, remedy)


def output_of(package: str, *command: str) -> str:
    if not shutil.which(command[0]):
        raise HostError(f"{command[0]} is missing (`apt-get install {package}`)")
    return subprocess.run(
        command, capture_output=True, text=True, check=True, timeout=PATIENCE
    ).stdout


def iproute2(program: str, *arguments: str) -> Any:
    return json.loads(output_of("iproute2", program, "-json", *arguments) or "[]")
