"""The other sites that a cluster's Services may spill to. Only a node's own settings name them."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from dispatcher.model.base import Model, Name, NestedError
from dispatcher.model.kubernetes import PoolName
from dispatcher.model.policy import Policy
from dispatcher.model.service import Address, Affinity, Backend
from dispatcher.sources.kubernetes.objects import LoadBalancer


class Overflow(Model):
    service: Name
    """As `name.namespace`."""
    node_pools: Annotated[tuple[PoolName, ...], Field(max_length=4096)] = ()
    """Those that spill there. By default, all."""
    backend: Backend

    @model_validator(mode="after")
    def _is_a_site(self) -> Self:
        if "." not in self.service:
            raise NestedError("expected name.namespace", "service")
        if not self.backend.site:
            raise NestedError("expected load.site", "backend")
        self.backend.check_site("backend")
        return self


def sites_for(
    overflow: Iterable[Overflow],
    balancer: LoadBalancer,
    policy: Policy,
    node_pool: str,
    vips: Sequence[Address],
) -> list[Backend]:
    """None for a Service that needs its clients' addresses, which another site would not see."""
    joins_flows = balancer.affinity == Affinity.CLIENT_IP and not policy.session_ports
    if balancer.keeps_client_address or joins_flows:
        return []
    return [
        each.backend
        for each in overflow
        if each.service == balancer.key
        and (not each.node_pools or node_pool in each.node_pools)
        and any(each.backend.address_of(vip.version) for vip in vips)
        and not set(each.backend.addresses) & set(vips)  # That site is this one.
    ]
