"""`run` and `detach`: putting Headroom on a node, and taking it off."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from api.cli.controller import (
    POOL_LABEL,
    Kubeconfig,
    LbClass,
    Namespace,
    NodeName,
    PeerSelector,
    PoolLabel,
    SettingsFile,
    cluster_source,
)
from api.cli.options import (
    PIN_DIR,
    SOCKET,
    STATE_DIR,
    LogFormat,
    LogLevel,
    PinDir,
    Socket,
    StateDir,
    connect,
)
from dispatcher.model.errors import ConflictError, HostError, InvalidError


def run(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve this file, and follow edits to it.")
    ] = None,
    kubernetes: Annotated[
        bool, typer.Option("--kubernetes", help="Serve a cluster's LoadBalancer Services.")
    ] = False,
    lb_class: LbClass = None,
    kubeconfig: Kubeconfig = None,
    node: NodeName = None,
    settings: SettingsFile = None,
    pool_label: PoolLabel = POOL_LABEL,
    namespace: Namespace = "default",
    peer_selector: PeerSelector = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve the API over TCP too.")
    ] = None,
    tokens: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tokens that --listen accepts.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For --listen, unless it is loopback.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's key.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve metrics and probes, to anyone.")
    ] = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
    socket: Socket = SOCKET,
    state_dir: StateDir = STATE_DIR,
    pin_dir: PinDir = PIN_DIR,
) -> None:
    """Serve Services on this node.

    Stopping it leaves traffic flowing; `headroom detach` ends that.
    """
    # The imports take a moment, and the event loop's own handler comes after them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from api import diet

    diet.begin()

    import asyncio

    from api import listeners, logs, process
    from dispatcher.daemon import Daemon
    from dispatcher.sources import Source
    from dispatcher.sources.file import FileSource

    if kubernetes == (config is not None):
        raise InvalidError("say what to serve, with either --config FILE or --kubernetes")
    source: Source
    if config:
        source = FileSource(config)
    else:
        source = cluster_source(
            kubeconfig,
            node,
            settings,
            state_dir=state_dir,
            lb_class=lb_class or None,
            pool_label=pool_label,
            namespace=namespace,
            peer_selector=peer_selector,
        )
    logs.configure(as_json=log_format == "json", level=log_level)
    with ExitStack() as stack:
        opened = listeners.Listeners(
            admin=stack.enter_context(listeners.admin_socket(socket)),
            remote=listeners.remote(listen, tokens, tls_cert, tls_key) if listen else None,
            metrics=listeners.tcp_socket("--metrics", metrics) if metrics else None,
        )
        asyncio.run(process.run(Daemon(source, state_dir=state_dir, pin_dir=pin_dir), opened))


def detach(socket: Socket = SOCKET, pin_dir: PinDir = PIN_DIR) -> None:
    """Remove all that `run` installed, ending its sessions."""
    from dispatcher import datapath

    try:
        if connect(socket).is_answering():
            raise ConflictError(f"a daemon answers on {socket}, and would attach again: stop it")
        was_attached = datapath.detach(pin_dir)
    except PermissionError:
        raise HostError("only root can detach: run this with sudo") from None
    print("Detached." if was_attached else "Nothing was attached.")
