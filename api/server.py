"""Serves the apps on their listeners, with uvicorn, in the daemon's own event loop."""

import asyncio
import contextlib
import socket
import ssl
import struct
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from api import diet, gate
from api.app import admin_app, metrics_app
from api.listeners import Listeners
from api.metrics import Metrics
from api.page.recent import Recent

if TYPE_CHECKING:
    from dispatcher.admin import Admin

MAX_CONNECTIONS = 256
"""On each listener, so that callers cannot take the descriptors that health checks need."""
MAX_HANDSHAKES = 64
"""asyncio gives each a buffer of 256 KiB."""
_PATIENCE = 30
_GRACE = 2
_NO_LOGIN = 2**32 - 1


async def serve(daemon: "Admin", listeners: Listeners) -> None:
    """Until cancelled."""
    refusals = gate.Refusals()
    metrics, recent = Metrics(daemon, refusals), Recent()
    admin = admin_app(daemon, metrics, recent)
    diet.freeze()
    async with asyncio.TaskGroup() as group:
        group.create_task(recent.record(daemon))
        group.create_task(diet.keep_giving_back())
        group.create_task(_serve(gate.Gate(admin, gate.root, refusals), listeners.admin))
        if remote := listeners.remote:
            guarded = gate.Gate(admin, gate.bearer(remote.tokens), refusals)
            group.create_task(_serve(guarded, remote.socket, remote.tls))
        if listeners.metrics:
            public = gate.Gate(metrics_app(daemon, metrics), gate.anyone, refusals)
            group.create_task(_serve(public, listeners.metrics))


async def _serve(app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
    """`uvicorn.Server` would take over the signals, poll, and let TLS handshakes pile up."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        log_config=None,
        log_level="error",  # It warns of each malformed request, which would let anyone fill a log.
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_PATIENCE,
    )
    loop, state = asyncio.get_running_loop(), ServerState()
    handshakes: deque[asyncio.Task[None]] = deque()

    async def greet(peer: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await loop.connect_accepted_socket(
                lambda: _Connection(config, state, {}), peer, ssl=tls
            )

    listener.setblocking(False)
    try:
        while True:
            try:
                peer, _ = await loop.sock_accept(listener)
            except OSError:  # Out of descriptors, or the caller has gone already.
                await asyncio.sleep(0.1)
                continue
            handshakes = deque(task for task in handshakes if not task.done())
            handshakes.append(asyncio.create_task(greet(peer)))
            if len(handshakes) > MAX_HANDSHAKES:
                handshakes.popleft().cancel()
            await asyncio.sleep(0)
    finally:
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=_GRACE)
        for connection in list(state.connections):
            connection.transport.abort()


class _Connection(H11Protocol):
    """Adds what uvicorn lacks: who holds a Unix socket, and bounds on silent connections."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        peer = transport.get_extra_info("socket")
        if peer.family == socket.AF_UNIX:
            self.client = (_holder(peer), 0)
        else:  # A reply is two writes, and the second would wait 40 ms for a delayed ACK.
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._patience = self.loop.call_later(_PATIENCE, transport.abort)
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_way()

    def connection_lost(self, exc: Exception | None) -> None:
        self._patience.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._patience.cancel()
        self._patience = self.loop.call_later(_PATIENCE, self.transport.abort)
        super().on_response_complete()

    def _make_way(self) -> None:
        """Close the connection that has idled longest, so silent ones cannot lock callers out."""
        ours = (each for each in self.connections if isinstance(each, _Connection))
        oldest = min(ours, key=lambda each: each._patience.when())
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
