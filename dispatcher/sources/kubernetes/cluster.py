"""What this node knows of the cluster, and which Services each change touches."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from dispatcher.model.kubernetes import AddressPoolSpec
from dispatcher.model.load import LoadSpec
from dispatcher.sources.kubernetes import objects
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.local import LocalPods
from dispatcher.sources.kubernetes.membership import Census, Membership
from dispatcher.sources.kubernetes.mirror import Mirror
from dispatcher.sources.kubernetes.objects import Custom, LoadBalancer, Node, Pod, Slice
from dispatcher.sources.kubernetes.options import Options
from dispatcher.sources.kubernetes.policies import parse_policy

_Fact = tuple[str, str]
"""Something that a translation reads: ("node", name), ("pod", key) or ("labels", namespace)."""


class Cluster:
    """A translation's Surroundings. It notes what each one reads, to know when to redo it."""

    def __init__(
        self,
        api: Api,
        options: Options,
        former: Membership,
        tasks: asyncio.TaskGroup,
        wake: Callable[[], None],
    ) -> None:
        self.node = options.settings.node
        self.dirty: set[str] = set()
        """The Services to translate again."""
        self._tasks = tasks
        self._census, self._recount = Census(options, former), True
        self._readers: defaultdict[_Fact, set[str]] = defaultdict(set)
        self._read: dict[str, set[_Fact]] = {}
        self._reading: set[_Fact] = set()
        self._labelled: dict[str, tuple[Mirror[Pod], asyncio.Task[None]]] = {}
        self._local = LocalPods(
            cgroup_root=options.cgroup_root,
            kubelet_socket=options.kubelet_socket,
            retry=options.pace.retry,
            changed=lambda pod: self._touch(("pod", pod)),
            wake=wake,
        )
        mirror: Callable[..., Mirror[Any]] = partial(Mirror, api, wake=wake, pace=options.pace)
        self._mirror = mirror
        self.balancers: Mirror[LoadBalancer] = mirror(
            objects.SERVICES,
            partial(LoadBalancer.parse, lb_class=options.lb_class),
            partial(self._service_changed, attrgetter("key")),
        )
        service = attrgetter("service")
        self.slices: Mirror[Slice] = mirror(
            objects.SLICES,
            Slice.parse,
            partial(self._service_changed, service),
            select={
                "labelSelector": f"{objects.SERVICE_NAME_LABEL},!service.kubernetes.io/headless"
            },
            group_by=service,
        )
        self.policies = mirror(
            objects.POLICIES,
            parse_policy,
            partial(self._service_changed, service),
            group_by=service,
            optional=True,
        )
        self._nodes: Mirror[Node] = mirror(objects.NODES, Node.parse, self._node_changed)
        self._address_pools: Mirror[AddressPoolSpec] = mirror(
            objects.ADDRESS_POOLS,
            lambda raw: Custom.parse(raw, AddressPoolSpec).spec,
            self._membership_changed,
            optional=True,
        )
        self._dispatchers: Mirror[Pod] = mirror(
            objects.PODS,
            Pod.parse,
            self._membership_changed,
            namespace=options.namespace,
            select={"labelSelector": options.peer_selector},
        )
        on_this_node = {"fieldSelector": f"spec.nodeName={self.node}"}
        self._mirrors: list[Mirror[Any]] = [
            self.balancers,
            self.slices,
            self.policies,
            self._nodes,
            self._address_pools,
            mirror(objects.PODS, Pod.parse, self._local.update, select=on_this_node),
            *([self._dispatchers] if options.peer_selector else []),
        ]
        for each in self._mirrors:
            tasks.create_task(each.run())
        tasks.create_task(self._local.run())

    @property
    def synced(self) -> bool:
        return all(each.synced for each in self._mirrors)

    @property
    def settled(self) -> bool:
        """Whether the answers to a translation's own questions are in, too."""
        return self._local.settled and all(each.synced for each, _ in self._labelled.values())

    @property
    def fault(self) -> str | None:
        mirrors = (*self._mirrors, *(each for each, _ in self._labelled.values()))
        return next((each.fault for each in mirrors if each.fault), None)

    def problems(self) -> Iterator[tuple[str, str]]:
        if self.fault:
            yield "kubernetes", self.fault
        if self._local.problem:
            yield "kubelet", self._local.problem
        if lost := self._local.lost:
            yield "cgroups", f"pod {min(lost)} has no cgroup here, so its load is unknown"
        if self._census.problem:
            yield "pool", self._census.problem
        if self._nodes.items and self.node not in self._nodes.items:
            yield "node", f"the cluster has no Node named {self.node}: set --node"

    @property
    def next_expiry(self) -> float | None:
        return self._census.next_expiry

    def membership(self) -> Membership:
        """Bring it up to date, and mark the Services that its changes touch."""
        former = self._census.current
        if self._recount or self.next_expiry:
            self._recount = False
            self._census.take(
                self._nodes.items,
                list(self._dispatchers.items.values()),
                self._address_pools.items.values(),
            )
            current = self._census.current
            if current.node_pool != former.node_pool:
                self.dirty |= self.balancers.items.keys()
            for node in current.peers.keys() ^ former.peers.keys():
                self._touch(("node", node))
        return self._census.current

    def note_reads(self, service: str) -> None:
        """Put down to `service` all that was read since the last call."""
        read, self._reading = self._reading, set()
        for fact in self._read.pop(service, set()) - read:
            self._readers[fact].discard(service)
            if not self._readers[fact]:
                del self._readers[fact]
                if fact[0] == "labels":
                    self._labelled.pop(fact[1])[1].cancel()
        for fact in read:
            self._readers[fact].add(service)
        if read:
            self._read[service] = read

    def has_labels(self, namespace: str) -> bool:
        """Follow the labels of a namespace's pods, and say whether they have arrived.

        Few policies need them, and all the pods of a cluster are too many for an edge node.
        """
        self._reading.add(("labels", namespace))
        if namespace not in self._labelled:
            mirror = self._mirror(
                objects.PODS, Pod.parse, self._pod_changed, namespace=namespace, metadata_only=True
            )
            self._labelled[namespace] = mirror, self._tasks.create_task(mirror.run())
        return self._labelled[namespace][0].synced

    def in_pool(self, node: str) -> bool:
        return self._census.pool_of(self._node(node)) == self._census.current.node_pool

    def is_peer(self, node: str) -> bool:
        self._reading.add(("node", node))
        return node in self._census.current.peers

    def node_labels(self, node: str) -> Mapping[str, str]:
        found = self._node(node)
        return found.labels if found else {}

    def pod_labels(self, pod: str) -> Mapping[str, str]:
        self._reading.add(("pod", pod))
        found = self._labelled[pod.rpartition(".")[2]][0].items.get(pod)
        return found.labels if found else {}

    def local_load(self, pod: str) -> LoadSpec | None:
        self._reading.add(("pod", pod))
        return self._local.load(pod)

    def _node(self, name: str) -> Node | None:
        self._reading.add(("node", name))
        return self._nodes.items.get(name)

    def _touch(self, fact: _Fact) -> None:
        self.dirty.update(self._readers.get(fact, ()))

    def _service_changed(self, service_of: Callable[[Any], str], *versions: object) -> None:
        self.dirty.update(service_of(each) for each in versions if each)

    def _pod_changed(self, *versions: Pod | None) -> None:
        for pod in filter(None, versions):
            self._touch(("pod", pod.key))

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        self._recount = True
        if not (old and new and old.labels == new.labels):
            for node in filter(None, (old, new)):
                self._touch(("node", node.name))

    def _membership_changed(self, *_: object) -> None:
        self._recount = True
