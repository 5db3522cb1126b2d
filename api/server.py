"""Serves the apps on their listeners, with uvicorn, in the daemon's own event loop."""

import asyncio
import contextlib
import gc
import socket
import ssl
import struct
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from api import gate
from api.app import admin_app, metrics_app
from api.listeners import Listeners
from api.metrics import Metrics
from api.page.recent import Recent

if TYPE_CHECKING:
    from dispatcher.daemon import Daemon

MAX_CONNECTIONS = 256
"""On each listener, so that callers cannot take the descriptors that health checks need."""
_REQUEST_SECONDS = 30
_NO_LOGIN = 2**32 - 1


async def serve(daemon: "Daemon", listeners: Listeners) -> None:
    """Until cancelled."""
    refusals = gate.Refusals()
    metrics, recent = Metrics(daemon, refusals), Recent()
    admin = admin_app(daemon, metrics, recent)
    gc.freeze()  # All is imported by now; full collections need not walk it again.
    async with asyncio.TaskGroup() as group:
        group.create_task(recent.record(daemon))
        group.create_task(_serve(gate.Gate(admin, gate.root, refusals), listeners.admin))
        if remote := listeners.remote:
            guarded = gate.Gate(admin, gate.bearer(remote.tokens), refusals)
            group.create_task(_serve(guarded, remote.socket, remote.tls))
        if listeners.metrics:
            public = gate.Gate(metrics_app(daemon, metrics), gate.anyone, refusals)
            group.create_task(_serve(public, listeners.metrics))


async def _serve(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",  # It warns of each malformed request, which would let anyone fill a log.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_REQUEST_SECONDS,
        timeout_graceful_shutdown=2,
        ssl_context_factory=(lambda *_: tls) if tls else None,
    )
    config.load()
    # Not `Server.serve`, which takes over the signals and wakes ten times a second.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        await asyncio.Event().wait()
    finally:
        await server.shutdown()


class _Connection(H11Protocol):
    """Adds what uvicorn lacks: who holds a Unix socket, and bounds on silent connections."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = transport.get_extra_info("socket")
        if peer.family == socket.AF_UNIX:
            self.client = (_holder(peer), 0)
        self._patience = self.loop.call_later(_REQUEST_SECONDS, self._close_if_idle)
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_way()

    def connection_lost(self, exc: Exception | None) -> None:
        self._patience.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._patience.cancel()
        self._patience = self.loop.call_later(_REQUEST_SECONDS, self._close_if_idle)
        super().on_response_complete()

    @property
    def _is_idle(self) -> bool:
        """No whole request is being answered."""
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def _close_if_idle(self) -> None:
        if self._is_idle:
            self.transport.abort()

    def _make_way(self) -> None:
        """Close the connection that has idled longest, so silent ones cannot lock callers out."""
        idle = (
            each for each in self.connections if isinstance(each, _Connection) and each._is_idle
        )
        oldest = min(idle, key=lambda each: each._patience.when())
        self.connections.discard(oldest)
        oldest.transport.abort()


def _holder(peer: socket.socket) -> str:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    pid, uid, _ = struct.unpack("iII", credentials)
    holder = f"pid {pid}, uid {uid}"
    # Everyone here is root; the audit system remembers who ran sudo.
    with contextlib.suppress(OSError):
        if (login := int(Path(f"/proc/{pid}/loginuid").read_text())) not in (uid, _NO_LOGIN):
            holder += f", login uid {login}"
    return holder
