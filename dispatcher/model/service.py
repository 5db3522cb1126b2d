"""A Service: the addresses that clients call, and the backends that answer."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Annotated

from pydantic import Field, IPvAnyAddress, IPvAnyNetwork

from dispatcher.model.base import Choice, Duration, Model, Name, PortNumber
from dispatcher.model.load import LoadSpec
from dispatcher.model.policy import Policy

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Weight = Annotated[float, Field(ge=0, le=10**6)]


class Protocol(Choice):
    TCP = "TCP"
    UDP = "UDP"


class Affinity(Choice):
    NONE = "None"
    CLIENT_IP = "ClientIP"


class Port(Model):
    port: PortNumber
    end_port: PortNumber | None = None
    protocol: Protocol = Protocol.TCP
    target_port: PortNumber | Name | None = Field(None, union_mode="left_to_right")
    """A number, or a name in each backend's `ports`. For a range, where the range starts."""

    @property
    def last(self) -> int:
        return self.end_port or self.port


class Backend(Model):
    name: Name
    addresses: tuple[IPvAnyAddress, ...]
    """At most one of each family. `address` is short for a list of one."""
    node: Name | None = None
    """The dispatcher that the backend lives behind."""
    weight: Weight = 1
    drain: bool = False
    """Keeps its sessions and gets no new ones."""
    labels: dict[str, str] = {}
    ports: dict[str, PortNumber] = {}
    """The numbers behind named target ports."""
    load: LoadSpec | None = None

    def address_of(self, version: int) -> Address | None:
        return next((each for each in self.addresses if each.version == version), None)

    def port_for(self, port: Port) -> int | None:
        """Where this backend listens for `port`; None if it lacks the named port."""
        if isinstance(port.target_port, str):
            return self.ports.get(port.target_port)
        return port.target_port or port.port


class Service(Model):
    name: Name
    vips: Annotated[tuple[IPvAnyAddress, ...], Field(min_length=1, max_length=16)]
    ports: Annotated[tuple[Port, ...], Field(min_length=1, max_length=256)]
    session_affinity: Affinity = Affinity.NONE
    affinity_timeout: Duration = 10800
    """How long a client with no flows keeps its backend."""
    source_ranges: Annotated[tuple[IPvAnyNetwork, ...], Field(max_length=4096)] = ()
    backends: Annotated[tuple[Backend, ...], Field(max_length=4096)] = ()
    policy: Policy = Policy()


class Override(Model):
    """An operator's change to one backend, laid over whatever source defines it."""

    drain: bool | None = None
    weight: Weight | None = None
    deadline: Duration | None = None
    """With `drain`: end the sessions that are left after this long."""
