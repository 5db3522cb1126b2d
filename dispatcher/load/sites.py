"""Asks other sites what room they have."""

import asyncio
import functools
import itertools
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dispatcher.load.meter import ReadError, cause
from dispatcher.model.plan import Roster
from dispatcher.model.sites import PoolHeadroom, RemoteSite, SiteReport

if TYPE_CHECKING:
    import aiohttp

INTERVAL = 0.25
GRACE = 1.0
"""How late the next report may be before the site counts as silent."""
MAX_RATE = 100  # requests a second, to all sites together
_TIMEOUT = 2.0
_MAX_BYTES = 4096


@dataclass(slots=True)
class _Remote:
    site: RemoteSite
    report: SiteReport = field(default_factory=SiteReport)
    task: asyncio.Task[None] | None = None


class SiteMonitor:
    """Call it from the event loop only."""

    def __init__(self) -> None:
        self._remotes: dict[str, dict[int, _Remote]] = {}
        self._count = 0
        self._session: aiohttp.ClientSession | None = None

    async def run(self) -> None:
        """Until cancelled."""
        try:
            await asyncio.Future()
        finally:
            for service in list(self._remotes):
                self.forget(service)
            if self._session:
                await self._session.close()

    def watch(self, roster: Roster) -> None:
        name = roster.service.name
        former, remotes = self._remotes.get(name, {}), {}
        for member in roster.members:
            row, site = member.row, member.backend.site
            if row in former and former[row].site == site:
                remotes[row] = former.pop(row)
                self._count -= 1
            elif site:
                remote = remotes[row] = _Remote(site)
                remote.task = asyncio.create_task(self._follow(remote, site.service or name))
        self.forget(name)
        if remotes:
            self._remotes[name] = remotes
            self._count += len(remotes)

    def forget(self, service: str) -> None:
        for remote in self._remotes.pop(service, {}).values():
            self._count -= 1
            if remote.task:
                remote.task.cancel()

    def sample(self, now: float) -> dict[int, SiteReport]:
        """By row. A site that is silent has no room."""
        oldest, reports = now - self._interval - GRACE, {}
        for remotes in self._remotes.values():
            for row, remote in remotes.items():
                if not remote.report.problem and remote.report.received < oldest:
                    remote.report = SiteReport(problem="its last report is stale")
                reports[row] = remote.report
        return reports

    @property
    def _interval(self) -> float:
        return max(INTERVAL, self._count / MAX_RATE)

    async def _follow(self, remote: _Remote, service: str) -> None:
        for url in itertools.cycle(remote.site.urls):
            try:
                while True:
                    async with asyncio.timeout(_TIMEOUT):
                        found = await self._ask(
                            remote.site, f"{url}/v1/services/{service}/headroom"
                        )
                    remote.report = SiteReport(found.room, time.monotonic(), None)
                    await asyncio.sleep(self._interval)
            except TimeoutError:
                remote.report = SiteReport(problem=f"{url}: no reply within {_TIMEOUT:g} s")
            except Exception as error:  # whatever one site sends, the others go on
                remote.report = SiteReport(problem=f"{url}: {cause(error)}")
            await asyncio.sleep(self._interval)

    async def _ask(self, site: RemoteSite, url: str) -> PoolHeadroom:
        import aiohttp  # It costs megabytes, so it is imported on first use.

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
            auto_decompress=False,
        )
        headers = {"Authorization": f"Bearer {_token(site.token_file)}"}
        tls = _tls(site.ca_file, site.ca_file and _version(site.ca_file))
        async with self._session.get(url, headers=headers, ssl=tls, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ReadError(f"HTTP status {reply.status}")
            if (reply.content_length or _MAX_BYTES) >= _MAX_BYTES:
                raise ReadError(f"expected a reply of a stated length, under {_MAX_BYTES} bytes")
            body = await reply.read()
        try:
            return PoolHeadroom.model_validate_json(body)
        except ValueError:
            raise ReadError("the reply is not a report of headroom") from None


def _version(path: Path) -> int:
    if not path.is_file():  # Opening a pipe would stall the daemon.
        raise ReadError(f"there is no file {path}")
    return path.stat().st_ctime_ns


def _token(path: Path) -> str:
    _version(path)
    with path.open(errors="replace") as file:
        token = file.read(_MAX_BYTES).strip()
    if not token or not all("!" <= each <= "~" for each in token):
        raise ReadError(f"expected one token in {path}, and nothing else")
    return token


@functools.lru_cache(maxsize=256)
def _tls(authority: Path | None, version: int | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=authority)
