"""A pool of nodes that serve the same Services, and what its members tell each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, IPvAnyAddress, model_validator

from dispatcher.model.base import Choice, Model, Name, NestedError, refuse_repeats
from dispatcher.model.service import Address, Network

MAX_PEERS = 256


class Handoff(Choice):
    AUTO = "auto"
    TUNNEL = "tunnel"


class Peer(Model):
    name: Name
    address: IPvAnyAddress


class Pool(Model):
    key_file: Path
    """One key a line. The first signs, and any is accepted."""
    peers: Annotated[tuple[Peer, ...], Field(max_length=MAX_PEERS)] = ()
    """This node may be among them, so that one file serves every node."""
    port: Annotated[int, Field(ge=1, le=65534)] = 7952
    """TCP and UDP. The tunnel takes the next UDP port."""
    handoff: Handoff = Handoff.AUTO
    """`auto` rewrites MACs on one segment, and tunnels across routers."""

    @model_validator(mode="after")
    def _peers_fit_together(self) -> Self:
        refuse_repeats((peer.name for peer in self.peers), "peers", "name")
        refuse_repeats((peer.address for peer in self.peers), "peers", "address")
        for index, peer in enumerate(self.peers):
            if (version := self.peers[0].address.version) != peer.address.version:
                fault = f"expected an IPv{version} address, like the first peer's"
                raise NestedError(fault, "peers", index, "address")
        return self


class Claim(NamedTuple):
    """A node's right to answer for a VIP. The greatest wins."""

    epoch: int
    owner: str
    nonce: int
    is_provisional: bool = False
    """Made only because the VIP's first choice of owner had not yet been seen."""


@dataclass(frozen=True, slots=True)
class Segment:
    """A subnet of one of our uplinks."""

    network: Network
    interface: str
    ifindex: int
    mac: bytes
    source: Address
    """This node's own address in it."""
    gateways: tuple[Address, ...]
    has_carrier: bool


SESSION_FLOW: np.dtype[Any] = np.dtype(
    [
        ("client", "V16"),
        ("vip", "V16"),
        ("client_port", ">u2"),
        ("port", ">u2"),
        ("protocol", "u1"),
        ("is_open", "?"),
        ("has_affinity", "?"),
        ("ending", "u1"),
        ("service", "<u8"),
        ("backend", "<u8"),
    ]
)
"""A flow that a node holds, as its peers receive it. IPv4 addresses are mapped into IPv6.

`service` and `backend` are digests of their names; `ending` indexes `ENDINGS`.
"""
FLOW_KEY_SIZE = 37
"""The leading bytes that identify the flow."""

ENDINGS = (
    "open",
    "closed",
    "reset by the client",
    "reset by the backend",
    "evicted",
    "timed out",
    "moved",
)
