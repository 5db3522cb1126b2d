"""A node's own settings, and the file that holds them with its Services."""

import difflib
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Self

from pydantic import Field, model_validator

from dispatcher.model.base import Choice, Model, Name, NestedError, refuse_repeats
from dispatcher.model.claims import MAX_SERVICES, Claims
from dispatcher.model.errors import HeadroomError
from dispatcher.model.health import Fencing
from dispatcher.model.load import CgroupPath
from dispatcher.model.pool import Pool
from dispatcher.model.service import Service

# The kernel's rule (dev_valid_name): under IFNAMSIZ bytes, with no slash, colon or space.
INTERFACE_PATTERN = r"^[^/:\s\x00-\x1f]{1,15}$"
Interface = Annotated[str, Field(pattern=INTERFACE_PATTERN)]


class Attach(Choice):
    AUTO = "auto"
    XDP = "xdp"
    TC = "tc"


class NodeSettings(Model):
    node: Name = Field(default_factory=socket.gethostname)
    interfaces: Annotated[tuple[Interface, ...], Field(max_length=64)] = ()
    """By default, those with a default route."""
    attach: Attach = Attach.AUTO
    max_flows: Annotated[int, Field(ge=1024, le=1 << 23)] = 262144
    fencing: Fencing | None = None
    extra_interfaces: Annotated[tuple[Interface, ...], Field(max_length=64)] = ()
    """Served too, where they exist, without replacing the default for `interfaces`."""
    pool: Pool | None = None
    socket_hooks: CgroupPath | None = None
    """A cgroup (v2) whose processes are placed at connect() when they call a VIP. `/` is all."""
    cordoned: bool = False
    """Leaves the VIPs to other nodes, if any can take them."""
    route_table: Annotated[int, Field(ge=1, le=252)] | None = None
    """A kernel routing table to keep healthy VIPs in, for BIRD or FRR to export."""

    @model_validator(mode="after")
    def _interfaces_differ(self) -> Self:
        refuse_repeats(self.interfaces, "interfaces")
        return self


class Config(NodeSettings):
    services: Annotated[tuple[Service, ...], Field(max_length=MAX_SERVICES, fail_fast=True)] = ()

    @model_validator(mode="after")
    def _services_fit_together(self) -> Self:
        refuse_repeats((service.name for service in self.services), "services", "name")
        claims = Claims()
        for index, service in enumerate(self.services):
            service.check_port_names("services", index)
            try:
                claims.add(service)
            except HeadroomError as error:
                raise NestedError(str(error), "services", index) from None
        return self

    @model_validator(mode="after")
    def _backends_live_behind_peers(self) -> Self:
        """With no pool there is nothing to check against: the host name may be another's."""
        if not (self.pool and self.pool.peers):
            return self
        known = {self.node, *(peer.name for peer in self.pool.peers)}
        for index, service in enumerate(self.services):
            for position, backend in enumerate(service.backends):
                if backend.node and backend.node not in known:
                    close = difflib.get_close_matches(backend.node, known, n=1)
                    advice = f"did you mean {close[0]}? For" if close else "for"
                    message = (
                        f"pool.peers has no node named {backend.node}; {advice} a host with no"
                        " dispatcher, leave this key out"
                    )
                    raise NestedError(message, "services", index, "backends", position, "node")
        return self

    @property
    def settings(self) -> NodeSettings:
        return NodeSettings(**{name: getattr(self, name) for name in NodeSettings.model_fields})


@dataclass(frozen=True, slots=True)
class Desired:
    """All that a source wants served.

    An unchanged Service should be the same object as last time: comparing it is then free.
    """

    settings: NodeSettings
    services: Mapping[str, Service]
    problems: Mapping[str, str] = field(default_factory=dict)
    """What the source could not use, by the name of the file or object."""
