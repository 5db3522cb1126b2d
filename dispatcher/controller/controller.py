"""One term as leader: follows the cluster, and passes each change to what must act on it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from dispatcher.controller.addresses import Addresses
from dispatcher.controller.allocator import Range
from dispatcher.controller.queue import Queue
from dispatcher.controller.status import Finding, write_status
from dispatcher.controller.view import POOL_SERVICES, PoolService, Service, View
from dispatcher.model.errors import InvalidError
from dispatcher.model.kubernetes import AddressPoolSpec
from dispatcher.sources.kubernetes import objects, policies
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.mirror import Mirror, Pace
from dispatcher.sources.kubernetes.objects import Custom, Node
from dispatcher.sources.kubernetes.policies import DispatchPolicy

_COUNT_PAUSE = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    lb_class: str | None = None
    pool_label: str
    default_pool: AddressPoolSpec | None = None
    """Stands in for an AddressPool named `default`, while there is none."""
    pace: Pace = field(default_factory=Pace)


class Controller:
    """It starts from what the cluster's objects say, and stores nothing anywhere else."""

    def __init__(self, api: Api, options: Options) -> None:
        self._api, self._options = api, options
        self._heard = asyncio.Event()
        self._services = Queue(self._reconcile_service, retry=options.pace.retry)
        self._policies = Queue(self._reconcile_policies, retry=options.pace.retry)
        self._address_pools = Queue(self._reconcile_address_pool, retry=options.pace.retry)
        mirror: Callable[..., Mirror[Any]] = partial(
            Mirror, api, wake=self._heard.set, pace=options.pace
        )
        part = partial(
            mirror, changed=self._part_changed, group_by=attrgetter("service"), optional=True
        )
        ours = options.lb_class
        self._view = View(
            services=mirror(
                objects.SERVICES, partial(Service.parse, lb_class=ours), self._service_changed
            ),
            nodes=mirror(objects.NODES, Node.parse, self._node_changed),
            address_pools=mirror(
                objects.ADDRESS_POOLS,
                partial(Custom.parse, model=AddressPoolSpec),
                self._address_pool_changed,
                optional=True,
            ),
            policies=part(objects.POLICIES, policies.parse_policy),
            pool_services=part(POOL_SERVICES, partial(PoolService.parse, lb_class=ours)),
        )
        self._addresses = Addresses(api, self._view)
        self._ranges: dict[str, Range] = {}
        self._surveyed: object = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for mirror in self._view.mirrors:
                tasks.create_task(mirror.run())
            while not self._synced:
                await self._listen()
            self._survey()
            for queue in (self._services, self._policies, self._address_pools):
                tasks.create_task(queue.run())
            while True:
                await self._listen()

    @property
    def _synced(self) -> bool:
        return all(mirror.synced for mirror in self._view.mirrors)

    async def _listen(self) -> None:
        await self._heard.wait()
        self._heard.clear()
        if fault := next((each.fault for each in self._view.mirrors if each.fault), None):
            log.warning("%s", fault)
            await asyncio.sleep(self._options.pace.retry)

    def _survey(self) -> None:
        if not self._synced:
            return
        nodes = list(self._view.nodes.items.values())
        nodes = [each for each in nodes if not each.excluded] or nodes
        node_pools = {each.labels.get(self._options.pool_label, "") for each in nodes} or {""}
        ranges = dict(self._ranges)
        if self._options.default_pool and "default" not in ranges:
            ranges["default"] = Range("default", self._options.default_pool)
        facts = node_pools, {name: each.spec for name, each in ranges.items()}
        if facts != self._surveyed:
            self._surveyed = facts
            self._addresses.survey(list(ranges.values()), node_pools)
            self._services.add(self._view.services.items)

    def _service_changed(self, old: Service | None, new: Service | None) -> None:
        for key in {each.key for each in (old, new) if each}:
            theirs = objects.ingress_addresses(new.raw["status"]) if new and new.is_anothers else ()
            self._addresses.allocator.reserve(f"service/{key}", theirs)
            self._services.add([key])
            self._policies.add([key])
            if old:  # It may have freed a port, or another balancer's address.
                self._services.add(self._addresses.waiting)

    def _part_changed(self, *versions: DispatchPolicy | PoolService | None) -> None:
        keys = {each.service for each in versions if each}
        self._services.add([*keys, *self._addresses.waiting])
        self._policies.add(keys)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        for name in {each.name for each in (old, new) if each}:
            self._addresses.allocator.reserve(f"node/{name}", new.addresses if new else ())
        self._survey()

    def _address_pool_changed(
        self, old: Custom[AddressPoolSpec] | None, new: Custom[AddressPoolSpec] | None
    ) -> None:
        if new:
            self._address_pools.add([new.key])
            if new.spec:  # After a bad edit, the last good one stays.
                self._ranges[new.key] = Range(new.key, new.spec)
        elif old:
            self._ranges.pop(old.key, None)
        self._survey()

    async def _reconcile_service(self, key: str) -> None:
        if await self._addresses.reconcile(key):
            self._services.add(self._addresses.waiting - {key})
        self._address_pools.add(self._ranges)

    async def _reconcile_policies(self, key: str) -> None:
        service, found = self._view.services.items.get(key), self._view.policies.group(key)
        if not (service and service.is_another_headrooms):
            for each in found:
                finding = _judge(each, policies.ruling(found) or each, service)
                await write_status(self._api, objects.POLICIES, each.raw, [finding])

    async def _reconcile_address_pool(self, name: str) -> None:
        await asyncio.sleep(_COUNT_PAUSE)  # One write for a run of new Services.
        if pool := self._view.address_pools.items.get(name):
            finding = Finding("Accepted", True, "Accepted", "its addresses can be assigned")
            if pool.error:
                finding = Finding("Accepted", False, "Invalid", pool.error)
            usable = self._ranges.get(name)
            fields = {"assigned": self._addresses.allocator.assigned(usable) if usable else 0}
            await write_status(self._api, objects.ADDRESS_POOLS, pool.raw, [finding], fields)


def _judge(policy: DispatchPolicy, ruling: DispatchPolicy, service: Service | None) -> Finding:
    refusal = partial(Finding, "Accepted", False)
    if policy.error:
        return refusal("Invalid", policy.error)
    if not (service and service.balancer):
        return refusal("NoService", f"Headroom serves no LoadBalancer Service {policy.service}")
    if ruling is not policy:
        return refusal("Conflicted", f"{ruling.key} is older, and names the same Service")
    try:
        policies.accept(policy, service.balancer)
    except InvalidError as error:
        return refusal("Invalid", str(error))
    return Finding("Accepted", True, "Accepted", f"it applies to {policy.service}")
