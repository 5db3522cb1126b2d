"""Reads what a Service asks of the allocator."""

from collections.abc import Iterable
from ipaddress import ip_address

from dispatcher.controller.allocator import Request
from dispatcher.model.errors import InvalidError
from dispatcher.model.kubernetes import GROUP
from dispatcher.model.service import Address, Port
from dispatcher.sources.kubernetes.client import Json
from dispatcher.sources.kubernetes.objects import LoadBalancer

# Our annotations, and MetalLB's names for them: a Service that moves over needs no edit.
_ANNOTATIONS = {
    "addresses": "loadBalancerIPs",
    "address-pool": "address-pool",
    "sharing-key": "allow-shared-ip",
}


def read_request(raw: Json, balancer: LoadBalancer, ranges: Iterable[Port]) -> Request:
    """All but the addresses, so that it never fails."""
    spec = raw["spec"]
    return Request(
        key=balancer.key,
        namespace=balancer.namespace,
        ports=(
            *((each.protocol, each.port, each.port) for each in balancer.ports),
            *((each.protocol, each.port, each.last) for each in ranges),
        ),
        families=tuple(int(family.removeprefix("IPv")) for family in spec["ipFamilies"]),
        needs_every_family=spec.get("ipFamilyPolicy") == "RequireDualStack",
        address_pool=_annotation(raw, "address-pool"),
        sharing_key=_annotation(raw, "sharing-key"),
    )


def requested_addresses(raw: Json) -> tuple[Address, ...]:
    text = _annotation(raw, "addresses") or raw["spec"].get("loadBalancerIP", "")
    try:
        return tuple(ip_address(each.strip()) for each in text.split(",") if each.strip())
    except ValueError:
        raise InvalidError(f"expected IP addresses with commas between, not {text:.100}") from None


def _annotation(raw: Json, name: str) -> str | None:
    annotations, theirs = raw["metadata"].get("annotations") or {}, _ANNOTATIONS[name]
    keys = (f"{GROUP}/{name}", f"metallb.io/{theirs}", f"metallb.universe.tf/{theirs}")
    return next(filter(None, (annotations.get(key, "").strip() for key in keys)), None)
