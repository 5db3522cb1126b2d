"""The objects that the controller follows."""

from dataclasses import dataclass, fields
from typing import Any, Self

from dispatcher.model.kubernetes import AddressPoolSpec
from dispatcher.sources.kubernetes.client import Json, Resource
from dispatcher.sources.kubernetes.mirror import Mirror, key_of
from dispatcher.sources.kubernetes.objects import Custom, LoadBalancer, Node, is_our_condition, trim
from dispatcher.sources.kubernetes.policies import DispatchPolicy

POOL_SERVICES = Resource("network.openyurt.io/v1alpha1", "poolservices")
_POOL_SELECTOR = "service.openyurt.io/nodepool-labelselector"


@dataclass(frozen=True, slots=True)
class Service:
    """Any Service that has, or had, to do with a load balancer."""

    key: str
    balancer: LoadBalancer | None
    """None unless it is ours."""
    raw: Json

    @classmethod
    def parse(cls, raw: Json, lb_class: str | None) -> Self | None:
        if raw["spec"].get("type") != "LoadBalancer" and not _is_marked(raw):
            return None
        key = key_of(raw["metadata"]["name"], raw["metadata"]["namespace"])
        return cls(key, LoadBalancer.parse(raw, lb_class), trim(raw))

    @property
    def is_anothers(self) -> bool:
        return self.balancer is None and self.raw["spec"].get("type") == "LoadBalancer"

    @property
    def is_another_headrooms(self) -> bool:
        return self.is_anothers and _is_marked(self.raw)

    @property
    def has_pool_services(self) -> bool:
        """Then yurt-manager picks its NodePools, and adds their addresses up in its status."""
        annotations = self.raw["metadata"].get("annotations") or {}
        return bool(annotations.get(_POOL_SELECTOR)) and "loadBalancerClass" in self.raw["spec"]


@dataclass(frozen=True, slots=True)
class PoolService:
    """OpenYurt's record of one Service in one NodePool."""

    service: str
    node_pool: str
    raw: Json

    @classmethod
    def parse(cls, raw: Json, lb_class: str | None) -> Self | None:
        meta = raw["metadata"]
        labels = meta.get("labels") or {}
        service, pool = labels.get("openyurt.io/service-name"), labels.get("openyurt.io/pool-name")
        is_ours = (raw.get("spec") or {}).get("loadBalancerClass") == lb_class
        if not is_ours or meta["name"] != f"{service}-{pool}" or not service or not pool:
            return None
        return cls(key_of(service, meta["namespace"]), pool, trim(raw))


def _is_marked(raw: Json) -> bool:
    return any(is_our_condition(each["type"]) for each in raw["status"].get("conditions") or ())


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    services: Mirror[Service]
    nodes: Mirror[Node]
    address_pools: Mirror[Custom[AddressPoolSpec]]
    policies: Mirror[DispatchPolicy]
    """Grouped by Service, as are `pool_services`."""
    pool_services: Mirror[PoolService]

    @property
    def mirrors(self) -> list[Mirror[Any]]:
        return [getattr(self, each.name) for each in fields(self)]
