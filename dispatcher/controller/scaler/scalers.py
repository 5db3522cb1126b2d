"""One term as leader: keeps a task running for each PoolScaler."""

import asyncio
import logging
from functools import partial

from dispatcher.controller.scaler.cluster import POOL_SCALERS, Context
from dispatcher.controller.scaler.pool_scaler import PoolScaler
from dispatcher.controller.scaler.workload import Owners
from dispatcher.model.scaler import PoolScalerSpec
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.mirror import Mirror
from dispatcher.sources.kubernetes.objects import Custom

log = logging.getLogger(__name__)


async def run_scalers(api: Api, *, period: float = 5, timeout: float = 5) -> None:
    """Targets are read every `period` seconds. A change to a spec takes effect at once."""
    context = Context(api, Owners(), period, timeout)
    running: dict[str, tuple[PoolScaler, asyncio.Task[None]]] = {}

    def changed(old: Custom[PoolScalerSpec] | None, new: Custom[PoolScalerSpec] | None) -> None:
        if old and not (new and new.raw["metadata"]["uid"] == old.raw["metadata"]["uid"]):
            scaler, task = running.pop(old.key)
            task.cancel()
            scaler.release()
        if new and new.key in running:
            running[new.key][0].update(new)
        elif new:
            scaler = PoolScaler(context, new)
            running[new.key] = scaler, tasks.create_task(scaler.run())

    def complain() -> None:
        if mirror.fault:
            log.warning("%s", mirror.fault)

    parse = partial(Custom.parse, model=PoolScalerSpec)
    mirror: Mirror[Custom[PoolScalerSpec]] = Mirror(api, POOL_SCALERS, parse, changed, complain)
    async with asyncio.TaskGroup() as tasks:
        await mirror.run()
