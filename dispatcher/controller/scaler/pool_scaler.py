"""One PoolScaler: divides its replicas whenever anything changes, and writes its status."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from http import HTTPStatus

from dispatcher.controller.scaler.cluster import POOL_SCALERS, Cluster, Context
from dispatcher.controller.scaler.shares import common_selector, decide
from dispatcher.controller.scaler.workload import REFUSED, Workload
from dispatcher.controller.status import Finding, write_status
from dispatcher.model.errors import InvalidError
from dispatcher.model.kubernetes import GROUP
from dispatcher.model.scaler import PoolScalerSpec, TargetState, TargetStatus
from dispatcher.sources.kubernetes.client import ApiError, Json
from dispatcher.sources.kubernetes.objects import Custom

log = logging.getLogger(__name__)


class PoolScaler:
    spec: PoolScalerSpec

    def __init__(self, context: Context, found: Custom[PoolScalerSpec]) -> None:
        meta = found.raw["metadata"]
        self.uid, self.namespace, self._name = meta["uid"], found.namespace, meta["name"]
        self._context = context
        self._woken = asyncio.Event()
        self._workloads: dict[str, Workload] = {}
        self._clusters: dict[str | None, tuple[Cluster, asyncio.Task[None]]] = {}
        self.update(found)

    def update(self, found: Custom[PoolScalerSpec]) -> None:
        """While the spec is invalid, nothing is scaled."""
        self._found = found
        if found.spec:
            self.spec = found.spec
            self._adopt_targets()
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def release(self) -> None:
        """Let other PoolScalers have its workloads."""
        for each in self._workloads.values():
            each.uid = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while await self._woken.wait():
                self._woken.clear()
                self._follow_clusters(tasks)
                try:
                    await self._reconcile()
                except ApiError as error:
                    if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                        log.warning("cannot update PoolScaler %s: %s", self._found.key, error)
                except Exception:
                    log.exception("cannot update PoolScaler %s", self._found.key)

    def _adopt_targets(self) -> None:
        former, self._workloads = self._workloads, {}
        # After a restart, the status is all that we know of a cluster that is out of reach.
        recorded = {} if former else _by_name(self._found.raw.get("status") or {})
        for target in self.spec.targets:
            if target.name in former and former[target.name].target == target:
                self._workloads[target.name] = former.pop(target.name)
                continue
            workload = self._workloads[target.name] = Workload(self._name, target)
            if status := recorded.get(target.name):
                workload.recall(TargetStatus.model_validate(status), time.monotonic())
                if workload.uid:
                    self._context.owners.claim(self.namespace, workload.uid, workload)
        for each in former.values():
            each.uid = each.wanted = None

    def _follow_clusters(self, tasks: asyncio.TaskGroup) -> None:
        wanted: defaultdict[str | None, list[Workload]] = defaultdict(list)
        for each in self._workloads.values():
            wanted[each.target.kubeconfig_secret].append(each)
        for secret, (cluster, _) in list(self._clusters.items()):
            if cluster.workloads != wanted.get(secret):
                self._clusters.pop(secret)[1].cancel()
        for secret in wanted.keys() - self._clusters.keys():
            cluster = Cluster(self._context, self, wanted[secret])
            self._clusters[secret] = cluster, tasks.create_task(cluster.run())

    async def _reconcile(self) -> None:
        workloads = list(self._workloads.values())
        if self._found.error:
            for each in workloads:
                each.wanted = None
            return await self._write([Finding("Accepted", False, "Invalid", self._found.error)])
        if any(each.state is None for each in workloads):
            return None
        unmet = None
        try:
            decide(self.spec, workloads, time.monotonic())
        except InvalidError as error:
            unmet = Finding("Scaled", False, "BoundsUnmet", f"nothing was changed: {error}")
        if any(each.change for each in workloads):
            for cluster, _ in self._clusters.values():
                cluster.orders.set()
            return None
        return await self._report(workloads, unmet)

    async def _report(self, workloads: Sequence[Workload], unmet: Finding | None) -> None:
        targets = [each.status() for each in workloads]
        clusters = len({each.target.kubeconfig_secret for each in workloads if each.replicas})
        refused = [each for each in targets if each.state in (*REFUSED, TargetState.BAD_KUBECONFIG)]
        troubled = [each for each in targets if each.state is not TargetState.SCALED]
        accepted = Finding("Accepted", True, "Accepted", "no target is refused")
        scaled = Finding("Scaled", True, "Scaled", f"{self.spec.replicas} replicas are divided")
        selector = self.spec.selector or common_selector(each.selector for each in workloads)
        await self._write(
            [_objection(accepted, refused), unmet or _objection(scaled, troubled)],
            {
                "replicas": sum(each.pods for each in targets),
                "clusters": clusters,
                # An HPA insists on one, even when its metric is not of pods.
                "selector": selector or f"{GROUP}/pool-scaler={self.uid}",
                "targets": [each.model_dump(mode="json", exclude_none=True) for each in targets],
            },
        )

    async def _write(self, findings: Sequence[Finding], fields: Json | None = None) -> None:
        await write_status(self._context.home, POOL_SCALERS, self._found.raw, findings, fields)


def _by_name(status: Json) -> dict[str, Json]:
    return {each["name"]: each for each in status.get("targets", ())}


def _objection(fine: Finding, targets: Sequence[TargetStatus]) -> Finding:
    if not targets:
        return fine
    message = "; ".join(f"{each.name}: {each.message}" for each in targets)
    return Finding(fine.type, False, targets[0].state.value, message)
