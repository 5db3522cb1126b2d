"""Runs something in one replica at a time, by a Lease.

The client's own election (`aio`, 37.0) fails to create a Lease, and leads on if a renewal hangs.
"""

import asyncio
import contextlib
import logging
import socket
import time
import uuid
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from dispatcher.sources.kubernetes.client import JSON_PATCH, Api, ApiError, Json, Resource

_LEASES = Resource("coordination.k8s.io/v1", "leases")

log = logging.getLogger(__name__)


class Election:
    def __init__(self, api: Api, *, namespace: str, name: str, lease: int = 15) -> None:
        self._api, self._namespace, self._name = api, namespace, name
        self._path = _LEASES.path(namespace, name)
        self._identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        # client-go's proportions: a leader stops well before the next can start.
        self._lease, self._deadline, self._period = lease, lease * 2 / 3, lease * 2 / 15
        self._seen: Json = {}
        self._seen_at = 0.0

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Call `lead` at each win, and cancel it at each loss."""
        while True:
            renewed = await self._win()
            log.info("leading as %s", self._identity)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(lead())
                    while True:
                        async with asyncio.timeout_at(renewed + self._deadline):
                            await asyncio.sleep(self._period)
                            renewed = await self._win()
            except* TimeoutError:
                log.warning("no longer leading: the Lease could not be renewed")
            finally:
                await self._release()

    async def _win(self) -> float:
        """Returns when the attempt that won began."""
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._deadline / 2):
                    if await self._claim():
                        return began
            except (ApiError, TimeoutError) as error:
                log.warning("cannot take the Lease %s: %s", self._name, str(error) or "timed out")
            await asyncio.sleep(self._period)

    async def _claim(self) -> bool:
        ours = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._lease,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        try:
            lease = await self._api.request("GET", self._path)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            lease = {"metadata": {"name": self._name}, "spec": ours}
            await self._api.request("POST", _LEASES.path(self._namespace), lease)
            return True
        # Clocks differ, so a Lease runs from when we saw it change.
        if lease["spec"] != self._seen:
            self._seen, self._seen_at = lease["spec"], time.monotonic()
        is_anothers = self._seen.get("holderIdentity") not in (None, "", self._identity)
        duration = self._seen.get("leaseDurationSeconds", self._lease)
        if is_anothers and time.monotonic() < self._seen_at + duration:
            return False
        await self._api.request("PUT", self._path, lease | {"spec": ours})
        return True

    async def _release(self) -> None:
        """Spare the next leader the wait for our Lease to run out."""
        steps = [
            {"op": "test", "path": "/spec/holderIdentity", "value": self._identity},
            {"op": "remove", "path": "/spec/holderIdentity"},
        ]
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._period):
                await self._api.patch(self._path, steps, JSON_PATCH)
