"""The objects that need looking at."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable
from http import HTTPStatus
from itertools import islice
from typing import Generic, TypeVar

from dispatcher.sources.kubernetes.client import ApiError

K = TypeVar("K", bound=Hashable)

_AT_ONCE = 16

log = logging.getLogger(__name__)


class Queue(Generic[K]):
    """First come, first served. A key whose turn fails gets another, and holds up no other."""

    def __init__(self, reconcile: Callable[[K], Awaitable[None]], *, retry: float) -> None:
        self._reconcile, self._retry = reconcile, retry
        self._keys: dict[K, None] = {}
        self._retrying: set[K] = set()
        self._filled = asyncio.Event()

    def add(self, keys: Iterable[K]) -> None:
        self._keys.update(dict.fromkeys(keys))
        self._filled.set()

    async def run(self) -> None:
        while await self._filled.wait():
            self._filled.clear()
            while batch := list(islice(self._keys, _AT_ONCE)):
                for key in batch:
                    del self._keys[key]
                await asyncio.gather(*map(self._turn, batch))

    async def _turn(self, key: K) -> None:
        try:
            await self._reconcile(key)
            return
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                log.warning("cannot update %s: %s", key, error)
        except Exception:
            log.exception("cannot update %s", key)
        if key not in self._retrying:
            self._retrying.add(key)
            asyncio.get_running_loop().call_later(self._retry, self._again, key)

    def _again(self, key: K) -> None:
        self._retrying.remove(key)
        self.add([key])
