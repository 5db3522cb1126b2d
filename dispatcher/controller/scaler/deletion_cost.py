"""Marks pods with their sessions, so that a shrinking ReplicaSet ends those with the fewest."""

import asyncio
import logging
import re
from collections import Counter
from http import HTTPStatus

import aiohttp
from yarl import URL

from dispatcher.controller.queue import Queue
from dispatcher.model.kubernetes import GROUP
from dispatcher.sources.kubernetes.client import Api, ApiError, Json
from dispatcher.sources.kubernetes.mirror import Mirror
from dispatcher.sources.kubernetes.objects import PODS

COST = "controller.kubernetes.io/pod-deletion-cost"
WRITTEN = f"{GROUP}/deletion-cost"
"""A copy of the cost. Where the two differ, somebody else sets it, and we leave it alone."""

_SESSIONS = re.compile(
    rb'\nheadroom_backend_sessions\{service="([a-z0-9-]+)\.([a-z0-9-]+)",'
    rb'backend="([a-z0-9][a-z0-9.-]*)"\} ([0-9.e+]+)'
)
_EXACT_BITS = 4

log = logging.getLogger(__name__)

Pod = tuple[str, str]
"""A namespace and a name."""


class DeletionCosts:
    """Reads the dispatchers' metrics, so that no node needs the right to write to pods."""

    def __init__(self, api: Api, *, namespace: str, selector: str, period: float = 10) -> None:
        self._api, self._period = api, period
        self._dispatchers = Mirror(
            api,
            PODS,
            _metrics_url,
            lambda *_: None,
            lambda: None,
            namespace=namespace,
            select={"labelSelector": selector},
        )
        self._costs: dict[Pod, int] = {}
        self._queue = Queue(self._annotate, retry=period)

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=10)
        async with aiohttp.ClientSession(timeout=timeout) as http, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._dispatchers.run())
            tasks.create_task(self._queue.run())
            while True:
                await asyncio.sleep(self._period)
                if self._dispatchers.fault:
                    log.warning("%s", self._dispatchers.fault)
                await self._follow_sessions(http)

    async def _follow_sessions(self, http: aiohttp.ClientSession) -> None:
        # Every node of a pool reports a backend. Its own node sees all of its sessions.
        by_service: dict[tuple[Pod, bytes], int] = {}
        for page in asyncio.as_completed(
            [_scrape(http, url) for url in self._dispatchers.items.values()]
        ):
            for service, namespace, name, number in await page:
                key = (namespace.decode(), name.decode()), service
                by_service[key] = max(by_service.get(key, 0), int(float(number)))
        sessions: Counter[Pod] = Counter()
        for (pod, _), count in by_service.items():
            sessions[pod] += count
        former, self._costs = self._costs, {pod: _rounded(count) for pod, count in sessions.items()}
        self._queue.add(pod for pod, cost in self._costs.items() if former.get(pod) != cost)

    async def _annotate(self, pod: Pod) -> None:
        try:
            meta = (await self._api.request("GET", PODS.path(*pod)))["metadata"]
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:  # An endpoint need not be a pod.
                return
            raise
        annotations = meta.get("annotations") or {}
        is_ours = annotations.get(COST) in (None, annotations.get(WRITTEN))
        if (
            is_ours
            and pod in self._costs
            and (cost := str(self._costs[pod])) != annotations.get(COST, "0")
        ):
            marks = dict.fromkeys((COST, WRITTEN), cost)
            patch = {"resourceVersion": meta["resourceVersion"], "annotations": marks}
            await self._api.patch(PODS.path(*pod), {"metadata": patch})


def _metrics_url(pod: Json) -> URL | None:
    ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
    port = next((each["containerPort"] for each in ports if each.get("name") == "metrics"), None)
    host = pod.get("status", {}).get("podIP")
    return (
        URL.build(scheme="http", host=host, port=port, path="/metrics") if host and port else None
    )


async def _scrape(http: aiohttp.ClientSession, url: URL) -> list[tuple[bytes, ...]]:
    try:
        async with http.get(url, allow_redirects=False, raise_for_status=True) as response:
            return _SESSIONS.findall(await response.read())
    except (aiohttp.ClientError, TimeoutError) as error:
        log.warning("cannot read sessions from %s: %s", url, str(error) or "timed out")
        return []


def _rounded(sessions: int) -> int:
    """To within an eighth: each new value is a write that every watcher of pods receives."""
    dropped = max(sessions.bit_length() - _EXACT_BITS, 0)
    return sessions >> dropped << dropped
