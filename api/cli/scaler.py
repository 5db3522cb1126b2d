"""The optional scaler."""

from typing import Annotated

import typer

from api.cli.controller import Kubeconfig, Lease, Namespace, run_elected
from api.cli.options import LogFormat, LogLevel


def scaler(
    dispatchers: Annotated[
        str | None,
        typer.Option(metavar="LABELS", help="Set pod-deletion-cost from these pods' metrics."),
    ] = None,
    namespace: Namespace = "default",
    lease: Lease = "headroom-scaler",
    kubeconfig: Kubeconfig = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Divide each PoolScaler's replicas between its targets."""
    import asyncio

    from api import logs
    from dispatcher.controller.scaler.deletion_cost import DeletionCosts
    from dispatcher.controller.scaler.scalers import run_scalers
    from dispatcher.sources.kubernetes.client import Api

    async def lead(api: Api) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_scalers(api))
            if dispatchers:
                costs = DeletionCosts(api, namespace=namespace, selector=dispatchers)
                tasks.create_task(costs.run())

    logs.configure(as_json=log_format == "json", level=log_level)
    run_elected(lead, kubeconfig=kubeconfig, namespace=namespace, lease=lease)
