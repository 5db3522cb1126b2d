"""What was written over REST, kept in the state directory so that it survives a reboot."""

import functools
import hashlib
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from dispatcher.model.base import Model, Name
from dispatcher.model.errors import HostError, InvalidError, NotFoundError
from dispatcher.model.faults import validate
from dispatcher.model.service import Override, Service
from dispatcher.state import StateFile

_VERSION = 1


class _Entry(Model):
    override: Override
    ends: float | None = None
    """When the override's deadline passes, on the wall clock."""

    @functools.cached_property
    def due(self) -> float:
        """The same on the monotonic clock. A node may boot with its wall clock years behind."""
        left = min((self.ends or 0) - time.time(), self.override.deadline or 0)
        return time.monotonic() + left


class _Record(Model):
    """All that REST has said of one Service. Each has a file, so a write costs only its own."""

    name: Name
    service: Service | None = None
    overrides: dict[Name, _Entry] = {}


class RestStore:
    """Writes block, and persist before they show. They replace the mappings rather than change
    them, so the event loop may read while a thread writes.
    """

    def __init__(self, state_dir: Path) -> None:
        self.services: Mapping[str, Service] = {}
        self.overrides: Mapping[tuple[str, str], Override] = {}
        self.deadlines: Mapping[tuple[str, str], float] = {}
        """On the monotonic clock, so that setting the wall's ends no session early."""
        self.problem: str | None = None
        self._directory = state_dir / "rest"
        self._lock = threading.Lock()
        self._records: dict[str, _Record] = {}
        for path in sorted(self._directory.glob("*.json")):
            if record := self._load(StateFile(path, _VERSION)):
                self._records[record.name] = record
        self._show()

    def put_service(self, service: Service) -> None:
        with self._lock:
            self._store(self._record(service.name).model_copy(update={"service": service}))

    def delete_service(self, name: str) -> None:
        """Forget the Service, and its overrides with it."""
        with self._lock:
            if name not in self.services:
                raise NotFoundError(f"no Service named {name} was written over REST")
            self._store(_Record(name=name))

    def set_override(self, service: str, backend: str, override: Override | None) -> None:
        with self._lock:
            record = self._record(service)
            entries = {name: each for name, each in record.overrides.items() if name != backend}
            if override is not None:
                ends = None if override.deadline is None else time.time() + override.deadline
                entries[backend] = _Entry(override=override, ends=ends)
            if entries != record.overrides:
                self._store(record.model_copy(update={"overrides": entries}))

    def restamp_deadlines(self) -> None:
        """After the wall clock has been set, so that the next start finds the same time left."""
        with self._lock:
            for (service, backend), due in self.deadlines.items():
                record, ends = self._records[service], time.time() + due - time.monotonic()
                entry = _Entry(override=record.overrides[backend].override, ends=ends)
                self._store(
                    record.model_copy(update={"overrides": record.overrides | {backend: entry}})
                )

    def _record(self, name: str) -> _Record:
        return self._records.get(name) or _Record(name=name)

    def _load(self, file: StateFile) -> _Record | None:
        data = file.load()
        if file.refused:
            # To start without a sound Service would end its sessions; not to start ends none.
            raise HostError(file.problem)
        try:
            return None if data is None else validate(_Record, data)
        except InvalidError as error:
            file.set_aside(f"is corrupt ({error})")
            return None
        finally:
            self.problem = self.problem or file.problem

    def _store(self, record: _Record) -> None:
        # A name may be as long as a file's name can be, so the digest tells long ones apart.
        digest = hashlib.sha256(record.name.encode()).hexdigest()[:16]
        file = StateFile(self._directory / f"{record.name[:128]}-{digest}.json", _VERSION)
        if record.service or record.overrides:
            file.save(record.model_dump(mode="json", exclude_unset=True))
            self._records[record.name] = record
        else:
            file.delete()
            del self._records[record.name]
        self._show()

    def _show(self) -> None:
        records = self._records.values()
        entries = {(r.name, name): each for r in records for name, each in r.overrides.items()}
        self.services = {record.name: record.service for record in records if record.service}
        self.overrides = {key: entry.override for key, entry in entries.items()}
        timed = {key: each for key, each in entries.items() if each.ends is not None}
        self.deadlines = {key: each.due for key, each in timed.items()}
