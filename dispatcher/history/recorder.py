"""Turns the kernel's reports of flows into lines on disk, and reads them back."""

import asyncio
import logging
import socket
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.history.ration import Ration
from dispatcher.history.reasons import Reasons
from dispatcher.history.search import Search, encode
from dispatcher.history.segments import Segments
from dispatcher.model.errors import HostError
from dispatcher.model.history import HistoryPage
from dispatcher.model.pool import ENDINGS
from dispatcher.model.service import Protocol
from dispatcher.model.status import ServiceStatus

log = logging.getLogger(__name__)

_WRITE_SECONDS = 2.0
_MOST_UNWRITTEN = 4 << 20
_NAMES_KEPT = 8192
_UNSEEN = "this happened earlier, while no daemon ran"


class History:
    """Call it only from its event loop. No fault of the disk's goes further than `problem`."""

    def __init__(
        self,
        state_dir: Path,
        *,
        name_of: Callable[[int], str | None],
        status_of: Callable[[str], ServiceStatus],
    ) -> None:
        """`name_of` takes the digest of a Service or of a backend."""
        self._segments, self._ration = Segments(state_dir / "history"), Ration()
        self._name_of, self._reasons = name_of, Reasons(status_of)
        self._names: dict[int, str] = {}
        self._early: list[NDArray[Any]] | None = []
        self._unwritten = bytearray()
        self._disk = asyncio.Lock()
        self.skipped: Counter[str] = Counter()
        """Events that were left out, by Service."""
        self.problem: str | None = None

    def note(self, flows: NDArray[Any]) -> None:
        """Take in flows that have begun or ended, as `SESSION_FLOW`."""
        if self._early is None:
            self._record(flows, is_late=False)
        elif sum(each.nbytes for each in self._early) < _MOST_UNWRITTEN:
            self._early.append(flows)

    async def run(self) -> None:
        """Start it once the Services are known. Until cancelled."""
        early, self._early = self._early or [], None
        while early:
            self._record(early.pop(0), is_late=True)
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            self._ration.refill(_WRITE_SECONDS)
            self._reasons.forget_stale()
            await asyncio.shield(self.save())  # or stopping might write the same lines twice

    async def save(self) -> None:
        async with self._disk:
            if not (lines := bytes(self._unwritten)):
                return
            try:
                await asyncio.to_thread(self._segments.append, lines)
            except OSError as error:
                self.problem = f"cannot write to {self._segments.directory}: {error.strerror}"
            else:
                del self._unwritten[: len(lines)]
                self.problem = None

    async def page(self, search: Search) -> HistoryPage:
        async with self._disk:
            pieces = self._segments.backwards(bytes(self._unwritten), search.cursor)
            try:
                page = await asyncio.to_thread(search.page, pieces)
            except OSError as error:
                raise HostError(f"cannot read {error.filename}: {error.strerror}") from None
        floods = (
            f"events of {service} were left out: {number:,} since the daemon started"
            for service, number in self.skipped.items()
            if search.service in (None, service)
        )
        return page.model_copy(update={"gaps": (*page.gaps, *floods)})

    def _record(self, flows: NDArray[Any], *, is_late: bool) -> None:
        now = datetime.now(UTC)
        for digest in np.unique(flows["service"]).tolist():
            service, theirs = self._name(digest), flows[flows["service"] == digest]
            written = 0
            for flow in self._ration.admit(digest, theirs):
                if len(self._unwritten) < _MOST_UNWRITTEN:
                    self._unwritten += self._line(now, service, flow, is_late)
                    written += 1
            if service and written < len(theirs):
                if service not in self.skipped:
                    log.warning("history cannot keep up with %s, and leaves events out", service)
                self.skipped[service] += len(theirs) - written

    def _line(self, now: datetime, service: str | None, flow: Any, is_late: bool) -> bytes:
        backend, reason = self._name(int(flow["backend"])), _UNSEEN if is_late else None
        if flow["is_open"] and service and backend and not is_late:
            reason = self._reasons.of(service, backend)
        return encode(
            now,
            service=service,
            backend=backend,
            protocol=Protocol.TCP if flow["protocol"] == socket.IPPROTO_TCP else Protocol.UDP,
            client=_address(flow["client"]),
            clientPort=int(flow["client_port"]),
            vip=_address(flow["vip"]),
            port=int(flow["port"]),
            event="began" if flow["is_open"] else ENDINGS[flow["ending"]],
            reason=reason,
        )

    def _name(self, digest: int) -> str | None:
        """Remembered, since a session often ends after its backend has been removed."""
        if name := self._names.pop(digest, None) or self._name_of(digest):
            self._names[digest] = name
            if len(self._names) > _NAMES_KEPT:
                del self._names[next(iter(self._names))]
        return name


def _address(packed: np.void) -> str:
    address = IPv6Address(packed.tobytes())
    return str(address.ipv4_mapped or address)
