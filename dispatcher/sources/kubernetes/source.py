"""Follows a cluster, and carries on from disk while its API server is away."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from dispatcher.model.config import Desired
from dispatcher.model.errors import HostError, InvalidError
from dispatcher.model.policy import Policy
from dispatcher.model.service import Port, Service
from dispatcher.sources.kubernetes import policies
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.cluster import Cluster
from dispatcher.sources.kubernetes.membership import Membership
from dispatcher.sources.kubernetes.objects import LoadBalancer
from dispatcher.sources.kubernetes.options import Options
from dispatcher.sources.kubernetes.overflow import sites_for
from dispatcher.sources.kubernetes.snapshot import Snapshot
from dispatcher.sources.kubernetes.translate import translate

# What is on disk may be months old, and its addresses another's: the cluster gets a head start.
_PATIENCE = 3.0
_DEFAULT_POLICY = Policy()


class KubernetesSource:
    name = "kubernetes"

    def __init__(self, api: Api, options: Options) -> None:
        self._api, self._options = api, options
        self._changed = asyncio.Event()
        self._snapshot = Snapshot(options.state_dir / "kubernetes", self._changed.set)
        self._services: dict[str, Service] = {}
        self._problems: dict[str, str] = {}
        self._held: set[str] = set()
        """The Services that wait for their pods' labels."""
        self._membership: Membership | None = None

    async def follow(self, publish: Callable[[Desired], None]) -> None:
        self._membership, self._services = await asyncio.to_thread(self._snapshot.load)
        try:
            async with self._api, asyncio.TaskGroup() as tasks:
                former = self._membership or Membership()
                self._cluster = Cluster(self._api, self._options, former, tasks, self._changed.set)
                self._cluster.dirty |= self._services.keys()
                tasks.create_task(self._snapshot.run())
                await self._publish_changes(publish)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _publish_changes(self, publish: Callable[[Desired], None]) -> None:
        cluster, last = self._cluster, None
        impatient_at = time.monotonic() + _PATIENCE
        on_disk = self._membership is not None
        while True:
            # Until every list is whole, what is missing from one says nothing.
            changed = cluster.synced and self._update()
            impatient = time.monotonic() >= impatient_at
            if last or (cluster.synced and cluster.settled) or (impatient and on_disk):
                desired = self._desired()
                if changed or not last or desired.problems != last.problems:
                    publish(last := desired)
            elif impatient and cluster.fault:
                raise HostError(f"{cluster.fault}; and no earlier state is on disk")
            await self._next_change(cluster.next_expiry if impatient or last else impatient_at)

    async def _next_change(self, deadline: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._changed.wait()
        self._changed.clear()

    def _desired(self) -> Desired:
        problems = self._problems | dict(self._cluster.problems())
        if self._snapshot.problem:
            problems["kubernetes state"] = self._snapshot.problem
        settings = (self._membership or Membership()).apply(self._options.settings)
        return Desired(settings, self._services.copy(), problems)

    def _update(self) -> bool:
        """Translate what is out of date, and say whether anything came out differently."""
        membership, changed = self._cluster.membership(), False
        names, self._cluster.dirty = self._cluster.dirty | self._held, set()
        self._held = set()
        for name in sorted(names):
            service = self._translate(name, membership.node_pool)
            self._cluster.note_reads(name)
            if service != self._services.get(name):
                changed = True
                self._snapshot.put_service(name, service)
                if service:
                    self._services[name] = service
                else:
                    del self._services[name]
        if membership is not self._membership and membership != self._membership:
            changed, self._membership = True, membership
            self._snapshot.put_membership(membership)
        return changed

    def _translate(self, name: str, node_pool: str) -> Service | None:
        self._problems.pop(name, None)
        former, balancer = self._services.get(name), self._cluster.balancers.items.get(name)
        if balancer is None or not (vips := balancer.vips(node_pool)):
            return None
        policy, ranges = self._policy(balancer, former)
        if policies.label_keys(policy) and not self._cluster.has_labels(balancer.namespace):
            self._held.add(name)
            return former
        try:
            slices = self._cluster.slices.group(name)
            sites = sites_for(self._options.overflow, balancer, policy, node_pool, vips)
            return translate(balancer, vips, slices, policy, ranges, self._cluster, sites)
        except InvalidError as error:
            self._problems[name] = str(error)
            return former if former and former.vips == vips else None

    def _policy(
        self, balancer: LoadBalancer, former: Service | None
    ) -> tuple[Policy, tuple[Port, ...]]:
        found = policies.ruling(self._cluster.policies.group(balancer.key))
        if found is None:
            return _DEFAULT_POLICY, ()
        try:
            return policies.accept(found, balancer)
        except InvalidError as error:
            self._problems[balancer.key] = f"DispatchPolicy {found.key}: {error}"
        if former:
            with contextlib.suppress(InvalidError):
                ranges = tuple(port for port in former.ports if port.end_port)
                policies.check(former.policy, ranges, balancer)
                return former.policy, ranges
        return _DEFAULT_POLICY, ()
