"""What peers say to each other.

Adjacent releases work together: unknown fields and kinds are ignored, and so are added freely.
Only a change of meaning raises `VERSION`, and the release that does so still speaks the last.
"""

from typing import Annotated, Any, Literal

import msgpack
from pydantic import ConfigDict, Field, IPvAnyAddress, IPvAnyNetwork

from dispatcher.model.base import Frozen, Name
from dispatcher.model.pool import Claim
from dispatcher.model.service import Override

VERSION = 1


class Message(Frozen):
    model_config = ConfigDict(extra="ignore")


class Hello(Message):
    node: Name
    to: Name
    version: int


class State(Message):
    """Sent whole when it changes."""

    wants_vips: bool = False
    """False while the node is cordoned or draining."""
    draining: bool = False
    networks: tuple[IPvAnyNetwork, ...] = ()
    """Where it could answer ARP or NDP now."""
    claims: tuple[tuple[IPvAnyAddress, Claim], ...] = ()
    tunnel_token: Annotated[bytes, Field(max_length=6)] = b""


class Report(Message):
    """Sent several times a second."""

    backends: bytes
    """Records of `reports.BACKEND`."""
    is_entry: bool
    """Whether it is placing new sessions."""
    interval: Annotated[float, Field(ge=0, le=60)]


class Flows(Message):
    flows: bytes = b""
    """Records of `SESSION_FLOW`."""
    listing: Literal["begins", "ends"] | None = None
    """Between these come all the flows that it holds."""


class Written(Message):
    """An override, or its removal. The highest (clock, node) wins."""

    service: Name
    backend: Name
    clock: Annotated[int, Field(ge=0, lt=2**62)]
    node: Name
    override: Override | None


class Overrides(Message):
    written: tuple[Written, ...]


class Eviction(Message):
    service: Name
    client: IPvAnyAddress


_KINDS = {kind.__name__: kind for kind in (Hello, State, Report, Flows, Overrides, Eviction)}


def encode(message: Message) -> bytes:
    """Defaults are left out, so a new key troubles no older release until it is used."""
    fields = message.model_dump(exclude_defaults=True)
    return bytes(msgpack.packb([type(message).__name__, fields], default=str))


def decode(body: bytes) -> Message | None:
    """None for a kind that a later release has added. Raises ValueError for nonsense."""
    parsed: Any = msgpack.unpackb(body)
    match parsed:
        case [str(kind), dict(fields), *_]:
            return _KINDS[kind].model_validate(fields) if kind in _KINDS else None
    raise ValueError("not a message")
