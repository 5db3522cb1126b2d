"""Wires the parts together, and owns the loop."""

import asyncio
import contextlib
import logging
import resource
import time
from collections.abc import Collection
from pathlib import Path

from dispatcher.clock import WallClock
from dispatcher.datapath import Datapath, PinDirectory
from dispatcher.history import History
from dispatcher.model.config import Desired
from dispatcher.model.errors import HeadroomError, HostError, NotFoundError
from dispatcher.model.service import Service
from dispatcher.model.status import (
    ServiceStatus,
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
_FIRST_NEWS_SECONDS = 1.5  # how long a start waits for probes and peers, not to plan blind


class Daemon:
    """Its parts exist once it `is_live`. Whoever changes what is served holds `changing`."""

    desired: Desired
    rest: RestStore
    merger: Merger
    datapath: Datapath
    pool: PoolNode
    steering: Steering
    registry: Registry

    def __init__(self, source: Source, *, state_dir: Path, pin_dir: Path) -> None:
        self.source, self._state_dir, self._pin_dir = source, state_dir, pin_dir
        self.history = History(state_dir, name_of=self._name_of, status_of=self.describe)
        self._clock = WallClock()
        self.is_live = False
        self._changed = asyncio.Event()
        self.changing = asyncio.Lock()
        self._settings_problem: str | None = None
        self._logged: dict[str, str] = {}

    async def run(self) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        with contextlib.closing(PinDirectory(self._pin_dir)) as pins:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self.source.follow(self._receive))
                    await self._start(pins, tasks)
                    for job in (
                        self._tick_forever,
                        self._follow_changes,
                        self._follow_peers,
                        self._do_chores,
                        self.history.run,
                    ):
                        tasks.create_task(job())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                if self.is_live:
                    self.pool.close()
                    await self.steering.save()
                    await self.history.save()

    def describe(self, name: str) -> ServiceStatus:
        roster = self.registry.roster(name)
        self._catch_up()
        backends = self.steering.describe(roster, self.merger.overrides_of(name))
        is_rest = name in self.rest.services and name not in self.desired.services
        return ServiceStatus(
            name=name,
            source="rest" if is_rest else self.source.name,
            spec=self.merger.as_written(roster.service),
            sessions=sum(each.sessions for each in backends),
            backends=tuple(backends),
        )

    def _receive(self, desired: Desired) -> None:
        self.desired = desired
        self._changed.set()

    async def _start(self, pins: PinDirectory, tasks: asyncio.TaskGroup) -> None:
        """Until the last step, whatever an earlier daemon left goes on serving as it was."""
        await self._changed.wait()
        settings = self.desired.settings
        require_own_name(settings)
        self.rest = RestStore(self._state_dir)
        self.merger = Merger(self.rest)
        datapath = self.datapath = await Datapath.open(pins, settings)
        datapath.journal.listeners.append(self.history.note)
        self.pool = PoolNode(
            settings,
            self._state_dir,
            vips=datapath.vips,
            journal=datapath.journal,
            ways=datapath.network.peers,
        )
        self.steering = Steering(datapath, self.pool, self._state_dir)
        self.registry = Registry(
            datapath, self.steering, knows_every_node=self.source.name == "file"
        )
        for part in (datapath, self.steering.load, self.steering.health, self.steering.sites):
            tasks.create_task(part.run())
        await self.reconcile()
        await self.pool.keep_up(settings, datapath.network.segments, time.monotonic())
        deadline = time.monotonic() + _FIRST_NEWS_SECONDS
        while time.monotonic() < deadline and not (
            self.steering.health.settled and self.pool.has_heard_all
        ):
            await asyncio.sleep(0.01)
        self.steering.tick(time.monotonic())
        await datapath.go_live()
        self.is_live = True
        self.pool.go_live()
        log.info("ready; Services: %d", len(self.registry.served))

    async def _tick_forever(self) -> None:
        while True:
            self.steering.tick(await next_beat(TICK))

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            async with self.changing:
                self.steering.health.configure(self.desired.settings.fencing)
                try:
                    require_own_name(self.desired.settings)
                    moved = await self.datapath.configure(self.desired.settings)
                    self._settings_problem = None
                except HeadroomError as error:
                    moved, self._settings_problem = [], str(error)
                before = dict(self.registry.served)
                await self.reconcile(again=moved)
                _log_changes(before, self.registry.served)
            if not self.desired.problems.items() <= self._logged.items():
                self._log_new_problems()

    async def _follow_peers(self) -> None:
        while True:
            request = await self.pool.requests.get()
            try:
                if isinstance(request, Eviction):
                    self.datapath.sessions.evict_client(request.service, request.client)
                else:
                    await self.take_overrides(request.written)
            except HeadroomError as error:
                log.warning("cannot keep an override from a peer: %s", error)

    async def _do_chores(self) -> None:
        every = Every()
        self._log_new_problems()
        while True:
            now = await next_beat(TICK)
            async with self.changing:
                if moved := await self.datapath.follow_host():
                    await self.reconcile(again=moved)
                await self.datapath.keep_up(now)
                network = self.datapath.network
                await self.pool.keep_up(network.settings, network.segments, now)
            if every(0.5, now):
                await self._follow_clock()
                self._enforce_deadlines()
            if every(5, now):
                if self.registry.refused:  # room may have come free
                    self._changed.set()
                self._log_new_problems()
            if every(60, now):
                await self.steering.save()

    async def reconcile(self, *, again: Collection[str] = ()) -> None:
        await self.registry.reconcile(self.merger.merge(self.desired.services), again=set(again))
        self._catch_up()

    def _catch_up(self) -> None:
        if self.is_live and self.steering.is_behind:
            self.steering.tick(time.monotonic())

    async def take_overrides(self, written: Collection[Written]) -> None:
        """What is news to us may be so to a peer that its author cannot reach."""
        async with self.changing:
            if news := tuple(filter(self.pool.register.is_news, written)):
                for each in news:
                    await asyncio.to_thread(
                        self.rest.set_override, each.service, each.backend, each.override
                    )
                await self.reconcile()
                self.pool.tell(Overrides(written=news))
                await asyncio.to_thread(self.pool.register.accept, news)

    async def _follow_clock(self) -> None:
        if self._clock.has_stepped():
            self._log_new_problems()
            try:
                await asyncio.to_thread(self.rest.restamp_deadlines)
            except HostError as error:
                log.warning("cannot move deadlines along with the clock: %s", error)

    def _enforce_deadlines(self) -> None:
        for (service, backend), deadline in self.rest.deadlines.items():
            if deadline <= time.monotonic():
                with contextlib.suppress(NotFoundError):
                    row = self.registry.member(service, backend).row
                    if ended := self.datapath.sessions.evict_all(row):
                        log.info("the deadline of %s on %s ended %d flows", service, backend, ended)

    def problems(self) -> dict[str, str]:
        singles = {
            "settings": self._settings_problem,
            "REST state": self.rest.problem,
            "learned costs": self.steering.problem,
            "history": self.history.problem,
            "the clock": self._clock.problem,
        }
        hidden = self.rest.services.keys() & self.desired.services.keys()
        return {
            **self.desired.problems,
            **{f"Service {name}": "the one written over REST is hidden" for name in hidden},
            **self.steering.load_problems(),
            **self.registry.doubts,
            **self.registry.refused,
            **self.datapath.problems(),
            **self.pool.problems(),
            **{place: text for place, text in singles.items() if text},
        }

    def _log_new_problems(self) -> None:
        logged, self._logged = self._logged, self.problems()
        for place, text in self._logged.items():
            if logged.get(place) != text:
                log.warning("%s", text if text.startswith(place) else f"{place}: {text}")

    def _name_of(self, digest: int) -> str | None:
        catalog = self.datapath.catalog
        if owner := catalog.owners.get(catalog.rows.find(digest) or 0):
            return owner[1].backend.name
        return catalog.names.get(digest)


def _log_changes(before: dict[str, Service], after: dict[str, Service]) -> None:
    changed = [name for name, service in after.items() if service is not before.get(name)]
    for verb, names in ("applied", changed), ("removed", sorted(before.keys() - after.keys())):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            log.info("%s Service %s%s", verb, names[0], others)
