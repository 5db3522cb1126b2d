"""One TCP stream from each node to each other."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine, Mapping
from ipaddress import ip_address
from typing import Any

from dispatcher.model.service import Address
from dispatcher.pool import messages
from dispatcher.pool.frames import CHALLENGE_SIZE, Inbox, Outbox, RefusedError
from dispatcher.pool.keys import Keys
from dispatcher.pool.messages import VERSION, Hello, Message

_MOST_STREAMS = 4  # from one peer's address, most of them yet to say hello
_CONNECT_SECONDS = 1.0  # sooner than TCP would retry, so that a healed link is used at once
_RETRY_SECONDS = 0.5
_STALL_SECONDS = 5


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
            for known in (self._outboxes, self._believed, self.problems):
                known.pop(name, None)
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
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._wakeups[name].wait()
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
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_SECONDS * 1000)
            async with asyncio.timeout(_STALL_SECONDS):
                outbox = Outbox(writer, self._keys, await reader.readexactly(CHALLENGE_SIZE))
            outbox.send(messages.encode(Hello(node=self._name, to=name, version=VERSION)))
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
        inbox = Inbox(reader, self._keys)
        writer.write(inbox.challenge)
        task = asyncio.create_task(self._listen_to(name, inbox))
        self._listeners[name].add(task)
        task.add_done_callback(self._listeners[name].discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _listen_to(self, name: str, inbox: Inbox) -> None:
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                self._believe(name, await inbox.receive())
            while True:
                if message := await inbox.receive():
                    self._receive(name, message)
        except RefusedError as error:
            self.problems[name] = str(error)
        except (OSError, EOFError):
            pass  # it will call again

    def _believe(self, name: str, hello: Message | None) -> None:
        if not isinstance(hello, Hello) or (hello.node, hello.to) != (name, self._name):
            raise RefusedError("its list of peers gives this node, or itself, another name")
        if abs(hello.version - VERSION) > 1:
            raise RefusedError(f"its protocol, {hello.version}, is too far from our {VERSION}")
        if former := self._believed.get(name):
            former.cancel()
        self._believed[name] = asyncio.current_task()
        self.problems.pop(name, None)
        self._wakeups[name].set()  # it has just started, and is waiting to hear from us
