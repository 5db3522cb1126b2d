"""Keeps a meter running for each source that some backend names."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import cast

from dispatcher.load import pushed
from dispatcher.load.catalogue import Catalogue, Wish
from dispatcher.load.feed import Feed, choose_cells
from dispatcher.load.host import Host
from dispatcher.load.lanes import Lane, LocalMeter
from dispatcher.load.meter import Attempt, Meter
from dispatcher.load.node import NodeMeter
from dispatcher.load.reported.network import Network, RemoteMeter
from dispatcher.load.table import NOTHING, Table
from dispatcher.model.load import Gauge, Loads, Report
from dispatcher.model.plan import Roster

HARDWARE_PERIOD = 10.0  # a GPU's driver may be loaded long after boot


@dataclass(slots=True)
class _Backend:
    wish: Wish
    feeds: list[Feed] = field(default_factory=list)
    """In order of precedence."""


class LoadMonitor:
    """Call it from the event loop only. Meters leave their readings in an inbox for `sample`."""

    def __init__(self, host: Host | None = None) -> None:
        host = host or Host()
        self._catalogue = Catalogue(host)
        self._table: Table[Feed] = Table()
        self._rows: dict[str, set[int]] = {}
        self._backends: dict[int, _Backend] = {}
        self._feeds: dict[Hashable, Feed] = {}
        self._pushes: OrderedDict[int, tuple[Feed, float]] = OrderedDict()  # the oldest first
        self._inbox: dict[Meter, Attempt] = {}
        self._lanes: dict[str, Lane] = {}
        self._network = Network(self._inbox.__setitem__)
        self._running = False
        # Every local row points at these cells for good, so that their news costs nothing a row.
        self._node = self._feed_of(NodeMeter(host))
        self._node_cells = [self._node.keep(gauge) for gauge in NodeMeter.promises]

    async def run(self) -> None:
        """Read until cancelled."""
        self._running = True
        try:
            for feed in self._feeds.values():
                self._start(feed.meter)
            while True:
                await asyncio.sleep(HARDWARE_PERIOD)
                if self._catalogue.look_for_hardware():
                    for row in self._backends:
                        self._subscribe(row)
        finally:
            for feed in self._feeds.values():
                self._stop(feed.meter)
            self._running = False
            await self._network.close()

    def watch(self, roster: Roster) -> None:
        """Add or replace one Service."""
        service = roster.service
        before = self._rows.get(service.name, set())
        rows = self._rows[service.name] = {member.row for member in roster.members}
        for member in roster.members:
            wish = Wish.of(service, member)
            backend = self._backends.setdefault(member.row, _Backend(wish))
            if member.row in before and backend.wish == wish:
                continue
            if backend.wish.service != service.name:
                self._rows[backend.wish.service].discard(member.row)
            if backend.wish.who != wish.who:
                self._forget_pushes(member.row)
            backend.wish = wish
            self._subscribe(member.row)
        for row in before - rows:
            self._remove(row)

    def forget(self, service: str) -> None:
        for row in self._rows.pop(service, ()):
            self._remove(row)

    def push(self, row: int, report: Report) -> None:
        now, target = time.monotonic(), self._backends[row].wish.target
        if row in self._pushes:
            feed, _ = self._pushes.pop(row)
        else:
            feed = Feed(pushed.PushedMeter(), self._table)
        self._pushes[row] = feed, now
        feed.rows.add(row)
        if target:
            feed.keep(target.metric)
        if feed.accept(Attempt(pushed.to_reading(report), now, pushed.LASTS), merge=True):
            self._point(row)

    def sample(self, rows: int, now: float) -> Loads:
        """The latest readings. `now` is on the monotonic clock."""
        changed: set[Feed] = set()
        for _ in range(len(self._inbox)):
            meter, attempt = self._inbox.popitem()
            feed = self._feeds.get(meter.identity)
            if feed and feed.meter is meter:
                lead = feed.lead
                if feed.accept(attempt):
                    changed.add(feed)
                if feed.lead is not lead:
                    for row in list(feed.rows):
                        self._subscribe(row)
        for feed, cell in self._table.expired(now):
            feed.expire(cell)
            changed.add(feed)
        for row in {row for feed in changed for row in feed.rows}:
            self._point(row)
        while self._pushes:
            row, (_, latest) = next(iter(self._pushes.items()))
            if now - latest < pushed.FORGOTTEN_AFTER:
                break
            self._forget_pushes(row)
            self._point(row)
        return self._table.gather(rows)

    def problems(self, row: int) -> tuple[str, ...]:
        """Why some of a backend's readings were unknown at the last `sample`."""
        if row not in self._backends:
            return ()
        wish, feeds = self._backends[row].wish, self._feeds_of(row)
        problems = [problem for feed in feeds for problem in feed.problems()]
        if wish.local:
            problems += self._node.problems()
        elif wish.measured:
            problems.append("cgroup, pid and gpu are read only for backends on this node")
        if wish.target and not any(wish.target.metric in feed.known() for feed in feeds):
            problems.append(f"nothing reports the target metric {wish.target.metric}")
        return tuple(problems)

    def _feeds_of(self, row: int) -> list[Feed]:
        feeds = self._backends[row].feeds
        return [self._pushes[row][0], *feeds] if row in self._pushes else feeds

    def _subscribe(self, row: int) -> None:
        backend = self._backends[row]
        feeds = []
        for meter in self._catalogue.meters_for(backend.wish):
            feeds.append(feed := self._feed_of(meter))
            if isinstance(meter, RemoteMeter) and backend.wish.target:
                feed.keep(backend.wish.target.metric)
            if feed.lead:
                feeds.append(self._feed_of(feed.lead))
        self._replace_feeds(row, list(dict.fromkeys(feeds)))
        self._point(row)

    def _replace_feeds(self, row: int, feeds: list[Feed]) -> None:
        backend = self._backends[row]
        for feed in feeds:
            feed.rows.add(row)
        for feed in backend.feeds:
            if feed not in feeds:
                feed.rows.remove(row)
                if not feed.rows:
                    self._stop(feed.meter)
                    self._feeds.pop(feed.meter.identity).close()
        backend.feeds = feeds

    def _point(self, row: int) -> None:
        wish = self._backends[row].wish
        cells = choose_cells(self._feeds_of(row), wish.target.metric if wish.target else None)
        if wish.local:
            cells[Gauge.NODE_CPU], cells[Gauge.NODE_MEMORY] = self._node_cells
        self._table.point(row, cells)

    def _remove(self, row: int) -> None:
        self._forget_pushes(row)
        self._replace_feeds(row, [])
        self._table.point(row, NOTHING)
        del self._backends[row]

    def _forget_pushes(self, row: int) -> None:
        if row in self._pushes:
            self._pushes.pop(row)[0].close()

    def _feed_of(self, meter: Meter) -> Feed:
        if (identity := meter.identity) not in self._feeds:
            self._feeds[identity] = Feed(meter, self._table)
            if self._running:
                self._start(meter)
        return self._feeds[identity]

    def _start(self, meter: Meter) -> None:
        if isinstance(meter, RemoteMeter):
            self._network.add(meter)
            return
        local = cast(LocalMeter, meter)
        if local.lane not in self._lanes:
            self._lanes[local.lane] = Lane(local.lane, self._inbox.__setitem__)
        self._lanes[local.lane].add(local)

    def _stop(self, meter: Meter) -> None:
        if not self._running:
            return
        if isinstance(meter, RemoteMeter):
            self._network.remove(meter)
        else:
            local = cast(LocalMeter, meter)
            self._lanes[local.lane].remove(local)
