"""Reads remote meters in the event loop: a task each, all within one budget."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Hashable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from dispatcher.load.meter import Attempt, Deliver, ReadError, Reading, cause
from dispatcher.model.load import Endpoint, Gauge
from dispatcher.model.service import Address

if TYPE_CHECKING:
    import aiohttp

TIMEOUT = 2.0
MAX_RATE = 200  # readings a second, from all backends together
MAX_SHARE = 0.05  # of a core, for parsing all their replies


class RemoteMeter(ABC):
    kind: str
    promises: tuple[Gauge, ...] = (Gauge.CPU,)

    def __init__(self, address: Address, spec: Endpoint) -> None:
        host = f"[{address}]" if address.version == 6 else str(address)
        self.authority = f"{host}:{spec.port}"
        self.name = f"{self.kind} {self.authority}"
        self.identity: Hashable = (self.name, spec.model_dump_json())
        self.interval = spec.interval
        self.cost = 0.0
        """The CPU time that making sense of the last reply took, where that can be much."""

    @abstractmethod
    def readings(self, network: "Network") -> AsyncGenerator[Reading]:
        """Go on until something fails."""


class PolledMeter(RemoteMeter):
    async def readings(self, network: "Network") -> AsyncGenerator[Reading]:
        while True:
            try:
                async with asyncio.timeout(TIMEOUT):
                    reading = await self.poll(network)
            except TimeoutError:
                raise ReadError(f"no whole reply within {TIMEOUT:g} s") from None
            yield reading
            await asyncio.sleep(network.interval(self))

    @abstractmethod
    async def poll(self, network: "Network") -> Reading: ...


class Network:
    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._tasks: dict[RemoteMeter, asyncio.Task[None]] = {}
        self._unfinished: set[asyncio.Task[None]] = set()
        self._rate = 0.0  # that the meters ask for
        self._session: aiohttp.ClientSession | None = None

    def add(self, meter: RemoteMeter) -> None:
        self._rate += 1 / meter.interval
        task = self._tasks[meter] = asyncio.create_task(self._follow(meter))
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.remove)

    def remove(self, meter: RemoteMeter) -> None:
        self._rate -= 1 / meter.interval
        self._tasks.pop(meter).cancel()

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    def interval(self, meter: RemoteMeter) -> float:
        """Slow the most eager meters first, so that one Service can't use up the budget."""
        fair = len(self._tasks) / MAX_RATE if self._rate > MAX_RATE else 0
        share = MAX_SHARE / max(len(self._tasks), 5)
        return max(meter.interval, fair, meter.cost / share)

    @asynccontextmanager
    async def get(
        self, meter: RemoteMeter, path: str, headers: dict[str, str]
    ) -> AsyncIterator["aiohttp.ClientResponse"]:
        """A page from the backend's own address, and from nowhere else."""
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # or slow backends would queue the others
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity", "User-Agent": "headroom"},
            auto_decompress=False,
            trust_env=False,
        )
        url = f"http://{meter.authority}{path}"
        try:
            async with self._session.get(url, headers=headers, allow_redirects=False) as response:
                if not 200 <= response.status < 300:
                    raise ReadError(f"HTTP status {response.status}")
                yield response
        except aiohttp.ClientResponseError:  # its text has the URL, whose query may be a secret
            raise ReadError("the reply is not HTTP, or its headers are too large") from None

    async def _follow(self, meter: RemoteMeter) -> None:
        await asyncio.sleep(random.uniform(0, len(self._tasks) / MAX_RATE))
        while True:
            try:
                async with aclosing(meter.readings(self)) as readings:
                    async for reading in readings:
                        self._publish(meter, reading)
            except Exception as error:  # whatever a backend sends, the other meters go on
                self._publish(meter, cause(error))
            await asyncio.sleep(self.interval(meter))

    def _publish(self, meter: RemoteMeter, outcome: Reading | str) -> None:
        lasts = 2 * self.interval(meter) + TIMEOUT + 1
        self._deliver(meter, Attempt(outcome, time.monotonic(), lasts))
