"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Generic, TypeVar

from dispatcher.sources.kubernetes.client import Api, ApiError, Json, Query, Resource

T = TypeVar("T")

_PAGE = 250
_METADATA = "application/json;as={};g=meta.k8s.io;v=v1,application/json"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pace:
    """In seconds."""

    watch: int = 30
    """We ask the server to end each watch this soon, so that a silent one can be told apart."""
    timeout: float = 15
    retry: float = 5
    """The longest pause after a failure."""
    absent: float = 30
    """Between looks for an optional kind that is not installed."""


def key_of(name: str, namespace: str = "") -> str:
    """Unique within a kind, since a namespace has no dots. It is also a Service's name."""
    return f"{name}.{namespace}" if namespace else name


class Mirror(Generic[T]):
    """Keeps what `parse` makes of each object, or nothing where it returns None.

    `changed(old, new)` is called for each difference, and `wake()` after it or after any
    change to `synced` or `fault`.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        parse: Callable[[Json], T | None],
        changed: Callable[[T | None, T | None], None],
        wake: Callable[[], None],
        *,
        namespace: str = "",
        select: Query | None = None,
        group_by: Callable[[T], Hashable] | None = None,
        optional: bool = False,
        metadata_only: bool = False,
        pace: Pace = Pace(),
    ) -> None:
        self.resource = resource
        self.items: dict[str, T] = {}
        self.synced = False
        """Whether a whole list has ever arrived."""
        self.fault: str | None = None
        """Why the copy may be stale."""
        self._api, self._path, self._select = api, resource.path(namespace), select or {}
        self._parse, self._changed, self._wake = parse, changed, wake
        self._group_by = group_by
        self._groups: defaultdict[Hashable, dict[str, T]] = defaultdict(dict)
        self._optional, self._metadata_only, self._pace = optional, metadata_only, pace
        self._version = ""
        self._heard: float | None = None

    def group(self, name: Hashable) -> list[T]:
        """The items for which `group_by` gives `name`."""
        return list(self._groups.get(name, {}).values())

    async def run(self) -> None:
        pause = 0.1
        while True:
            try:
                await self._list()
                while True:
                    began = time.monotonic()
                    await self._watch()
                    # A proxy that ends every watch at once must not make us spin.
                    await asyncio.sleep(began + 1 - time.monotonic())
                    pause = 0.1
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND and self._optional:
                    self._replace({})
                    await asyncio.sleep(self._pace.absent)
                    continue
                if error.status != HTTPStatus.GONE:
                    self._report(error)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, self._pace.retry)

    async def _list(self) -> None:
        found: dict[str, T | None] = {}
        query = {**self._select, "limit": _PAGE}
        while True:
            page = await self._api.request(
                "GET",
                self._path,
                query=query,
                headers=self._accept("PartialObjectMetadataList"),
                timeout=self._pace.timeout,
            )
            found |= {_key(each): self._read(each) for each in page.get("items") or ()}
            if not (more := page["metadata"].get("continue")):
                break
            query["continue"] = more
        self._version = page["metadata"]["resourceVersion"]
        self._replace(found)

    async def _watch(self) -> None:
        await self._api.watch(
            self._path,
            self._handle,
            query={
                **self._select,
                "resourceVersion": self._version,
                "timeoutSeconds": self._pace.watch,
            },
            headers=self._accept("PartialObjectMetadata"),
            timeout=self._pace.watch + self._pace.timeout,
        )
        self._heard = time.time()

    def _accept(self, kind: str) -> dict[str, str]:
        return {"Accept": _METADATA.format(kind)} if self._metadata_only else {}

    def _handle(self, event: Json) -> None:
        raw = event["object"]
        self._version, self._heard = raw["metadata"]["resourceVersion"], time.time()
        if event["type"] != "BOOKMARK":
            self._put(_key(raw), None if event["type"] == "DELETED" else self._read(raw))

    def _read(self, raw: Json) -> T | None:
        try:
            return self._parse(raw)
        except (LookupError, TypeError, ValueError, AttributeError):
            log.exception("cannot read %s of %s", _key(raw), self.resource.plural)
            return self.items.get(_key(raw))

    def _replace(self, found: Mapping[str, T | None]) -> None:
        for key in self.items.keys() | found.keys():
            self._put(key, found.get(key))
        self.synced, self.fault, self._heard = True, None, time.time()
        self._wake()

    def _put(self, key: str, new: T | None) -> None:
        old = self.items.pop(key, None)
        if old is not None and self._group_by:
            group = self._groups[name := self._group_by(old)]
            del group[key]
            if not group:
                del self._groups[name]
        if new is not None:
            self.items[key] = new
            if self._group_by:
                self._groups[self._group_by(new)][key] = new
        if old != new:
            self._changed(old, new)
            self._wake()

    def _report(self, error: ApiError) -> None:
        if self._heard is None:
            self.fault = f"cannot list {self.resource.plural}: {error}"
        else:
            since = datetime.fromtimestamp(self._heard, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
            self.fault = f"{self.resource.plural} are stale since {since}: {error}"
        self._wake()


def _key(raw: Json) -> str:
    return key_of(raw["metadata"]["name"], raw["metadata"].get("namespace", ""))
