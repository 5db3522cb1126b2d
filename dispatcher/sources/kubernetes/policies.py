"""Which DispatchPolicy rules a Service, and whether it may. Nodes and the controller agree here."""

from collections.abc import Iterable, Sequence

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.health import CheckType
from dispatcher.model.kubernetes import DispatchPolicySpec
from dispatcher.model.policy import Policy
from dispatcher.model.service import Port, Protocol, Service
from dispatcher.sources.kubernetes.client import Json
from dispatcher.sources.kubernetes.objects import Custom, LoadBalancer, ServicePort

DispatchPolicy = Custom[DispatchPolicySpec]

_ANY_VIP = "192.0.2.1"


def parse_policy(raw: Json) -> DispatchPolicy:
    return Custom.parse(raw, DispatchPolicySpec)


def ruling(policies: Iterable[DispatchPolicy]) -> DispatchPolicy | None:
    """The oldest, so that a second one never takes over by accident."""
    return min(policies, key=lambda each: (each.created, each.key), default=None)


def accept(found: DispatchPolicy, balancer: LoadBalancer) -> tuple[Policy, tuple[Port, ...]]:
    """The policy and its port ranges. Raises InvalidError if this Service can't have them."""
    if found.spec is None:
        raise InvalidError(found.error)
    policy = found.spec.policy
    ranges = tuple(Port(**dict(each)) for each in found.spec.port_ranges)
    check(policy, ranges, balancer)
    return policy, ranges


def check(policy: Policy, ranges: Sequence[Port], balancer: LoadBalancer) -> None:
    if calls_backends(policy) and not balancer.has_selector:
        raise InvalidError(
            "load and healthCheck may reach only the Service's own pods, and it has no selector"
        )
    if ranges:
        check_service(balancer, ranges)


def check_service(balancer: LoadBalancer, ranges: Sequence[Port]) -> None:
    """Raises InvalidError if nodes could not serve it, whatever its address and its pods."""
    own = [{"port": each.port, "protocol": each.protocol} for each in served(balancer, ranges)]
    outline = {"name": balancer.key, "vips": [_ANY_VIP], "sourceRanges": balancer.source_ranges}
    validate(Service, outline | {"ports": [*ranges, *own]})


def calls_backends(policy: Policy) -> bool:
    """Whether the node would send requests of the tenant's choosing, from the host's network."""
    health = policy.health_check
    plain = health.type in (None, CheckType.TCP, CheckType.NONE) and health.port is None
    return policy.load is not None or not plain


def label_keys(policy: Policy) -> frozenset[str]:
    """The labels that a policy tells backends apart by."""
    groups = [policy.distribution.by] if policy.distribution else []
    return frozenset(key for rule in policy.rules for key in rule.backends).union(groups)


def served(balancer: LoadBalancer, ranges: Sequence[Port]) -> list[ServicePort]:
    """The Service's TCP and UDP ports, less those that a range already sends to the same place."""
    return [
        port
        for port in balancer.ports
        if port.protocol in tuple(Protocol) and not any(_covers(each, port) for each in ranges)
    ]


def _covers(span: Port, port: ServicePort) -> bool:
    start = span.target_port if isinstance(span.target_port, int) else span.port
    return (
        span.protocol == port.protocol
        and span.port <= port.port <= span.last
        and port.target == start + port.port - span.port
    )
