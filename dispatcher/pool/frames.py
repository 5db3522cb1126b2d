"""The two ends of a stream, which is authenticated frame by frame.

The receiver opens with a random challenge. Every frame's signature covers it and the frame's
number, so nothing can be replayed, dropped or reordered, and no clock is trusted.
"""

import asyncio
import secrets
import struct
import time

from dispatcher.pool import messages
from dispatcher.pool.keys import SIGNATURE_SIZE, Keys
from dispatcher.pool.messages import Message

CHALLENGE_SIZE = 16
_HEADER = struct.Struct(f"!I{SIGNATURE_SIZE}s")
_LARGEST_HELLO, _LARGEST_MESSAGE = 1024, 4 << 20
_MOST_BUFFERED = 8 << 20
_SECONDS_A_MESSAGE, _SECONDS_A_BYTE = 1 / 500, 1 / 4e6  # what one peer may send
_BURST_SECONDS = 1.0


class RefusedError(Exception):
    """The other end is not to be believed."""


class Outbox:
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


class Inbox:
    def __init__(self, reader: asyncio.StreamReader, keys: Keys) -> None:
        self._reader, self._keys = reader, keys
        self.challenge = secrets.token_bytes(CHALLENGE_SIZE)
        self._received, self._paid_until = 0, 0.0

    async def receive(self) -> Message | None:
        """Waits first if the sender is over its rate. None for a kind that we do not know."""
        await asyncio.sleep(self._paid_until - time.monotonic())
        size, signature = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        if size > (limit := _LARGEST_MESSAGE if self._received else _LARGEST_HELLO):
            raise RefusedError(f"it sent a message of {size:,} bytes, and the limit is {limit:,}")
        body = await self._reader.readexactly(size)
        if not self._keys.verify(_signed(self.challenge, self._received, body), signature):
            raise RefusedError("its messages are not signed with one of our pool keys")
        self._received += 1
        cost = _SECONDS_A_MESSAGE + size * _SECONDS_A_BYTE
        self._paid_until = max(self._paid_until, time.monotonic() - _BURST_SECONDS) + cost
        try:
            return messages.decode(body)
        except ValueError:
            raise RefusedError("it sent a message that makes no sense") from None


def _signed(challenge: bytes, number: int, body: bytes) -> bytes:
    return b"frame" + challenge + number.to_bytes(8) + body
