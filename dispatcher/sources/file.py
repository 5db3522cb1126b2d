"""Services from a YAML or JSON file, followed as it is edited."""

import asyncio
import contextlib
import fcntl
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from dispatcher.model.config import Config, Desired
from dispatcher.model.errors import InvalidError
from dispatcher.model.service import Service
from dispatcher.pacing import next_beat
from dispatcher.sources.document import MAX_BYTES, Document, open_document, stamp

# Polling `stat` follows renames, swapped symlinks and remounts alike, which inotify does not.
_POLL = 0.05
_SETTLE = 0.03
# How long a writer may keep the file open before we say so, and before we read it regardless.
_SLOW_WRITER = 2.0
_STUCK_WRITER = 60.0


class FileSource:
    name = "file"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._services: dict[str, Service] = {}
        self._digests: dict[int, Service] = {}

    def read(self) -> Desired:
        """What the file says now. Blocks."""
        return self._interpret(Document.read(self._path))

    async def follow(self, publish: Callable[[Desired], None]) -> None:
        seen = stamp(self._path)
        first = await self._once_closed(_SLOW_WRITER) or Document.read(self._path)
        good = await asyncio.to_thread(self._interpret, first)
        publish(good)

        def report(problem: str) -> None:
            publish(replace(good, problems={str(self._path): problem}))

        while True:
            await next_beat(_POLL)
            if stamp(self._path) == seen:
                continue
            try:
                seen = await self._settled()
                if not (document := await self._once_closed(_SLOW_WRITER)):
                    report(f"{self._path}: waiting for the program that is writing it to close it")
                    document = await self._once_closed(_STUCK_WRITER) or Document.read(self._path)
                if stamp(self._path) == seen:
                    good = await asyncio.to_thread(self._interpret, document)
                    publish(good)
            except InvalidError as error:
                report(f"{error} (the last good file keeps serving)")

    async def _settled(self) -> tuple[int, ...] | None:
        """Wait out a run of appends, or the gap in which an editor has moved the file aside."""
        while True:
            before = stamp(self._path)
            await asyncio.sleep(_SETTLE)
            if stamp(self._path) == before:
                return before

    async def _once_closed(self, patience: float) -> Document | None:
        """Half a file is often valid YAML, with Services missing: wait for its writer to finish."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with open_document(self._path) as file:
                if not _has_writer(file):
                    content = await asyncio.to_thread(file.read, MAX_BYTES + 1)
                    return Document(str(self._path), content)
            await asyncio.sleep(_POLL)
        return None

    def _interpret(self, document: Document) -> Desired:
        data = document.parse()
        if data is None:
            raise InvalidError(f"{self._path}: is empty; to serve nothing, write `services: []`")
        entries = data.get("services") if isinstance(data, dict) else None
        digests = []
        if isinstance(entries, list):
            # An entry that has not changed is not validated again.
            digests = [hash(repr(entry)) for entry in entries]
            data["services"] = list(map(self._digests.get, digests, entries))
        config = document.validate(Config, data)
        services = [self._same_as_before(service) for service in config.services]
        self._digests = dict(zip(digests, services, strict=False))
        self._services = {service.name: service for service in services}
        return Desired(config.settings, self._services)

    def _same_as_before(self, service: Service) -> Service:
        former = self._services.get(service.name)
        return former if former is service or former == service else service


def _has_writer(file: BinaryIO) -> bool:
    """The kernel grants a read lease only while nobody has the file open for writing."""
    # Where leases are not to be had, we rely on the file having settled.
    with contextlib.suppress(OSError):
        # A writer that arrives during the lease makes the kernel signal us; SIGURG is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
