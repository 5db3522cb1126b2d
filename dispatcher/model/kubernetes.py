"""The custom resources. `scripts/crds` turns these into the chart's definitions."""

from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal

from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from dispatcher.model.base import Model, PortNumber
from dispatcher.model.config import Interface
from dispatcher.model.faults import validate
from dispatcher.model.health import HealthCheck
from dispatcher.model.policy import Policy
from dispatcher.model.scaler import PoolScalerSpec, TargetStatus
from dispatcher.model.service import Address, Port

GROUP = "headroom.internal"
VERSION = "v1alpha1"

_IP = "[0-9A-Fa-f.:]+"


def address_span(text: str) -> tuple[Address, Address]:
    """The first and last address of a CIDR, of `first-last`, or of one address."""
    if "-" not in text:
        network = ip_network(text.strip())
        return network[0], network[-1]
    first, last = (ip_address(end.strip()) for end in text.split("-", 1))
    if first.version != last.version or int(first) > int(last):
        raise ValueError(f"expected two addresses of one family, the lower first, not {text}")
    return first, last


def _is_span(text: str) -> str:
    for end in address_span(text):
        if end.is_unspecified or end.is_loopback or end.is_multicast or end.is_link_local:
            raise ValueError(f"{end} cannot be a Service's address")
    return text


AddressRange = Annotated[
    str,
    Field(pattern=rf"^{_IP}(/[0-9]{{1,3}}| ?- ?{_IP})?$", max_length=96),
    AfterValidator(_is_span),
]
PoolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=63)]


class PortRange(Port):
    end_port: PortNumber
    """The last port of the range."""
    target_port: PortNumber | None = None
    """Where the range starts on the pods. By default, at the same port."""


class TenantHealthCheck(HealthCheck):
    """How the pods are checked from each node."""

    tls_files: SkipJsonSchema[None] = None


class DispatchPolicySpec(Policy):
    """How the sessions of a Service are placed."""

    service: Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)]
    """The name of a LoadBalancer Service in this namespace."""
    port_ranges: Annotated[tuple[PortRange, ...], Field(max_length=64)] = ()
    """Served beside the Service's own ports."""
    health_check: TenantHealthCheck = TenantHealthCheck()

    @property
    def policy(self) -> Policy:
        keys = self.model_dump(include=set(Policy.model_fields), exclude_unset=True)
        return validate(Policy, keys)


class AddressPoolSpec(Model):
    """Addresses to give to LoadBalancer Services."""

    addresses: Annotated[tuple[AddressRange, ...], Field(min_length=1, max_length=1024)]
    """CIDRs, ranges such as `192.0.2.10-192.0.2.20`, or single addresses."""
    node_pools: Annotated[tuple[PoolName, ...], Field(max_length=4096)] = ()
    """The node pools that use the addresses. Each is a network of its own, and can use them all.
    By default every node pool draws on the addresses, and no two get the same one."""
    interfaces: Annotated[tuple[Interface, ...], Field(max_length=64)] = ()
    """The interfaces on which clients reach the addresses."""
    auto_assign: bool = True
    """If false, only a Service that asks for this pool or for one of its addresses gets one."""

    def serves(self, node_pool: str) -> bool:
        return not self.node_pools or node_pool in self.node_pools


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: str
    observed_generation: int | None = None


class Status(Model):
    """What the controller found."""

    conditions: tuple[Condition, ...] = ()


class AddressPoolStatus(Status):
    """What the controller found."""

    assigned: int | None = None
    """How many of the addresses are in use."""


class PoolScalerStatus(Status):
    """What the scaler found."""

    replicas: int = 0
    """The pods of all the targets together."""
    clusters: int = 0
    """How many clusters have replicas."""
    selector: str | None = None
    targets: tuple[TargetStatus, ...] = ()


@dataclass(frozen=True, slots=True)
class Column:
    """What `kubectl get` prints."""

    name: str
    path: str
    type: str = "string"


@dataclass(frozen=True, slots=True)
class CustomKind:
    name: str
    plural: str
    namespaced: bool
    spec: type[Model]
    status: type[Model]
    columns: tuple[Column, ...]
    scales: bool = False
    """Has a scale subresource."""


_ACCEPTED = (
    Column("Accepted", '.status.conditions[?(@.type=="Accepted")].status'),
    Column("Reason", '.status.conditions[?(@.type=="Accepted")].reason'),
)
DISPATCH_POLICY = CustomKind(
    name="DispatchPolicy",
    plural="dispatchpolicies",
    namespaced=True,
    spec=DispatchPolicySpec,
    status=Status,
    columns=(
        Column("Service", ".spec.service"),
        Column("Algorithm", ".spec.algorithm"),
        *_ACCEPTED,
    ),
)
ADDRESS_POOL = CustomKind(
    name="AddressPool",
    plural="addresspools",
    namespaced=False,
    spec=AddressPoolSpec,
    status=AddressPoolStatus,
    columns=(
        Column("Addresses", ".spec.addresses"),
        Column("Node pools", ".spec.nodePools"),
        Column("Assigned", ".status.assigned", "integer"),
        *_ACCEPTED,
    ),
)
POOL_SCALER = CustomKind(
    name="PoolScaler",
    plural="poolscalers",
    namespaced=True,
    spec=PoolScalerSpec,
    status=PoolScalerStatus,
    columns=(
        Column("Desired", ".spec.replicas", "integer"),
        Column("Replicas", ".status.replicas", "integer"),
        Column("Clusters", ".status.clusters", "integer"),
        _ACCEPTED[0],
        Column("State", '.status.conditions[?(@.type=="Scaled")].reason'),
    ),
    scales=True,
)
KINDS = (DISPATCH_POLICY, ADDRESS_POOL, POOL_SCALER)
