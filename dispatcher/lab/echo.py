"""An echo server that can say who it is, and its client."""

import asyncio
import socket
import threading
from typing import Any, NamedTuple, Self, cast

from dispatcher.lab.host import Host

_WHO = b"who?\n"


class Answer(NamedTuple):
    name: str
    """The server's."""
    peer: str
    """The client's address, as the server saw it."""
    peer_port: int
    port: int
    """The server's port."""


class _Responder(asyncio.Protocol, asyncio.DatagramProtocol):
    def __init__(self, name: str, transports: set[asyncio.BaseTransport]) -> None:
        self._name = name
        self._transports = transports

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._transports.add(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transports.discard(self._transport)

    def data_received(self, data: bytes) -> None:
        peer = self._transport.get_extra_info("peername")
        cast(asyncio.Transport, self._transport).write(self._reply(data, peer))

    def datagram_received(self, data: bytes, addr: Any) -> None:
        cast(asyncio.DatagramTransport, self._transport).sendto(self._reply(data, addr), addr)

    def _reply(self, data: bytes, peer: Any) -> bytes:
        if data != _WHO:
            return data
        port = self._transport.get_extra_info("sockname")[1]
        return f"{self._name} {peer[0]} {peer[1]} {port}\n".encode()


class Echo:
    """Serves TCP and UDP, on IPv4 and IPv6, from a thread of this process."""

    def __init__(self, host: Host, *ports: int, name: str | None = None) -> None:
        self.name = name or host.name
        self._transports: set[asyncio.BaseTransport] = set()
        self._listeners: list[asyncio.Server] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        with host.enter():
            self._thread.start()
        host.lab.callback(self.close)
        asyncio.run_coroutine_threadsafe(self._listen(ports), self._loop).result()

    def close(self) -> None:
        """Stop as a dying process would: connections close, and the ports refuse."""
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._hang_up(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _responder(self) -> _Responder:
        return _Responder(self.name, self._transports)

    async def _listen(self, ports: tuple[int, ...]) -> None:
        for port in ports:
            for family, anywhere in (socket.AF_INET, "0.0.0.0"), (socket.AF_INET6, "::"):
                self._listeners.append(
                    await self._loop.create_server(self._responder, anywhere, port, backlog=1024)
                )
                datagrams = socket.socket(family, socket.SOCK_DGRAM)
                if family == socket.AF_INET6:
                    datagrams.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                datagrams.bind((anywhere, port))
                await self._loop.create_datagram_endpoint(self._responder, sock=datagrams)

    async def _hang_up(self) -> None:
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        for transport in list(self._transports):
            cast(asyncio.Transport, transport).abort()


class Session:
    """One TCP connection or UDP flow to an `Echo`. Its failures are the socket's own errors."""

    def __init__(
        self,
        host: Host,
        address: str,
        port: int,
        *,
        udp: bool = False,
        source: tuple[str, int] | None = None,
        timeout: float = 10,
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.socket = host.socket(family, socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
        self.socket.settimeout(timeout)
        if source:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(source)
        self.socket.connect((address, port))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def who(self) -> Answer:
        self.socket.sendall(_WHO)
        name, peer, peer_port, port = self._receive().decode().split()
        return Answer(name, peer, int(peer_port), int(port))

    def echo(self, data: bytes) -> bytes:
        """Send `data`, and return what comes back."""
        self.socket.sendall(data)
        received = bytearray(self._receive())
        while self.socket.type == socket.SOCK_STREAM and len(received) < len(data):
            received += self._receive()
        return bytes(received)

    def _receive(self) -> bytes:
        if data := self.socket.recv(65536):
            return data
        raise ConnectionAbortedError("the server closed the connection")
