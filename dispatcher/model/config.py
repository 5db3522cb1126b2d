"""A node's own settings, and the file that holds them with its Services."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from dispatcher.model.base import Choice, Model, Name
from dispatcher.model.health import Fencing
from dispatcher.model.service import Service


class Attach(Choice):
    AUTO = "auto"
    XDP = "xdp"
    TC = "tc"


class NodeSettings(Model):
    node: Name = Field(default_factory=socket.gethostname)
    interfaces: tuple[str, ...] = ()
    """By default, those with a default route."""
    attach: Attach = Attach.AUTO
    max_flows: Annotated[int, Field(ge=1024, le=1 << 23)] = 262144
    fencing: Fencing | None = None


class Config(NodeSettings):
    services: Annotated[tuple[Service, ...], Field(max_length=4096)] = ()


@dataclass(frozen=True, slots=True)
class Desired:
    """All that a source wants served.

    An unchanged Service should be the same object as last time: comparing it is then free.
    """

    settings: NodeSettings
    services: Mapping[str, Service]
    problems: Mapping[str, str] = field(default_factory=dict)
    """What the source could not use, by the name of the file or object."""
