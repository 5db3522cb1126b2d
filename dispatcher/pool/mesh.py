"""One TCP stream from each node to each other, authenticated frame by frame.

The receiver opens with a random challenge. Every frame's signature covers it and the frame's
number, so nothing can be replayed, dropped or reordered, and no clock is trusted.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
import time
from collections.abc import Callable, Coroutine, Mapping
from ipaddress import ip_address
from typing import Any

from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.keys import SIGNATURE_SIZE, Keys
from dispatcher.pool.messages import Hello, Message

_CHALLENGE_SIZE = 16
_HEADER = struct.Struct(f"!I{SIGNATURE_SIZE}s")
LARGEST_HELLO, LARGEST_MESSAGE = 1024, 4 << 20
_MOST_BUFFERED = 8 << 20
_MOST_STREAMS = 4  # from one peer's address, most of them yet to say hello
_SECONDS_A_MESSAGE, _SECONDS_A_BYTE = 1 / 500, 1 / 4e6  # what one peer may send
_CONNECT_SECONDS = 1.0  # sooner than TCP would retry, so that a healed link is used at once
_RETRY_SECONDS = 0.5
_STALL_SECONDS = 5.0


class RefusedError(Exception):
    """The other end is not to be believed."""


class Outbox:
    """The sending end of a stream."""

    def __init__(self, writer: asyncio.StreamWriter, keys: Keys, challenge: bytes) -> None:
        self._writer, self._keys, self._challenge = writer, keys, challenge
        self._sent = 0

    def send(self, body: bytes) -> None:
        transport = self._writer.transport
        if transport.get_write_buffer_size() > _MOST_BUFFERED:
            transport.abort()  # it will be told everything again when it reconnects
        if not transport.is_closing():
            signature = self._keys.sign(_signed(self._challenge, self._sent, body))
            self._writer.write(_HEADER.pack(len(body), signature) + body)
            self._sent += 1

    async def drain(self) -> None:
        await self._writer.drain()


class Mesh:
    def __init__(
        self,
        keys: Keys,
        *,
        greet: Callable[[Outbox], Coroutine[Any, Any, None]],
        receive: Callable[[str, Message], None],
    ) -> None:
        """`greet` runs for as long as each outgoing stream lasts."""
        self._keys, self._greet, self._receive = keys, greet, receive
        self._peers: dict[str, Address] = {}
        self._callers: dict[str, asyncio.Task[None]] = {}
        self._wakeups: dict[str, asyncio.Event] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._listeners: dict[str, set[asyncio.Task[None]]] = {}
        self._believed: dict[str, asyncio.Task[Any] | None] = {}
        """The listener whose caller has proved to be the peer, most recently."""
        self._server: asyncio.Server | None = None
        self.problems: dict[str, str] = {}

    async def listen(self, name: str, address: Address, port: int) -> None:
        self._name, self._address, self._port = name, address, port
        self._server = await asyncio.start_server(self._accept, str(address), port)

    def close(self) -> None:
        self.set_peers({})
        if self._server:
            self._server.close()

    def set_peers(self, peers: Mapping[str, Address]) -> None:
        for name, _ in self._peers.items() - peers.items():
            for task in (self._callers.pop(name), *self._listeners.pop(name, ())):
                task.cancel()
            self._believed.pop(name, None)
            self.problems.pop(name, None)
        for name, address in peers.items() - self._peers.items():
            self._callers[name] = asyncio.create_task(self._keep_calling(name, address))
        self._peers = dict(peers)
        self._wakeups = {name: self._wakeups.get(name) or asyncio.Event() for name in peers}

    def broadcast(self, message: Message) -> None:
        body = messages.encode(message) if self._outboxes else b""
        for outbox in self._outboxes.values():
            outbox.send(body)

    async def _keep_calling(self, name: str, address: Address) -> None:
        while True:
            with contextlib.suppress(OSError, EOFError):
                await self._call(name, address)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wakeups[name].wait(), _RETRY_SECONDS)
            self._wakeups[name].clear()

    async def _call(self, name: str, address: Address) -> None:
        source = str(self._address), 0
        async with asyncio.timeout(_CONNECT_SECONDS):
            reader, writer = await asyncio.open_connection(
                str(address), self._port, local_addr=source
            )
        greeting = None
        try:
            stream = writer.get_extra_info("socket")
            stream.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_STALL_SECONDS * 1000)
            )
            async with asyncio.timeout(_STALL_SECONDS):
                outbox = Outbox(writer, self._keys, await reader.readexactly(_CHALLENGE_SIZE))
            outbox.send(messages.encode(Hello(node=self._name, to=name, version=messages.VERSION)))
            self._outboxes[name] = outbox
            greeting = asyncio.create_task(self._greet(outbox))
            await reader.read(1)  # nothing more comes this way, but the end
        finally:
            if greeting:
                greeting.cancel()
                self._outboxes.pop(name, None)
            writer.transport.abort()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = ip_address((writer.get_extra_info("peername") or ["::"])[0])
        name = next((name for name, each in self._peers.items() if each == address), None)
        if name is None or len(self._listeners.setdefault(name, set())) >= _MOST_STREAMS:
            writer.transport.abort()
            return
        task = asyncio.create_task(self._listen_to(name, reader, writer))
        self._listeners[name].add(task)
        task.add_done_callback(self._listeners[name].discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _listen_to(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            await self._hear(name, reader, writer)
        except RefusedError as error:
            self.problems[name] = str(error)
        except (OSError, EOFError):
            pass  # it will call again

    async def _hear(
        self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        challenge = secrets.token_bytes(_CHALLENGE_SIZE)
        writer.write(challenge)
        async with asyncio.timeout(_STALL_SECONDS):
            hello, _ = await self._read(reader, challenge, 0, LARGEST_HELLO)
        if not isinstance(hello, Hello) or (hello.node, hello.to) != (name, self._name):
            raise RefusedError("its list of peers gives this node, or itself, another name")
        if abs(hello.version - messages.VERSION) > 1:
            raise RefusedError(
                f"its protocol, {hello.version}, is too far from our {messages.VERSION}"
            )
        if former := self._believed.get(name):
            former.cancel()
        self._believed[name] = asyncio.current_task()
        self.problems.pop(name, None)
        self._wakeups[name].set()  # it has just started, and is waiting to hear from us

        number, paid_until = 0, 0.0
        while True:
            number += 1
            message, size = await self._read(reader, challenge, number, LARGEST_MESSAGE)
            if message:
                self._receive(name, message)
            now = time.monotonic()
            paid_until = max(paid_until, now - 1) + _SECONDS_A_MESSAGE + size * _SECONDS_A_BYTE
            await asyncio.sleep(max(0, paid_until - now))

    async def _read(
        self, reader: asyncio.StreamReader, challenge: bytes, number: int, limit: int
    ) -> tuple[Message | None, int]:
        size, signature = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        if size > limit:
            raise RefusedError(f"it sent a message of {size:,} bytes, and the limit is {limit:,}")
        body = await reader.readexactly(size)
        if not self._keys.verify(_signed(challenge, number, body), signature):
            raise RefusedError("its messages are not signed with one of our pool keys")
        try:
            return messages.decode(body), size
        except ValueError:
            raise RefusedError("it sent a message that makes no sense") from None


def _signed(challenge: bytes, number: int, body: bytes) -> bytes:
    return b"frame" + challenge + number.to_bytes(8) + body
