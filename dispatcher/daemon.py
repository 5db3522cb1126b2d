"""Wires the parts together, and owns the loop."""

import asyncio
import contextlib
import logging
import resource
import time
from importlib.metadata import version
from pathlib import Path

from dispatcher.datapath import Datapath, PinDirectory
from dispatcher.model.claims import Claims
from dispatcher.model.config import Desired
from dispatcher.model.errors import ConflictError, HeadroomError, HostError, NotFoundError
from dispatcher.model.load import Report
from dispatcher.model.plan import Member, Roster
from dispatcher.model.service import Address, Override, Service
from dispatcher.model.status import FlowPage, NodeStatus, Placement, ServiceStatus, Traffic
from dispatcher.pacing import Every
from dispatcher.sources import Source
from dispatcher.sources.merge import Merger
from dispatcher.sources.rest import RestStore
from dispatcher.steering import Steering

log = logging.getLogger(__name__)

TICK = 0.1
_STALLED_AFTER = 10.0
_FIRST_PROBES_SECONDS = 1.5  # how long a start waits, so that it sends nothing to a dead backend


class Daemon:
    """Call it only from its event loop."""

    _desired: Desired
    _rest: RestStore
    _merger: Merger
    _datapath: Datapath
    _steering: Steering

    def __init__(self, source: Source, *, state_dir: Path, pin_dir: Path) -> None:
        self._source, self._state_dir, self._pin_dir = source, state_dir, pin_dir
        self._is_live = False
        self._changed = asyncio.Event()
        self._changing = asyncio.Lock()
        self._claims = Claims()
        self._served: dict[str, Service] = {}
        self._refused: dict[str, str] = {}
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
                    tasks.create_task(self._tick_forever())
                    tasks.create_task(self._follow_changes())
                    tasks.create_task(self._do_chores())
            except* HeadroomError as errors:
                raise errors.exceptions[0] from None
            finally:
                if self._is_live:
                    await self._steering.save()

    @property
    def ready(self) -> bool:
        if not self._is_live:
            return False
        attachments = self._datapath.network.uplinks.attachments.values()
        return any(each.mode != "none" for each in attachments)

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
            flows=held,
            transient_flows=max(0, flows - held),
            max_flows=table.max_flows,
            drops=self._datapath.drops(),
            problems=self._problems(),
        )

    def service_names(self) -> list[str]:
        self._require_live()
        return sorted(self._served)

    def service(self, name: str) -> ServiceStatus:
        roster = self._roster(name)
        if self._steering.is_behind:
            self._steering.tick(time.monotonic())
        backends = self._steering.describe(roster, self._merger.overrides_of(name))
        is_rest = name in self._rest.services and name not in self._desired.services
        return ServiceStatus(
            name=name,
            source="rest" if is_rest else self._source.name,
            spec=self._rest.services[name] if is_rest else roster.service,
            sessions=sum(each.sessions for each in backends),
            backends=tuple(backends),
        )

    def traffic(self) -> list[Traffic]:
        self._require_live()
        totals = self._datapath.catalog.rows.traffic().sum(axis=1).tolist()
        return [
            Traffic(service=name, backend=each.backend.name, packets=packets, bytes=size)
            for row, (name, each) in self._datapath.catalog.owners.items()
            for packets, size in [totals[row]]
        ]

    async def put_service(self, service: Service) -> None:
        self._require_live()
        self._require_own(service.name)
        async with self._changing:
            try:
                await self._serve(self._merger.override(service))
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
        self._steering.load.push(self._member(service, backend).row, report)

    async def set_override(self, service: str, backend: str, override: Override | None) -> None:
        self._require_live()
        if override or (service, backend) not in self._rest.overrides:
            self._member(service, backend)
        async with self._changing:
            await asyncio.to_thread(self._rest.set_override, service, backend, override)
            await self._reconcile()

    def place(self, service: str, *, client: Address | None, port: int | None) -> Placement:
        self._roster(service)
        return self._datapath.sessions.place(
            service, client=client, port=port, now=time.monotonic()
        )

    def flows(
        self, *, service: str | None, client: Address | None, cursor: int, limit: int
    ) -> FlowPage:
        self._require_live()
        if service:
            self._roster(service)
        return self._datapath.sessions.page(
            service=service, client=client, cursor=cursor, limit=limit
        )

    def evict(self, service: str, *, client: Address) -> int:
        self._roster(service)
        return self._datapath.sessions.evict_client(service, client)

    def _receive(self, desired: Desired) -> None:
        self._desired = desired
        self._changed.set()

    async def _start(self, pins: PinDirectory, tasks: asyncio.TaskGroup) -> None:
        """Until the last step, whatever an earlier daemon left goes on serving as it was."""
        await self._changed.wait()
        self._rest = RestStore(self._state_dir)
        self._merger = Merger(self._rest)
        self._datapath = await Datapath.open(pins, self._desired.settings)
        self._steering = Steering(self._datapath, self._state_dir)
        for part in (self._datapath, self._steering.load, self._steering.health):
            tasks.create_task(part.run())
        await self._reconcile()
        deadline = time.monotonic() + _FIRST_PROBES_SECONDS
        while not self._steering.health.settled and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._steering.tick(time.monotonic())
        await self._datapath.go_live()
        self._is_live = True
        log.info("serving %d Services", len(self._served))

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK - time.monotonic() % TICK)
            self._steering.tick(time.monotonic())

    async def _follow_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            async with self._changing:
                await self._reconcile()
                self._steering.health.configure(self._desired.settings.fencing)
                try:
                    await self._datapath.configure(self._desired.settings)
                    self._settings_problem = None
                except HeadroomError as error:
                    self._settings_problem = str(error)
            if any(self._logged.get(key) != text for key, text in self._desired.problems.items()):
                self._log_new_problems()

    async def _do_chores(self) -> None:
        every = Every()
        self._log_new_problems()
        while True:
            await asyncio.sleep(TICK - time.monotonic() % TICK)
            now = time.monotonic()
            async with self._changing:
                if moved := await self._datapath.follow_host():
                    await self._reconcile(again=set(moved))
                await self._datapath.keep_up(now)
            if every(0.5, now):
                self._enforce_deadlines()
            if every(5, now):
                if self._refused:  # room may have come free
                    self._changed.set()
                self._log_new_problems()
            if every(60, now):
                await self._steering.save()

    async def _reconcile(self, again: set[str] | None = None) -> None:
        """Bring the kernel in line with the sources. A Service that fails keeps its last form."""
        wanted = self._merger.merge(self._desired.services)
        for name in self._served.keys() - wanted.keys():
            self._withdraw(name)
        changed = [
            service
            for name, service in wanted.items()
            if (again and name in again) or service is not self._served.get(name)
        ]
        self._refused = {}
        for service in changed:  # all first, since two Services may be swapping their ports
            self._claims.remove(service.name)
        for service in changed:
            try:
                await self._serve(service)
            except HeadroomError as error:
                self._refused[f"Service {service.name}"] = str(error)
                self._keep_former(service.name)
            await asyncio.sleep(0)
        if self._is_live and self._steering.is_behind:
            self._steering.tick(time.monotonic())

    async def _serve(self, service: Service) -> None:
        self._claims.add(service)
        try:
            self._steering.watch(await self._datapath.put(service))
        except HeadroomError:
            self._claims.remove(service.name)
            self._keep_former(service.name)
            raise
        self._served[service.name] = service

    def _keep_former(self, name: str) -> None:
        if former := self._served.get(name):
            try:
                self._claims.add(former)
            except HeadroomError:  # another Service has its ports by now
                self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        del self._served[name]
        self._claims.remove(name)
        self._datapath.remove(name)
        self._steering.forget(name)

    def _enforce_deadlines(self) -> None:
        for (service, backend), deadline in self._rest.deadlines.items():
            if deadline <= time.time():
                with contextlib.suppress(NotFoundError):
                    row = self._member(service, backend).row
                    if ended := self._datapath.sessions.evict_all(row):
                        log.info("the deadline of %s on %s ended %d flows", service, backend, ended)

    def _problems(self) -> dict[str, str]:
        singles = {
            "settings": self._settings_problem,
            "REST state": self._rest.problem,
            "learned costs": self._steering.problem,
        }
        shadowed = self._rest.services.keys() & self._desired.services.keys()
        return {
            **self._desired.problems,
            **{
                f"Service {name}": f"the {self._source.name}'s hides the one written over REST"
                for name in shadowed
            },
            **self._refused,
            **self._datapath.problems(),
            **{place: text for place, text in singles.items() if text},
        }

    def _log_new_problems(self) -> None:
        logged, self._logged = self._logged, self._problems()
        for place, text in self._logged.items():
            if logged.get(place) != text:
                log.warning("%s", text if text.startswith(place) else f"{place}: {text}")

    def _require_live(self) -> None:
        if not self._is_live:
            raise HostError("the daemon is still starting")

    def _require_own(self, name: str) -> None:
        if name in self._desired.services:
            raise ConflictError(
                f"Service {name} comes from the {self._source.name}: change it there"
            )

    def _roster(self, service: str) -> Roster:
        self._require_live()
        if service not in self._served:
            raise NotFoundError(f"there is no Service named {service}")
        return self._datapath.catalog.listings[service].roster

    def _member(self, service: str, backend: str) -> Member:
        for member in self._roster(service).members:
            if member.backend.name == backend:
                return member
        raise NotFoundError(f"Service {service} has no backend named {backend}")
