"""This node's place in the cluster: its pool, its peers, and whether it may own addresses."""

import time
from collections.abc import Iterable, Mapping

from dispatcher.model.base import Model
from dispatcher.model.config import NodeSettings
from dispatcher.model.kubernetes import AddressPoolSpec
from dispatcher.model.service import HostAddress
from dispatcher.sources.kubernetes.objects import Node, Pod
from dispatcher.sources.kubernetes.options import Options


class Membership(Model):
    node_pool: str = ""
    peers: dict[str, HostAddress] = {}
    draining: bool = False
    interfaces: tuple[str, ...] = ()

    def apply(self, settings: NodeSettings) -> NodeSettings:
        return settings.model_copy(update={"interfaces": settings.interfaces or self.interfaces})


class Census:
    """Works out the Membership, and remembers who ran a dispatcher a moment ago."""

    def __init__(self, options: Options, former: Membership) -> None:
        self._options = options
        self.current = former
        self._ready = set(former.peers)
        self._leaving: dict[str, float] = {}
        """When each node whose dispatcher is away stops being a peer."""

    @property
    def next_expiry(self) -> float | None:
        return min(self._leaving.values(), default=None)

    def pool_of(self, node: Node | None) -> str:
        return node.labels.get(self._options.pool_label, "") if node else ""

    def take(
        self,
        nodes: Mapping[str, Node],
        dispatchers: Iterable[Pod],
        address_pools: Iterable[AddressPoolSpec],
    ) -> None:
        own = nodes.get(self._options.settings.node)
        # A Node that is deleted and registered again must not drop its Services in between.
        pool = self.pool_of(own) if own else self.current.node_pool
        members = (nodes.get(name) for name in sorted(self._present(dispatchers)))
        interfaces = (
            name for spec in address_pools if spec.serves(pool) for name in spec.interfaces
        )
        self.current = Membership(
            node_pool=pool,
            peers={
                node.name: node.addresses[0]
                for node in members
                if node and node.addresses and self.pool_of(node) == pool
            },
            draining=own is not None and (own.cordoned or own.excluded),
            interfaces=tuple(sorted(set(interfaces))),
        )

    def _present(self, dispatchers: Iterable[Pod]) -> set[str]:
        now = time.monotonic()
        ready = {pod.node for pod in dispatchers if pod.ready and pod.node}
        self._leaving |= dict.fromkeys(self._ready - ready, now + self._options.peer_grace)
        self._leaving = {
            node: end for node, end in self._leaving.items() if end > now and node not in ready
        }
        self._ready = ready
        return ready | self._leaving.keys()
