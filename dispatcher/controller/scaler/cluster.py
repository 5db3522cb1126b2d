"""One PoolScaler's targets in one cluster: reads them, and sets their replicas."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Protocol

from pydantic import BaseModel, Field

from dispatcher.controller.scaler.kubeconfig import Kubeconfig
from dispatcher.controller.scaler.workload import Owners, Workload
from dispatcher.model.errors import InvalidError
from dispatcher.model.kubernetes import POOL_SCALER
from dispatcher.model.scaler import PoolScalerSpec, Reference, TargetState
from dispatcher.sources.kubernetes.client import Api, ApiError, Json, Query, Resource
from dispatcher.sources.kubernetes.objects import PODS

POOL_SCALERS = Resource.of(POOL_SCALER)

_AUTOSCALERS = Resource("autoscaling/v2", "horizontalpodautoscalers")
_METADATA = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
_AT_ONCE = 16
_MAX_MESSAGE = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Context:
    """What all PoolScalers share. Times are in seconds."""

    home: Api
    owners: Owners
    period: float
    timeout: float


class Scaler(Protocol):
    uid: str
    namespace: str
    spec: PoolScalerSpec

    def wake(self) -> None: ...


class _Replicas(BaseModel):
    replicas: Annotated[int, Field(ge=0, lt=2**31)] = 0
    selector: Annotated[str, Field(max_length=4096)] = ""


class _Metadata(BaseModel):
    uid: Annotated[str, Field(max_length=64)]


class _Scale(BaseModel):
    metadata: _Metadata
    spec: _Replicas = _Replicas()
    status: _Replicas = _Replicas()


class Cluster:
    """It runs by itself, so that a slow cluster holds up no other."""

    _api: Api

    def __init__(self, context: Context, scaler: Scaler, workloads: Sequence[Workload]) -> None:
        self.workloads = workloads
        self.orders = asyncio.Event()
        """Set it when a workload has a `change`."""
        self._context, self._scaler, self._namespace = context, scaler, scaler.namespace
        self._secret = workloads[0].target.kubeconfig_secret

    async def run(self) -> None:
        while True:
            try:
                async with self._connect() as self._api:
                    await self._visit()
                continue
            except InvalidError as error:
                state, message = TargetState.BAD_KUBECONFIG, str(error)
            except ApiError as error:
                state, message = TargetState.UNREACHABLE, str(error)
            except Exception:  # A tenant's server can answer anything.
                log.debug("cannot read a cluster's reply", exc_info=True)
                state, message = TargetState.UNREACHABLE, "its reply is not what Kubernetes sends"
            for each in self.workloads:
                each.mark(state, message[:_MAX_MESSAGE])
            self._scaler.wake()
            await asyncio.sleep(self._context.period)

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Api]:
        """Afresh for each visit, so that an edit to the Secret holds from the next."""
        if not self._secret:
            yield self._context.home
            return
        kubeconfig = await Kubeconfig.fetch(self._context.home, self._namespace, self._secret)
        async with kubeconfig.connect() as api:
            yield api

    async def _visit(self) -> None:
        rivals = await self._rivals()
        any_pending = bool(await self._pods("Pending", {"limit": 1}))
        versions = {each.target.ref.api_version for each in self.workloads}
        kinds = {version: await self._discover(version) for version in versions}
        await self._for_each(
            self.workloads,
            lambda each: self._read(each, kinds[each.target.ref.api_version], rivals),
        )
        self._scaler.wake()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._count_pods(any_pending))
            await self._obey(until=time.monotonic() + self._context.period)

    async def _obey(self, *, until: float) -> None:
        while (left := until - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.orders.wait(), left)
            self.orders.clear()
            if changed := [each for each in self.workloads if each.change]:
                await self._for_each(changed, self._write)
                self._scaler.wake()

    async def _rivals(self) -> dict[object, str]:
        """Who else scales what: by a workload's group, kind and name, or by its UID."""
        rivals: dict[object, str] = {}
        for each in await self._list(_AUTOSCALERS):
            ref = each["spec"]["scaleTargetRef"]
            key = _identity(ref.get("apiVersion", ""), ref["kind"], ref["name"])
            rivals[key] = f"HorizontalPodAutoscaler {each['metadata']['name']}"
        # Those of our own cluster are in `Owners`.
        for each in await self._list(POOL_SCALERS, optional=True) if self._secret else ():
            if each["metadata"]["uid"] != self._scaler.uid:
                for target in each.get("status", {}).get("targets", ()):
                    rivals[target.get("uid")] = f"PoolScaler {each['metadata']['name']}"
        return rivals

    async def _discover(self, api_version: str) -> list[Json]:
        reply = await self._get(Resource(api_version, "").path(), optional=True)
        return list(reply.get("resources", ()))

    async def _read(self, workload: Workload, kinds: list[Json], rivals: dict[object, str]) -> None:
        ref = workload.target.ref
        try:
            path = _scalable(ref, kinds).path(self._namespace, ref.name, "scale")
        except InvalidError as error:
            return workload.mark(TargetState.NOT_SCALABLE, str(error))
        if not (reply := await self._get(path, optional=True)):
            return workload.mark(TargetState.NOT_FOUND, f"there is no {ref.kind} {ref.name}")
        scale = _Scale.model_validate(reply)
        uid = scale.metadata.uid
        rival = rivals.get(uid) or rivals.get(_identity(ref.api_version, ref.kind, ref.name))
        owner = workload if rival else self._context.owners.claim(self._namespace, uid, workload)
        if rival or owner is not workload:
            rival = rival or f"PoolScaler {owner.scaler}, as its target {owner.name},"
            return workload.mark(TargetState.ALREADY_SCALED, f"{rival:.300} already scales it")
        workload.replicas, workload.pods = scale.spec.replicas, scale.status.replicas
        workload.selector, workload.scale_path = scale.status.selector, path
        workload.wanted = None  # It was decided on what we knew before.
        return workload.mark(TargetState.SCALED)

    async def _write(self, workload: Workload) -> None:
        if workload.change:
            wanted, path = workload.wanted, workload.scale_path
            await self._api.patch(
                path, {"spec": {"replicas": wanted}}, timeout=self._context.timeout
            )
            workload.replicas = wanted

    async def _count_pods(self, any_pending: bool) -> None:
        async def count(workload: Workload) -> None:
            select = {"labelSelector": workload.selector, "resourceVersion": "0"}
            pending = await self._pods("Pending", select) if any_pending else []
            matters = pending or workload.room is not None
            running = await self._pods("Running", select) if matters else []
            patience = self._scaler.spec.pending_timeout
            workload.count_pods(
                sum("deletionTimestamp" not in each for each in running),
                [each["uid"] for each in pending if "deletionTimestamp" not in each],
                patience=patience,
                now=time.monotonic(),
            )

        await self._for_each(
            [each for each in self.workloads if each.is_ours and each.selector], count
        )
        self._scaler.wake()

    async def _for_each(
        self, workloads: Iterable[Workload], step: Callable[[Workload], Awaitable[None]]
    ) -> None:
        """A few at a time. One that fails is out of reach until the next visit."""
        queue = iter(workloads)

        async def work() -> None:
            for workload in queue:
                try:
                    await step(workload)
                except ApiError as error:
                    workload.mark(TargetState.UNREACHABLE, str(error)[:_MAX_MESSAGE])

        async with asyncio.TaskGroup() as tasks:
            for _ in range(_AT_ONCE):
                tasks.create_task(work())

    async def _pods(self, phase: str, query: Query) -> list[Json]:
        query = {**query, "fieldSelector": f"status.phase={phase}"}
        reply = await self._get(PODS.path(self._namespace), query=query, headers=_METADATA)
        return [each["metadata"] for each in reply.get("items") or ()]

    async def _list(self, resource: Resource, *, optional: bool = False) -> list[Json]:
        reply = await self._get(resource.path(self._namespace), optional=optional)
        return list(reply.get("items") or ())

    async def _get(
        self,
        path: str,
        *,
        optional: bool = False,
        query: Query | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json:
        try:
            return await self._api.request(
                "GET", path, query=query, headers=headers, timeout=self._context.timeout
            )
        except ApiError as error:
            if optional and error.status == HTTPStatus.NOT_FOUND:
                return {}
            raise


def _identity(api_version: str, kind: str, name: str) -> tuple[str, str, str]:
    return api_version.rpartition("/")[0], kind, name


def _scalable(ref: Reference, kinds: list[Json]) -> Resource:
    by_name = {each["name"]: each for each in kinds}
    for plural, each in by_name.items():
        if each["kind"] == ref.kind and "/" not in plural:
            if f"{plural}/scale" not in by_name:
                raise InvalidError(f"a {ref.kind} has no scale subresource")
            if not each["namespaced"]:
                raise InvalidError(f"a {ref.kind} belongs to no namespace")
            return Resource(ref.api_version, plural)
    raise InvalidError(f"its cluster has no kind {ref.kind} in {ref.api_version}")
