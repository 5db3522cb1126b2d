"""Prometheus metrics. Labels are configured names or fixed words, never what a client sent."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from api.gate import Refusals
from api.routes import each_service
from dispatcher.model.status import BackendState, NodeStatus, ServiceStatus

if TYPE_CHECKING:
    from dispatcher.daemon import Daemon

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# By name, after `headroom_`: the labels and the help. A name that ends in _total is a counter.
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
    "service_sessions": ("service", "Active sessions."),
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
}

Sample = tuple[str, tuple[str, ...], float]
"""A family's name, the values of its labels, and a number."""


class Metrics:
    def __init__(self, daemon: "Daemon", refusals: Refusals) -> None:
        self._daemon = daemon
        self._refusals = refusals
        self._scraping: asyncio.Task[bytes] | None = None

    async def scrape(self) -> bytes:
        """Scrapes that overlap share one answer, so a flood of them costs what one does."""
        if self._scraping is None or self._scraping.done():
            self._scraping = asyncio.create_task(self._render())
        return await asyncio.shield(self._scraping)

    async def _render(self) -> bytes:
        samples = _Samples()
        samples.extend(_of_node(self._daemon.node()))
        for status, number in self._refusals.counts.items():
            samples.extend([("api_refusals_total", (str(status.value),), number)])
        async for service in each_service(self._daemon):
            samples.extend(_of_service(service))
        for each in self._daemon.traffic():
            key = (each.service, each.backend)
            samples.extend(
                [
                    ("backend_packets_total", key, each.packets),
                    ("backend_bytes_total", key, each.bytes),
                ]
            )
        return await asyncio.to_thread(generate_latest, samples)


class _Samples(Collector):
    def __init__(self) -> None:
        self._by_family: dict[str, list[Sample]] = defaultdict(list)

    def extend(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self._by_family[sample[0]].append(sample)

    def collect(self) -> Iterator[Metric]:
        yield from PROCESS_COLLECTOR.collect()
        for name, samples in self._by_family.items():
            labels, meaning = FAMILIES[name]
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"headroom_{name}", meaning, labels=labels.split())
            for _, values, number in samples:
                family.add_metric(values, number)
            yield family


def _of_node(node: NodeStatus) -> Iterator[Sample]:
    yield "build_info", (node.name, node.version), 1
    yield "ready", (), node.ready
    yield "problems", (), len(node.problems)
    yield "flows", (), node.flows
    yield "transient_flows", (), node.transient_flows
    yield "max_flows", (), node.max_flows
    for each in node.attachments:
        yield "attached", (each.interface, each.mode), each.mode != "none"
    for reason, number in node.drops.items():
        yield "drops_total", (reason,), number


def _of_service(service: ServiceStatus) -> Iterator[Sample]:
    yield "service_sessions", (service.name,), service.sessions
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
