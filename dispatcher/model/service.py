"""A Service: the addresses that clients call, and the backends that answer."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyAddress,
    IPvAnyNetwork,
    WithJsonSchema,
    model_validator,
)

from dispatcher.model.base import (
    Choice,
    Duration,
    Model,
    Name,
    NestedError,
    PortNumber,
    PortOrName,
    refuse_repeats,
)
from dispatcher.model.load import LoadSpec
from dispatcher.model.policy import Policy
from dispatcher.model.sites import RemoteSite

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Weight = Annotated[float, Field(ge=0, le=10**6)]
Label = Annotated[str, Field(max_length=317)]  # The longest label key that Kubernetes allows.

_BROADCAST = IPv4Address("255.255.255.255")


def _no_numbers(value: object) -> object:
    """`ipaddress` would read the number 10 as 0.0.0.10."""
    return str(value).strip() if isinstance(value, int | str) else value


HostAddress = Annotated[
    IPvAnyAddress,
    BeforeValidator(_no_numbers),
    WithJsonSchema({"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}),
]
Range = Annotated[IPvAnyNetwork, BeforeValidator(_no_numbers)]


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
    target_port: PortOrName | None = None
    """A number, or a name in each backend's `ports`. For a range, where the range starts."""

    @property
    def last(self) -> int:
        return self.end_port or self.port

    @model_validator(mode="after")
    def _range_fits(self) -> Self:
        if self.last < self.port:
            raise NestedError(f"expected {self.port} or more, not {self.last}", "endPort")
        if isinstance(self.target_port, int):
            self.check_target(self.target_port, "targetPort")
        return self

    def check_target(self, start: int, *path: str | int) -> None:
        if (end := start + self.last - self.port) > 65535:
            raise NestedError(f"the range would end at port {end}, past 65535", *path)


def _describe_shorthand(schema: dict[str, Any]) -> None:
    schema["properties"]["address"] = schema["properties"]["addresses"]["items"]
    schema["required"].remove("addresses")
    schema["oneOf"] = [{"required": ["address"]}, {"required": ["addresses"]}]


class Backend(Model):
    model_config = ConfigDict(json_schema_extra=_describe_shorthand)

    name: Name
    addresses: Annotated[
        tuple[HostAddress, ...],
        Field(min_length=1, max_length=2, validation_alias=AliasChoices("addresses", "address")),
    ]
    """At most one of each family. `address` is short for a list of one."""
    node: Name | None = None
    """The dispatcher that the backend lives behind."""
    weight: Weight = 1
    drain: bool = False
    """Keeps its sessions and gets no new ones."""
    ready: bool = True
    """False counts as a failed health check."""
    labels: dict[Label, Label] = Field(default_factory=dict, max_length=256)
    ports: dict[Name, PortNumber] = Field(default_factory=dict, max_length=256)
    """The numbers behind named target ports."""
    load: LoadSpec | None = None

    @property
    def site(self) -> RemoteSite | None:
        return self.load.site if self.load else None

    def check_site(self, *path: str | int) -> None:
        if not (site := self.site):
            return
        if self.node:
            raise NestedError("another site lives behind no node of this pool", *path, "node")
        known = {each.version for each in site.senders}
        if lacking := {each.version for each in self.addresses} - known:
            message = f"expected the IPv{min(lacking)} addresses that the site sends from"
            raise NestedError(message, *path, "load", "site", "sources")

    def address_of(self, version: int) -> Address | None:
        return next((each for each in self.addresses if each.version == version), None)

    def port_for(self, port: Port) -> int | None:
        """Where this backend listens for `port`; None if it lacks the named port."""
        if self.site:  # a VIP like our own
            return port.port
        if isinstance(port.target_port, str):
            return self.ports.get(port.target_port)
        return port.target_port or port.port


class Service(Model):
    name: Name
    vips: Annotated[tuple[HostAddress, ...], Field(min_length=1, max_length=16)]
    ports: Annotated[tuple[Port, ...], Field(min_length=1, max_length=256)]
    session_affinity: Affinity = Affinity.NONE
    affinity_timeout: Duration = 10800
    """How long a client with no flows keeps its backend."""
    source_ranges: Annotated[tuple[Range, ...], Field(max_length=4096)] = ()
    backends: Annotated[tuple[Backend, ...], Field(max_length=4096, fail_fast=True)] = ()
    policy: Policy = Policy()

    def model_post_init(self, context: object) -> None:
        # Not validators: those would run again each time a Service is put inside another model.
        self._check_vips()
        self._check_ports()
        self._check_backends()
        self._check_sites()

    def check_port_names(self, *path: str | int) -> None:
        """In what a person wrote, a name that no backend has is a slip. In a cluster it is not."""
        for index, port in enumerate(self.ports):
            if self.backends and not any(backend.port_for(port) for backend in self.backends):
                message = f"no backend has a port named {port.target_port} in its `ports`"
                raise NestedError(message, *path, "ports", index, "targetPort")

    @property
    def has_sites(self) -> bool:
        return any(each.site for each in self.backends)

    def _check_sites(self) -> None:
        for index, backend in enumerate(self.backends):
            backend.check_site("backends", index)
        joins_flows = self.session_affinity is Affinity.CLIENT_IP and not self.policy.session_ports
        if joins_flows and self.has_sites:
            message = "another site would take all our clients for one: set policy.sessionPorts"
            raise NestedError(message, "sessionAffinity")

    def _check_vips(self) -> None:
        refuse_repeats(self.vips, "vips")
        for index, vip in enumerate(self.vips):
            refuse_unroutable(vip, "vips", index)

    def _check_ports(self) -> None:
        ordered = sorted(enumerate(self.ports), key=lambda each: (each[1].protocol, each[1].port))
        for (one, low), (other, high) in pairwise(ordered):
            if low.protocol is high.protocol and high.port <= low.last:
                message = f"{high.protocol} port {high.port} is listed twice"
                raise NestedError(message, "ports", max(one, other))

    def _check_backends(self) -> None:
        refuse_repeats((backend.name for backend in self.backends), "backends", "name")
        vips, families = set(self.vips), {vip.version for vip in self.vips}
        named = [(p, p.target_port) for p in self.ports if isinstance(p.target_port, str)]
        for index, backend in enumerate(self.backends):
            path = ("backends", index, "addresses")
            for position, address in enumerate(backend.addresses):
                refuse_unroutable(address, *path, position)
                if address in vips:
                    raise NestedError(f"{address} is this Service's own VIP", *path, position)
            versions = {address.version for address in backend.addresses}
            if len(versions) < len(backend.addresses):
                raise NestedError("expected at most one IPv4 and one IPv6 address", *path)
            if not versions & families:
                raise NestedError(f"expected an IPv{min(families)} address, like the VIP", *path)
            for port, name in named:
                port.check_target(backend.ports.get(name, 1), "backends", index, "ports", name)


class Override(Model):
    """An operator's change to one backend, laid over whatever source defines it."""

    drain: bool | None = None
    weight: Weight | None = None
    deadline: Duration | None = None
    """With `drain`: end the sessions that are left after this long."""

    @model_validator(mode="after")
    def _deadline_needs_drain(self) -> Self:
        if self.deadline is not None and not self.drain:
            raise NestedError("a deadline needs drain: true", "deadline")
        return self


def refuse_unroutable(address: Address, *path: str | int) -> None:
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        raise NestedError(f"write this IPv4-mapped address as {address.ipv4_mapped}", *path)
    if address.is_unspecified:
        kind = "the unspecified"
    elif address.is_loopback:
        kind = "a loopback"
    elif address.is_multicast or address == _BROADCAST:
        kind = "a multicast or broadcast"
    elif isinstance(address, IPv6Address) and (address.is_link_local or address.scope_id):
        kind = "a link-local"
    else:
        return
    raise NestedError(f"{address} is {kind} address; expected one that can be routed", *path)
