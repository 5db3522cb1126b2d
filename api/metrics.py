"""Prometheus metrics. Labels are configured names or fixed words, never what a client sent."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import psutil

from api.gate import Refusals
from api.routes import each_service
from dispatcher.model.status import BackendState, NodeStatus, PeerStatus, ServiceStatus, Traffic
from dispatcher.placement.demand import pool_headroom

if TYPE_CHECKING:
    from dispatcher.admin import Admin

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SPECIAL = re.compile(r'[\\"\n]')
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# The labels and the help, by name. A name that ends in _total is a counter, and each but the
# customary `process_` ones gets the prefix `headroom_`.
FAMILIES = {
    "build_info": ("node version", "The node's name and the release that it runs."),
    "ready": ("", "1 while the configured Services are forwarding."),
    "problems": ("", "Faults that need an operator; `headroom status` lists them."),
    "attached": ("interface mode", "1 if the datapath is attached to the interface."),
    "flows": ("", "Confirmed, open flows."),
    "transient_flows": ("", "Unconfirmed or closed flows, which make way when the table is full."),
    "max_flows": ("", "The size of the flow table."),
    "drops_total": ("reason", "Packets that were dropped or refused."),
    "api_refusals_total": ("code", "Requests turned away for their token or their rate."),
    "unrecorded_events_total": ("", "Events that the history has left out."),
    "draining": ("", "1 while the node is drained."),
    "node_sessions": ("", "Sessions that this node translates, and that would end with it."),
    "vip_owned": ("vip", "1 for each VIP that this node answers ARP or NDP for."),
    "peer_up": ("peer", "1 while the peer's datapath answers probes."),
    "peer_reporting": ("peer", "1 while the peer's reports are fresh."),
    "peer_report_age_seconds": ("peer", "The age of the peer's last report."),
    "service_sessions": ("service", "Active sessions."),
    "service_demand_backends": ("service", "How many of the pool's backends its sessions fill."),
    "service_room_sessions": ("service", "How many more sessions fit in the pool, where known."),
    "service_backends": ("service state", "Backends in each state."),
    "backend_up": ("service backend", "0 while the backend fails its health check."),
    "backend_sessions": ("service backend", "Active sessions."),
    "backend_share_ratio": ("service backend", "The backend's part of the next sessions."),
    "backend_room_sessions": ("service backend", "How many more sessions fit, where known."),
    "backend_load_ratio": ("service backend resource", "The fraction of a resource in use."),
    "backend_load_age_seconds": ("service backend", "The age of the backend's oldest reading."),
    "backend_load_problems": ("service backend", "Load sources that are failing, where any are."),
    "backend_packets_total": ("service backend", "Packets, both ways together."),
    "backend_bytes_total": ("service backend", "Bytes, both ways together."),
    "process_cpu_seconds_total": ("", "The daemon's CPU time."),
    "process_resident_memory_bytes": ("", "The daemon's memory."),
    "process_open_fds": ("", "The daemon's open descriptors."),
    "process_start_time_seconds": ("", "When the daemon started, since the epoch."),
}

Sample = tuple[str, tuple[str, ...], float]
"""A family's name, the values of its labels, and a number."""


class Metrics:
    def __init__(self, daemon: "Admin", refusals: Refusals) -> None:
        self._daemon = daemon
        self._refusals = refusals
        self._scraping: asyncio.Task[bytes] | None = None

    async def scrape(self) -> bytes:
        """Scrapes that overlap share one answer, so a flood of them costs what one does."""
        if self._scraping is None:
            self._scraping = asyncio.create_task(self._render())
            self._scraping.add_done_callback(self._forget)
        return await asyncio.shield(self._scraping)

    def _forget(self, _: object) -> None:
        self._scraping = None

    async def _render(self) -> bytes:
        page = _Page()
        page.add(_of_node(self._daemon.node()))
        page.add(_of_peers(self._daemon.peers()))
        counts = self._refusals.counts.items()
        page.add(("api_refusals_total", (str(status.value),), n) for status, n in counts)
        async for service in each_service(self._daemon):
            page.add(_of_service(service))
        page.add(_of_traffic(self._daemon.traffic()))
        page.add(_of_process())
        return page.text()


class _Page:
    """Prometheus's text format. Its client library is slow, and large, over many backends."""

    def __init__(self) -> None:
        self._families = {}
        for name, (labels, meaning) in FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            full = name if name.startswith("process_") else f"headroom_{name}"
            head = f"# HELP {full} {meaning}\n# TYPE {full} {kind}\n"
            pairs = ",".join(f'{label}="%s"' for label in labels.split())
            series = f"{full}{{{pairs}}}" if pairs else full
            self._families[name] = (f"{series} %r\n", bytearray(head.encode()))

    def add(self, samples: Iterable[Sample]) -> None:
        for name, labels, number in samples:
            form, lines = self._families[name]
            if _SPECIAL.search("".join(labels)):
                labels = tuple(label.translate(_ESCAPES) for label in labels)
            lines += (form % (*labels, float(number))).encode()

    def text(self) -> bytes:
        return b"".join(lines for _, lines in self._families.values())


def _of_node(node: NodeStatus) -> Iterator[Sample]:
    yield "build_info", (node.name, node.version), 1
    yield "ready", (), node.ready
    yield "problems", (), len(node.problems)
    yield "flows", (), node.flows
    yield "transient_flows", (), node.transient_flows
    yield "max_flows", (), node.max_flows
    yield "unrecorded_events_total", (), node.unrecorded
    yield "draining", (), node.draining
    yield "node_sessions", (), node.sessions
    for vip in node.vips:
        yield "vip_owned", (vip,), 1
    for each in node.attachments:
        yield "attached", (each.interface, each.mode), each.mode != "none"
    for reason, number in node.drops.items():
        yield "drops_total", (reason,), number


def _of_peers(peers: Iterable[PeerStatus]) -> Iterator[Sample]:
    for peer in peers:
        if peer.state != "self":
            yield "peer_up", (peer.name,), peer.state != "dead"
            yield "peer_reporting", (peer.name,), peer.state == "alive"
        if peer.report_age is not None:
            yield "peer_report_age_seconds", (peer.name,), peer.report_age


def _of_process() -> Iterator[Sample]:
    process = psutil.Process()
    yield "process_cpu_seconds_total", (), time.process_time()
    yield "process_resident_memory_bytes", (), process.memory_info().rss
    yield "process_open_fds", (), process.num_fds()
    yield "process_start_time_seconds", (), process.create_time()


def _of_traffic(totals: Iterable[Traffic]) -> Iterator[Sample]:
    for each in totals:
        yield "backend_packets_total", (each.service, each.backend), each.packets
        yield "backend_bytes_total", (each.service, each.backend), each.bytes


def _of_service(service: ServiceStatus) -> Iterator[Sample]:
    yield "service_sessions", (service.name,), service.sessions
    headroom = pool_headroom(service)
    if headroom.demand is not None:
        yield "service_demand_backends", (service.name,), headroom.demand
    if headroom.room is not None:
        yield "service_room_sessions", (service.name,), headroom.room
    states = Counter(backend.state for backend in service.backends)
    for state in BackendState:
        yield "service_backends", (service.name, state.value), states[state]
    for backend in service.backends:
        key = (service.name, backend.name)
        yield "backend_up", key, backend.state is not BackendState.DOWN
        yield "backend_sessions", key, backend.sessions
        yield "backend_share_ratio", key, backend.share
        if backend.room is not None:
            yield "backend_room_sessions", key, backend.room
        if backend.load_age is not None:
            yield "backend_load_age_seconds", key, backend.load_age
        if backend.load_problems:
            yield "backend_load_problems", key, len(backend.load_problems)
        for resource, fraction in backend.load.items():
            if resource != "target":
                yield "backend_load_ratio", (*key, resource), fraction
