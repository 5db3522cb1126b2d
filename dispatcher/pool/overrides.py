"""Overrides hold on every node: the last written wins. Draining the node itself is its own."""

import time
from collections.abc import Iterable
from pathlib import Path

from dispatcher.model.base import Model
from dispatcher.model.errors import HostError, InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.service import Override
from dispatcher.pool.messages import Written
from dispatcher.state import StateFile

_VERSION = 1
_MOST_REMOVALS = 4096


class _Stored(Model):
    draining: bool = False
    written: tuple[Written, ...] = ()


class Register:
    """The REST store has the overrides in force, and this their order. Changes block."""

    def __init__(self, state_dir: Path) -> None:
        self._file = StateFile(state_dir / "pool.json", _VERSION)
        try:
            stored = validate(_Stored, self._file.load() or {})
        except InvalidError as error:
            self._file.set_aside(f"is corrupt ({error})")
            stored = _Stored()
        if self._file.refused:
            raise HostError(self._file.problem)
        self.problem = self._file.problem
        self.draining = stored.draining
        self.written = {(each.service, each.backend): each for each in stored.written}

    def write(self, node: str, service: str, backend: str, override: Override | None) -> Written:
        """The clock follows the wall's, but never falls behind anything that we have seen."""
        clock = max((each.clock + 1 for each in self.written.values()), default=0)
        clock = max(clock, time.time_ns() // 10**6)
        return Written(service=service, backend=backend, clock=clock, node=node, override=override)

    def is_news(self, theirs: Written) -> bool:
        ours = self.written.get((theirs.service, theirs.backend))
        return ours is None or (theirs.clock, theirs.node) > (ours.clock, ours.node)

    def accept(self, news: Iterable[Written]) -> None:
        """A removal is remembered, so that a peer which missed it cannot undo it."""
        written = self.written | {(each.service, each.backend): each for each in news}
        removals = sorted((each.clock, key) for key, each in written.items() if not each.override)
        for _, key in removals[:-_MOST_REMOVALS]:
            del written[key]
        self.written = written
        self._save(self.draining)

    def set_draining(self, is_draining: bool) -> None:
        self._save(is_draining)
        self.draining = is_draining

    def _save(self, is_draining: bool) -> None:
        stored = _Stored(draining=is_draining, written=tuple(self.written.values()))
        self._file.save(stored.model_dump(mode="json"))
