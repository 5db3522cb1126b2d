"""This node's place in the cluster: its pool, its peers, and whether it may own addresses."""

import time
from collections.abc import Iterable, Mapping, Sequence

from dispatcher.model.base import Model
from dispatcher.model.config import NodeSettings
from dispatcher.model.kubernetes import AddressPoolSpec
from dispatcher.model.pool import MAX_PEERS, Peer
from dispatcher.model.service import Address, HostAddress
from dispatcher.sources.kubernetes.objects import Node, Pod
from dispatcher.sources.kubernetes.options import Options


class Membership(Model):
    node_pool: str = ""
    peers: dict[str, HostAddress] = {}
    cordoned: bool = False
    interfaces: tuple[str, ...] = ()

    def apply(self, settings: NodeSettings) -> NodeSettings:
        peers = tuple(Peer(name=name, address=address) for name, address in self.peers.items())
        return settings.model_copy(
            update={
                "pool": settings.pool and settings.pool.model_copy(update={"peers": peers}),
                "cordoned": settings.cordoned or self.cordoned,
                "extra_interfaces": tuple(sorted({*settings.extra_interfaces, *self.interfaces})),
            }
        )


class Census:
    """Works out the Membership.

    A node is a peer while its dispatcher is ready, and for a while on either side. Before: if it
    started unheard, it would take every VIP. After: its programs forward through a restart.
    """

    def __init__(self, options: Options, former: Membership) -> None:
        self.current = former
        self.problem: str | None = None
        self.next_expiry: float | None = None
        self._options = options
        self._ready = set(former.peers)
        # When each stops being a peer.
        self._joining: dict[str, float] = {}
        self._leaving: dict[str, float] = {}

    def pool_of(self, node: Node | None) -> str:
        return node.labels.get(self._options.pool_label, "") if node else ""

    def take(
        self,
        nodes: Mapping[str, Node],
        dispatchers: Sequence[Pod],
        address_pools: Iterable[AddressPoolSpec],
    ) -> None:
        settings = self._options.settings
        own = nodes.get(settings.node)
        # A Node that is deleted and registered again must not drop its Services in between.
        pool = self.pool_of(own) if own else self.current.node_pool
        if self._options.peer_selector:
            present = (nodes[name] for name in self._present(dispatchers) if name in nodes)
            peers = self._addresses(each for each in present if self.pool_of(each) == pool)
        else:
            peers = (
                {each.name: each.address for each in settings.pool.peers} if settings.pool else {}
            )
        serving = (each for each in address_pools if each.serves(pool))
        self.current = Membership(
            node_pool=pool,
            peers=peers,
            cordoned=own is not None and (own.cordoned or own.excluded),
            interfaces=tuple(sorted({name for each in serving for name in each.interfaces})),
        )

    def _present(self, dispatchers: Sequence[Pod]) -> list[str]:
        """The ready come first."""
        now = time.monotonic()
        end = now + self._options.peer_grace
        ready = {pod.node for pod in dispatchers if pod.node and pod.ready}
        starting = {pod.node for pod in dispatchers if pod.node and pod.hopeful} - ready
        self._joining = {node: self._joining.get(node, end) for node in starting}
        self._leaving |= dict.fromkeys(self._ready - ready, end)
        self._leaving = {node: at for node, at in self._leaving.items() if node not in ready}
        self._ready = ready
        waiting = [
            each for each in (*self._joining.items(), *self._leaving.items()) if each[1] > now
        ]
        self.next_expiry = min((at for _, at in waiting), default=None)
        return [*sorted(ready), *sorted({node for node, _ in waiting})]

    def _addresses(self, nodes: Iterable[Node]) -> dict[str, Address]:
        names: dict[Address, str] = {}
        for node in nodes:
            if node.addresses:  # A replaced machine's Node may linger, with the same address.
                names.setdefault(node.addresses[0], node.name)
        self.problem = None
        if len(names) > MAX_PEERS:
            self.problem = (
                f"{len(names)} nodes run a dispatcher, and a pool has {MAX_PEERS} at most"
            )
        return dict(sorted((name, address) for address, name in names.items())[:MAX_PEERS])
