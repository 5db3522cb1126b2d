"""What an operator can ask of a daemon."""

import asyncio
import time
from importlib.metadata import version

from dispatcher.daemon import Daemon
from dispatcher.history import Search
from dispatcher.model.errors import ConflictError, HostError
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
from dispatcher.pool.messages import Eviction
from dispatcher.registry import Registry

_STALLED_AFTER = 10.0


class Admin:
    """Call it only from the daemon's event loop."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._version = version("headroom-lb")

    @property
    def ready(self) -> bool:
        return self._daemon.is_live and self._daemon.datapath.network.has_uplink

    @property
    def healthy(self) -> bool:
        return (
            not self._daemon.is_live
            or time.monotonic() - self._daemon.steering.ticked_at < _STALLED_AFTER
        )

    def node(self) -> NodeStatus:
        self._require_live()
        table = self._daemon.datapath.sessions.table
        flows, held = table.totals.flows, table.totals.held
        return NodeStatus(
            name=self._daemon.datapath.network.settings.node,
            version=self._version,
            ready=self.ready,
            attachments=tuple(self._daemon.datapath.network.uplinks.attachments.values()),
            draining=self._daemon.pool.register.draining,
            sessions=self._daemon.datapath.catalog.rows.sessions_held(),
            vips=self._daemon.pool.vips,
            flows=held,
            transient_flows=max(0, flows - held),
            max_flows=table.max_flows,
            drops=self._daemon.datapath.drops(),
            unrecorded=self._daemon.history.skipped.total(),
            problems=self._daemon.problems(),
        )

    def peers(self) -> list[PeerStatus]:
        self._require_live()
        return self._daemon.pool.peers()

    def service_names(self) -> list[str]:
        return sorted(self._require_live().served)

    def service(self, name: str) -> ServiceStatus:
        self._require_live()
        return self._daemon.describe(name)

    def traffic(self) -> list[Traffic]:
        self._require_live()
        totals = self._daemon.datapath.catalog.rows.traffic().sum(axis=1).tolist()
        return [
            Traffic(
                service=name,
                backend=each.backend.name,
                packets=totals[row][0],
                bytes=totals[row][1],
            )
            for row, (name, each) in self._daemon.datapath.catalog.owners.items()
        ]

    def flows(
        self, *, service: str | None, client: Address | None, cursor: int, limit: int
    ) -> FlowPage:
        registry = self._require_live()
        if service:
            registry.roster(service)
        return self._daemon.datapath.sessions.page(
            service=service, client=client, cursor=cursor, limit=limit
        )

    async def history(self, search: Search) -> HistoryPage:
        return await self._daemon.history.page(search)

    async def put_service(self, service: Service) -> None:
        registry = self._require_live()
        self._require_own(service.name)
        async with self._daemon.changing:
            try:
                await registry.serve(self._daemon.merger.override(service))
                await asyncio.to_thread(self._daemon.rest.put_service, service)
            finally:
                await self._daemon.reconcile()

    async def delete_service(self, name: str) -> None:
        self._require_live()
        if name not in self._daemon.rest.services:
            self._require_own(name)
        async with self._daemon.changing:
            await asyncio.to_thread(self._daemon.rest.delete_service, name)
            await self._daemon.reconcile()

    def push_load(self, service: str, backend: str, report: Report) -> None:
        self._daemon.steering.push(self._require_live().member(service, backend), report)

    async def set_override(self, service: str, backend: str, override: Override | None) -> None:
        registry = self._require_live()
        if override or (service, backend) not in self._daemon.rest.overrides:
            registry.member(service, backend)
        written = self._daemon.pool.register.write(
            self._daemon.desired.settings.node, service, backend, override
        )
        await self._daemon.take_overrides([written])

    async def drain_node(self, is_draining: bool) -> None:
        self._require_live()
        async with self._daemon.changing:
            await asyncio.to_thread(self._daemon.pool.register.set_draining, is_draining)
        self._daemon.steering.tick(time.monotonic())

    def place(self, service: str, *, client: Address | None, port: int | None) -> Placement:
        self._require_live().roster(service)
        return self._daemon.datapath.sessions.place(
            service, client=client, port=port, now=time.monotonic()
        )

    def evict(self, service: str, *, client: Address) -> int:
        """Returns the flows that were ended, on every node."""
        self._require_live().roster(service)
        self._daemon.pool.tell(Eviction(service=service, client=client))
        return self._daemon.datapath.sessions.evict_client(service, client)

    def _require_live(self) -> Registry:
        if not self._daemon.is_live:
            raise HostError("the daemon is still starting")
        return self._daemon.registry

    def _require_own(self, name: str) -> None:
        if name in self._daemon.desired.services:
            raise ConflictError(
                f"Service {name} comes from the {self._daemon.source.name}: change it there"
            )
