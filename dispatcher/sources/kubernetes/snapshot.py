"""The last good state, on disk. A file for each Service, so that one change writes one file."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dispatcher.model.base import Model
from dispatcher.model.errors import HostError, InvalidError
from dispatcher.model.faults import M, validate
from dispatcher.model.service import Service
from dispatcher.sources.kubernetes.membership import Membership
from dispatcher.state import StateFile

_VERSION = 1
_NODE = "node"  # No Service has this name: theirs have a dot.
_PAUSE = 1.0


class Snapshot:
    def __init__(self, directory: Path, wake: Callable[[], None]) -> None:
        self.problem: str | None = None
        self._directory, self._wake = directory, wake
        self._files: dict[str, StateFile] = {}
        self._pending: dict[str, Model | None] = {}
        self._wanted = asyncio.Event()

    def load(self) -> tuple[Membership | None, dict[str, Service]]:
        """No Membership means that no whole state was ever saved. Blocks."""
        names = {path.stem for path in self._directory.glob("[!.]*.json")} - {_NODE}
        services = {name: each for name in sorted(names) if (each := self._read(name, Service))}
        return self._read(_NODE, Membership), services

    def put_service(self, name: str, service: Service | None) -> None:
        self._pending[name] = service
        self._wanted.set()

    def put_membership(self, membership: Membership) -> None:
        self._pending[_NODE] = membership
        self._wanted.set()

    async def run(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            batch, self._pending = self._pending, {}
            problem = await asyncio.to_thread(self._write, batch)
            if batch:
                self._pending = batch | self._pending
                self._wanted.set()
            if problem != self.problem:
                self.problem = problem
                self._wake()
            await asyncio.sleep(_PAUSE)  # Edge nodes have flash that wears.

    def _file(self, name: str) -> StateFile:
        return self._files.get(name) or StateFile(self._directory / f"{name}.json", _VERSION)

    def _read(self, name: str, model: type[M]) -> M | None:
        file, found = self._file(name), None
        if (data := file.load()) is not None:
            try:
                found = validate(model, data)
            except InvalidError as error:
                file.set_aside(f"makes no sense ({error})")
        if file.refused:
            self._files[name] = file
        self.problem = file.problem or self.problem
        return found

    def _write(self, batch: dict[str, Model | None]) -> str | None:
        """Leaves in `batch` what it could not write."""
        problem = None
        # The node's file goes last, and only after all the others: it vouches for them.
        for name in sorted(batch, key=_NODE.__eq__):
            if name == _NODE and problem:
                break
            try:
                if (model := batch[name]) is None:
                    self._file(name).delete()
                else:
                    self._file(name).save(_plain(model))
                del batch[name]
            except HostError as error:
                problem = str(error)
        return problem


def _plain(model: Model) -> dict[str, Any]:
    return model.model_dump(mode="json", exclude_defaults=True)
