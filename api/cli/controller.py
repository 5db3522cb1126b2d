"""The commands and options that have to do with Kubernetes."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from api.cli.options import LogFormat, LogLevel

if TYPE_CHECKING:
    from dispatcher.sources import Source
    from dispatcher.sources.kubernetes.client import Api

POOL_LABEL = "apps.openyurt.io/nodepool"  # OpenYurt's NodePools are the nodes that share a value.


def _option(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning)


LbClass = Annotated[
    str | None, _option("NAME", "Serve this loadBalancerClass. By default, Services with none.")
]
Kubeconfig = Annotated[
    str | None, _option("FILE", "By default $KUBECONFIG, the pod's account or ~/.kube/config.")
]
NodeName = Annotated[str | None, _option("NAME", "This Node's name. By default, the host name.")]
SettingsFile = Annotated[
    Path | None, _option("FILE", "With --kubernetes: the keys of a --config file, less services.")
]
PoolLabel = Annotated[str, _option("KEY", "The node label that names a node's pool.")]
Namespace = Annotated[str, _option("NAME", "The namespace that Headroom's pods run in.")]
Lease = Annotated[str, _option("NAME", "The Lease that elects one replica.")]
PeerSelector = Annotated[
    str | None, _option("LABELS", "Finds the other dispatchers' pods. Without it, run alone.")
]


def cluster_source(
    kubeconfig: str | None, node: str | None, settings_file: Path | None, **options: Any
) -> "Source":
    from dispatcher.sources.kubernetes.client import Api
    from dispatcher.sources.kubernetes.options import Options, read_settings
    from dispatcher.sources.kubernetes.source import KubernetesSource

    settings = read_settings(settings_file, node)
    known = Options(settings=settings, overflow=settings.overflow, **options)
    return KubernetesSource(Api.from_kubeconfig(kubeconfig), known)


def controller(
    lb_class: LbClass = None,
    addresses: Annotated[
        str | None, _option("RANGES", "An AddressPool for every node, with commas between.")
    ] = None,
    pool_label: PoolLabel = POOL_LABEL,
    namespace: Namespace = "default",
    lease: Lease = "headroom",
    kubeconfig: Kubeconfig = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Give a cluster's Services their addresses, and write status."""
    from api import logs
    from dispatcher.controller.controller import Controller, Options
    from dispatcher.model.faults import validate
    from dispatcher.model.kubernetes import AddressPoolSpec

    pool = validate(AddressPoolSpec, {"addresses": addresses.split(",")}) if addresses else None
    options = Options(lb_class=lb_class or None, pool_label=pool_label, default_pool=pool)
    logs.configure(as_json=log_format == "json", level=log_level)
    run_elected(
        lambda api: Controller(api, options).run(),
        kubeconfig=kubeconfig,
        namespace=namespace,
        lease=lease,
    )


def run_elected(
    lead: "Callable[[Api], Coroutine[Any, Any, None]]",
    *,
    kubeconfig: str | None,
    namespace: str,
    lease: str,
) -> None:
    """Run `lead` whenever this replica holds the Lease, until SIGTERM."""
    import asyncio
    import contextlib
    import signal

    from dispatcher.controller.election import Election
    from dispatcher.sources.kubernetes.client import Api

    async def serve() -> None:
        async with Api.from_kubeconfig(kubeconfig) as api:
            election = Election(api, namespace=namespace, name=lease)
            running = asyncio.create_task(election.run(lambda: lead(api)))
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await running

    asyncio.run(serve())


def retire(
    daemon_set: str,
    namespace: Namespace = "default",
    timeout: float = 120,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Have a DaemonSet's pods clean their nodes. `helm uninstall` runs this."""
    import asyncio

    from dispatcher.controller import retire
    from dispatcher.sources.kubernetes.client import Api

    async def wait() -> int:
        async with Api.from_kubeconfig(kubeconfig) as api:
            return await retire.retire(api, namespace, daemon_set, timeout=timeout)

    if left := asyncio.run(wait()):
        print(f"Nodes that did not answer: {left}. Reboot them, or run `headroom detach` there.")
    else:
        print("Every node is clean.")
