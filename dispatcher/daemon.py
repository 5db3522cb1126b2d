"""Wires the parts together, and owns the loop."""

import asyncio
import contextlib
import logging
import resource
import time
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from dispatcher.clock import WallClock
from dispatcher.datapath import Datapath, PinDirectory
from dispatcher.history import History, Search
from dispatcher.model.config import Desired
from dispatcher.model.errors import ConflictError, HeadroomError, HostError, NotFoundError
from dispatcher.model.history import HistoryPage
from dispatcher.model.load import Report
from dispatcher.model.service import Address, Override, Service
from dispatcher.model.status import (
    FlowPage,
    NodeStatus,
    PeerStatus,
    Placement,
    ServiceStatus,
    Traffic,
)
from dispatcher.pacing import Every, next_beat
from dispatcher.pool import PoolNode
from dispatcher.pool.membership import require_own_name
from dispatcher.pool.messages import Eviction, Overrides, Written
from dispatcher.registry import Registry
from dispatcher.sources import Source
from dispatcher.sources.merge import Merger
from dispatcher.sources.rest import RestStore
from dispatcher.steering import Steering

log = logging.getLogger(__name__)

TICK = 0.1
_STALLED_AFTER = 10.0
_FIRST_NEWS_SECONDS = 1.5  # how long a start waits for probes and peers, not to plan blind


class Daemon:
    """Call it only from its event loop."""

    _desired: Desired
    _rest: RestStore
    _merger: Merger
    _datapath: Datapath
    _pool: PoolNode
    _steering: Steering
    _registry: Registry

    def __init__(self, source: Source, *, state_dir: Path, pin_dir: Path) -> None:
        self._source, self._state_dir, self._pin_dir = source, state_dir, pin_dir
        self._history = History(state_dir, name_of=self._name_of, status_of=self.service)
        self._clock = WallClock()
        self._is_live = False
        self._changed = asyncio.Event()
        self._changing = asyncio.Lock()
        self._settings_problem: str | None = None
        self._logged: dict[str, str] = {}
        self._version = version("headroom-lb")

    async def run(self) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with contextlib.closing(PinDirectory(self._pin_dir)) as pins:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._source.follow(self._receive))
                    await self._start(pins, tasks)
                    for job in (
                        self._tick_forever,
                        self._follow_changes,
                        self._follow_peers,
                        self._do_chores,
                        self._history.run,
                    ):
                        tasks.create_task(job())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                if self._is_live:
                    self._pool.close()
                    await self._steering.save()
                    await self._history.save()

    @property
    def ready(self) -> bool:
        return self._is_live and self._datapath.network.has_uplink

    @property
    def healthy(self) -> bool:
        return not self._is_live or time.monotonic() - self._steering.ticked_at < _STALLED_AFTER

    def node(self) -> NodeStatus:
        self._require_live()
        table = self._datapath.sessions.table
        flows, held = table.totals.flows, table.totals.held
        return NodeStatus(
            name=self._desired.settings.node,
            version=self._version,
            ready=self.ready,
            attachments=tuple(self._datapath.network.uplinks.attachments.values()),
            draining=self._pool.register.draining,
            sessions=self._datapath.catalog.rows.sessions_held(),
            vips=self._pool.vips,
            flows=held,
            transient_flows=max(0, flows - held),
            max_flows=table.max_flows,
            drops=self._datapath.drops(),
            unrecorded=self._history.skipped.total(),
            problems=self._problems(),
        )

    def peers(self) -> list[PeerStatus]:
        self._require_live()
        return self._pool.peers()

    def service_names(self) -> list[str]:
        return sorted(self._require_live().served)

    def service(self, name: str) -> ServiceStatus:
        roster = self._require_live().roster(name)
        self._catch_up()
        backends = self._steering.describe(roster, self._merger.overrides_of(name))
        is_rest = name in self._rest.services and name not in self._desired.services
        return ServiceStatus(
            name=name,
            source="rest" if is_rest else self._source.name,
            spec=self._merger.as_written(roster.service),
            sessions=sum(each.sessions for each in backends),
            backends=tuple(backends),
        )

    def traffic(self) -> list[Traffic]:
        self._require_live()
        totals = self._datapath.catalog.rows.traffic().sum(axis=1).tolist()
        return [
            Traffic(
                service=name,
                backend=each.backend.name,
                packets=totals[row][0],
                bytes=totals[row][1],
            )
            for row, (name, each) in self._datapath.catalog.owners.items()
        ]

    def flows(
        self, *, service: str | None, client: Address | None, cursor: int, limit: int
    ) -> FlowPage:
        registry = self._require_live()
        if service:
            registry.roster(service)
        return self._datapath.sessions.page(
            service=service, client=client, cursor=cursor, limit=limit
        )

    async def history(self, search: Search) -> HistoryPage:
        return await self._history.page(search)

    async def put_service(self, service: Service) -> None:
        registry = self._require_live()
        self._require_own(service.name)
        async with self._changing:
            try:
                await registry.serve(self._merger.override(service))
                await asyncio.to_thread(self._rest.put_service, service)
            finally:
                await self._reconcile()

    async def delete_service(self, name: str) -> None:
        self._require_live()
        if name not in self._rest.services:
            self._require_own(name)
        async with self._changing:
            await asyncio.to_thread(self._rest.delete_service, name)
            await self._reconcile()

    def push_load(self, service: str, backend: str, report: Report) -> None:
        self._steering.push(self._require_live().member(service, backend), report)

    async def set_override(self, service: str, backend: str, override: Override | None) -> None:
        registry = self._require_live()
        if override or (service, backend) not in self._rest.overrides:
            registry.member(service, backend)
        written = self._pool.register.write(self._desired.settings.node, service, backend, override)
        await self._take_overrides([written])

    async def drain_node(self, is_draining: bool) -> None:
        self._require_live()
        async with self._changing:
            await asyncio.to_thread(self._pool.register.set_draining, is_draining)
        self._steering.tick(time.monotonic())

    def place(self, service: str, *, client: Address | None, port: int | None) -> Placement:
        self._require_live().roster(service)
        return self._datapath.sessions.place(
            service, client=client, port=port, now=time.monotonic()
        )

    def evict(self, service: str, *, client: Address) -> int:
        """Returns the flows that were ended, on every node."""
        self._require_live().roster(service)
        self._pool.tell(Eviction(service=service, client=client))
        return self._datapath.sessions.evict_client(service, client)

    def _receive(self, desired: Desired) -> None:
        self._desired = desired
        self._changed.set()

    async def _start(self, pins: PinDirectory, tasks: asyncio.TaskGroup) -> None:
        """Until the last step, whatever an earlier daemon left goes on serving as it was."""
        await self._changed.wait()
        settings = self._desired.settings
        require_own_name(settings)
        self._rest = RestStore(self._state_dir)
        self._merger = Merger(self._rest)
        datapath = self._datapath = await Datapath.open(pins, settings)
        datapath.journal.listeners.append(self._history.note)
        self._pool = PoolNode(
            settings,
            self._state_dir,
            vips=datapath.vips,
            journal=datapath.journal,
            ways=datapath.network.peers,
        )
        self._steering = Steering(datapath, self._pool, self._state_dir)
        self._registry = Registry(datapath, self._steering)
        for part in (datapath, self._steering.load, self._steering.health, self._steering.sites):
            tasks.create_task(part.run())
        await self._reconcile()
        await self._pool.keep_up(settings, datapath.network.segments, time.monotonic())
        deadline = time.monotonic() + _FIRST_NEWS_SECONDS
        while time.monotonic() < deadline and not (
            self._steering.health.settled and self._pool.has_heard_all
        ):
            await asyncio.sleep(0.01)
        self._steering.tick(time.monotonic())
        await datapath.go_live()
        self._is_live = True
        self._pool.go_live()
        log.info("ready; Services: %d", len(self._registry.served))

    async def _tick_forever(self) -> None:
        while True:
            self._steering.tick(await next_beat(TICK))

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            async with self._changing:
                self._steering.health.configure(self._desired.settings.fencing)
                try:
                    require_own_name(self._desired.settings)
                    moved = await self._datapath.configure(self._desired.settings)
                    self._settings_problem = None
                except HeadroomError as error:
                    moved, self._settings_problem = [], str(error)
                before = dict(self._registry.served)
                await self._reconcile(again=moved)
                _log_changes(before, self._registry.served)
            if not self._desired.problems.items() <= self._logged.items():
                self._log_new_problems()

    async def _follow_peers(self) -> None:
        while True:
            request = await self._pool.requests.get()
            try:
                if isinstance(request, Eviction):
                    self._datapath.sessions.evict_client(request.service, request.client)
                else:
                    await self._take_overrides(request.written)
            except HeadroomError as error:
                log.warning("cannot keep an override from a peer: %s", error)

    async def _do_chores(self) -> None:
        every = Every()
        self._log_new_problems()
        while True:
            now = await next_beat(TICK)
            async with self._changing:
                if moved := await self._datapath.follow_host():
                    await self._reconcile(again=moved)
                await self._datapath.keep_up(now)
                network = self._datapath.network
                await self._pool.keep_up(network.settings, network.segments, now)
            if every(0.5, now):
                await self._follow_clock()
                self._enforce_deadlines()
            if every(5, now):
                if self._registry.refused:  # room may have come free
                    self._changed.set()
                self._log_new_problems()
            if every(60, now):
                await self._steering.save()

    async def _reconcile(self, *, again: Collection[str] = ()) -> None:
        await self._registry.reconcile(self._merger.merge(self._desired.services), again=set(again))
        self._catch_up()

    def _catch_up(self) -> None:
        if self._is_live and self._steering.is_behind:
            self._steering.tick(time.monotonic())

    async def _take_overrides(self, written: Collection[Written]) -> None:
        """What is news to us may be so to a peer that its author cannot reach."""
        async with self._changing:
            if news := tuple(filter(self._pool.register.is_news, written)):
                for each in news:
                    await asyncio.to_thread(
                        self._rest.set_override, each.service, each.backend, each.override
                    )
                await self._reconcile()
                self._pool.tell(Overrides(written=news))
                await asyncio.to_thread(self._pool.register.accept, news)

    async def _follow_clock(self) -> None:
        if self._clock.has_stepped():
            self._log_new_problems()
            try:
                await asyncio.to_thread(self._rest.restamp_deadlines)
            except HostError as error:
                log.warning("cannot move deadlines along with the clock: %s", error)

    def _enforce_deadlines(self) -> None:
        for (service, backend), deadline in self._rest.deadlines.items():
            if deadline <= time.monotonic():
                with contextlib.suppress(NotFoundError):
                    row = self._registry.member(service, backend).row
                    if ended := self._datapath.sessions.evict_all(row):
                        log.info("the deadline of %s on %s ended %d flows", service, backend, ended)

    def _problems(self) -> dict[str, str]:
        singles = {
            "settings": self._settings_problem,
            "REST state": self._rest.problem,
            "learned costs": self._steering.problem,
            "history": self._history.problem,
            "the clock": self._clock.problem,
        }
        hidden = self._rest.services.keys() & self._desired.services.keys()
        return {
            **self._desired.problems,
            **{f"Service {name}": "the one written over REST is hidden" for name in hidden},
            **self._steering.load_problems(),
            **self._registry.doubts,
            **self._registry.refused,
            **self._datapath.problems(),
            **self._pool.problems(),
            **{place: text for place, text in singles.items() if text},
        }

    def _log_new_problems(self) -> None:
        logged, self._logged = self._logged, self._problems()
        for place, text in self._logged.items():
            if logged.get(place) != text:
                log.warning("%s", text if text.startswith(place) else f"{place}: {text}")

    def _name_of(self, digest: int) -> str | None:
        catalog = self._datapath.catalog
        if owner := catalog.owners.get(catalog.rows.find(digest) or 0):
            return owner[1].backend.name
        return catalog.names.get(digest)

    def _require_live(self) -> Registry:
        if not self._is_live:
            raise HostError("the daemon is still starting")
        return self._registry

    def _require_own(self, name: str) -> None:
        if name in self._desired.services:
            raise ConflictError(
                f"Service {name} comes from the {self._source.name}: change it there"
            )


def _log_changes(before: dict[str, Service], after: dict[str, Service]) -> None:
    changed = [name for name, service in after.items() if service is not before.get(name)]
    for verb, names in ("applied", changed), ("removed", sorted(before.keys() - after.keys())):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            log.info("%s Service %s%s", verb, names[0], others)
