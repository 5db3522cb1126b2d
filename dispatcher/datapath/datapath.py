"""The datapath as the daemon sees it."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

import numpy as np

from dispatcher.datapath.build import PinDirectory
from dispatcher.datapath.catalog import Catalog, Reach
from dispatcher.datapath.flows import FlowTable
from dispatcher.datapath.fragments import EarlyFragments
from dispatcher.datapath.journal import Journal
from dispatcher.datapath.layouts import pack_address
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.network import Network
from dispatcher.datapath.nudge import nudge
from dispatcher.datapath.sessions import Sessions
from dispatcher.datapath.sockets import SocketHooks
from dispatcher.datapath.vips import Vips
from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import NoRoomError
from dispatcher.model.plan import Plan, Roster
from dispatcher.model.service import Address, Service
from dispatcher.pacing import Every

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 2.0  # for the whole table


class Datapath:
    """Opening it disturbs nothing that is running: the programs change at `go_live`.

    The coroutines but `run` expect one caller at a time.
    """

    def __init__(self, pins: PinDirectory, staging: Path | None, settings: NodeSettings) -> None:
        self._pins, self._staging = pins, staging
        self._maps = Maps((staging or pins.path) / "maps")
        self.catalog = Catalog(self._maps)
        self.network = Network(self._maps, self.catalog, settings)
        self.sessions = Sessions(
            self._maps,
            self.catalog,
            self._table_in(pins.path if pins.running_build() or not staging else staging),
        )
        self.sessions.nudge = nudge
        self.journal = Journal(self._maps, self.catalog, self.sessions)
        self.vips = Vips(self._maps, self.network.host.netlink)
        [self._kernel_settings] = self._maps.settings.share()
        self._sockets = SocketHooks(pins.path, self._maps.sockets)
        self._fragments = EarlyFragments(self._maps)
        self._reaches: dict[str, dict[str, Reach]] = {}
        self._own_vips: dict[str, set[Address]] = {}
        self._failed = np.zeros(0, np.bool_)
        self._swept = 0.0
        self._every = Every()
        self.resize_problem: str | None = None

    @classmethod
    async def open(cls, pins: PinDirectory, settings: NodeSettings) -> "Datapath":
        datapath = cls(
            pins,
            await pins.stage(settings.max_flows, sockets=bool(settings.socket_hooks)),
            settings,
        )
        await datapath.network.host.open()
        await datapath.network.refresh()
        datapath.network.host.is_stale = True  # so that the first chores finish the fitting
        return datapath

    async def run(self) -> None:
        try:
            await asyncio.gather(
                self.network.host.follow(), self._fragments.run(), self.journal.run()
            )
        finally:
            self.network.host.close()

    async def go_live(self) -> None:
        """Call once every Service is in, and has a plan."""
        self.catalog.prune()
        await self.network.hops.resolve(time.monotonic())
        await self._install(self._staging)

    async def configure(self, settings: NodeSettings) -> list[str]:
        """Returns the Services that must be put again."""
        if settings == self.network.settings:
            return []
        former, self.network.settings = self.network.settings, settings
        self.network.host.is_stale = True
        if (settings.max_flows, settings.socket_hooks) != (former.max_flows, former.socket_hooks):
            await self._install(await self._stage(settings.max_flows))
        return await self.follow_host()

    async def put(self, service: Service) -> Roster:
        former = self._reaches.get(service.name, {})
        found = {b.name: await self.network.reach(b, former.get(b.name)) for b in service.backends}
        reaches = {name: reach for name, (reach, _) in found.items()}
        own_vips = self.network.host.own_addresses.intersection(service.vips)
        roster = self.catalog.put(service, reaches, own_vips)
        self._reaches[service.name], self._own_vips[service.name] = reaches, own_vips
        for _, paths in found.values():
            for address, path in paths.items():
                self.network.hops.set_path(pack_address(address), path)
        return roster

    def remove(self, name: str) -> None:
        self.catalog.remove(name)
        del self._reaches[name], self._own_vips[name]

    def publish(self, plan: Plan) -> None:
        self.catalog.publish(plan)
        self._failed = plan.failed

    async def follow_host(self) -> list[str]:
        """Catch up with the host. Returns the Services that must be put again."""
        if not self.network.host.is_stale:
            return []
        await self.network.refresh()
        await self.network.attach()
        await self.vips.listen_again()
        self.sessions.peer_names = {
            pack_address(a): name for name, a in self.network.peers.addresses.items()
        }
        return [
            name
            for name, listing in self.catalog.listings.items()
            if await self._has_moved(listing.roster.service)
        ]

    async def keep_up(self, now: float) -> None:
        """The chores, for each tick."""
        self.catalog.rows.expire_reservations(now)
        await self.network.hops.resolve(now)
        if self._every(0.25, now):
            self.network.hops.question_silent(self._failed, now)
            self.sessions.table.sweep((now - self._swept) / _SWEEP_SECONDS)
            self._swept = now
        lacks_hook = not self.network.hops.interfaces <= self.network.uplinks.attachments.keys()
        if self._every(1, now) or lacks_hook:
            self._show_life()
            self.catalog.bindings.collect(now)
            await self.network.attach()
        if self._every(30, now):
            self.sessions.expire_affinities()
            self._sockets.prune()
            if self.resize_problem:
                await self._install(await self._stage(self.network.settings.max_flows))

    def problems(self) -> dict[str, str]:
        ours = {"maxFlows": self.resize_problem, "socketHooks": self._sockets.problem}
        return self.network.problems(self._reaches) | {
            key: text for key, text in ours.items() if text
        }

    def drops(self) -> dict[str, int]:
        counts = self._maps.drops.read(self._maps.drops.capacity)[1].sum(axis=1).tolist()
        counts[self._maps.constants["DROP_ORPHAN_FRAGMENT"]] += self._fragments.orphans
        return {
            name.removeprefix("DROP_").lower(): counts[number]
            for name, number in self._maps.constants.items()
            if name.startswith("DROP_") and 0 < number < len(counts)
        }

    async def _stage(self, max_flows: int) -> Path | None:
        return await self._pins.stage(max_flows, sockets=bool(self.network.settings.socket_hooks))

    def _table_in(self, directory: Path) -> FlowTable:
        return FlowTable(directory, self.catalog.bindings.array)

    def _show_life(self) -> None:
        self._kernel_settings.daemon_seen = self.sessions.table.clock()

    async def _has_moved(self, service: Service) -> bool:
        former = self._reaches[service.name]
        for backend in service.backends:
            if (await self.network.reach(backend, former[backend.name]))[0] != former[backend.name]:
                return True
        own_vips = self.network.host.own_addresses.intersection(service.vips)
        return own_vips != self._own_vips[service.name]

    async def _install(self, staging: Path | None) -> None:
        """Swap in a new build. While flows are copied to a table of another size, none starts."""
        self.resize_problem = None
        running = self._pins.running_build()
        if staging and running:
            try:
                self._copy_flows(self._table_in(self._pins.path), self._table_in(staging))
            except NoRoomError as error:
                self.resize_problem = str(error)
                shutil.rmtree(staging)
                staging = await self._stage(running.max_flows)
        if staging:
            self._pins.commit(staging)
        self._maps.move_to(self._pins.path / "maps")
        table = self.sessions.table = self._table_in(self._pins.path)
        self._show_life()
        self.network.uplinks.use_programs(self._pins.path / "progs")
        await self.network.attach()
        table.totals.frozen = False
        self._sockets.attach(self.network.settings.socket_hooks)
        self._pins.release_retired()

    def _copy_flows(self, old: FlowTable, new: FlowTable) -> None:
        if old.max_flows == new.max_flows:
            return
        old.totals.frozen = new.totals.frozen = True
        if old.totals.held > new.max_flows or not new.adopt_all(old):
            old.totals.frozen = False
            raise NoRoomError(
                f"{old.totals.flows:,} flows do not fit in {new.max_flows:,}, "
                f"so the table stays at {old.max_flows:,} until they do"
            )
        log.info("moved %d flows to a table of %d", new.totals.flows, new.max_flows)
