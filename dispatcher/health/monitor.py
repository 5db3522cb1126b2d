"""Joins probes, passive checks and fencing into one verdict for each row."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from dispatcher.health.active import Check, Prober
from dispatcher.health.fencing import Fencer, Probed
from dispatcher.health.passive import PassiveChecks
from dispatcher.health.target import Target, targets
from dispatcher.model.health import CheckType, Fencing
from dispatcher.model.plan import Counts, Member, Roster
from dispatcher.model.service import Backend, Service

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Row:
    service: str
    backend: Backend
    check: Check | None = None
    note: str = ""
    """What to say when there is no check."""
    flows_are_probes: bool = False
    """Whether an accepted flow proves all that the check would."""


class HealthMonitor:
    """Call only from the event loop. `now` is always on the monotonic clock."""

    def __init__(self) -> None:
        self._fallen: set[int] = set()
        self._rows: dict[int, _Row] = {}
        self._services: dict[str, set[int]] = {}
        self._numbers: dict[str, int] = {}
        self._spare_numbers: list[int] = []
        self._fresh_numbers = count(1)
        self._passing = np.zeros(0, np.bool_)
        self._passive = PassiveChecks()
        self._prober = Prober(on_change=self._publish, is_serving=self._is_serving)
        self._fencer = Fencer(self._probed)

    @property
    def settled(self) -> bool:
        """Whether every target has had its first result."""
        return not self._prober.undecided

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._prober.run())
            tasks.create_task(self._fencer.run())

    def configure(self, fencing: Fencing | None) -> None:
        self._fencer.settings = fencing

    def watch(self, roster: Roster) -> None:
        """Add or replace one Service. What is known of its unchanged targets is kept."""
        service = roster.service
        rows = {member.row for member in roster.members}
        self._grow(max(rows, default=0) + 1)
        if service.name not in self._numbers:
            spare = self._spare_numbers
            self._numbers[service.name] = spare.pop() if spare else next(self._fresh_numbers)

        # Released last, so that a target which only moves to another row keeps its state.
        held = [entry.check for row in rows if (entry := self._rows.get(row))]
        held += [self._vacate(row) for row in self._services.get(service.name, set()) - rows]
        for member, target in targets(roster):
            self._assign(service, member, target)
        self._services[service.name] = rows
        for check in filter(None, held):
            self._prober.release(check)

    def forget(self, service: str) -> None:
        if service in self._services:
            for check in filter(None, map(self._vacate, list(self._services[service]))):
                self._prober.release(check)
            del self._services[service]
            self._spare_numbers.append(self._numbers.pop(service))

    def sample(self, counts: Counts, now: float) -> NDArray[np.bool_]:
        """Take in the kernel's counters, and say which rows are up."""
        size = len(counts.sessions)
        self._grow(size)
        for row in self._passive.observe(counts, now).tolist():
            if check := self._rows[row].check:
                self._prober.hasten(check)
        return self._passing[:size] & self._passive.allowed(size)

    def describe(self, row: int) -> str:
        if (entry := self._rows.get(row)) is None:
            return "not watched"
        ban = self._passive.describe(row)
        if (check := entry.check) is None:
            return ban or entry.note
        if ban and check.up:
            return ban
        target = check.target
        needed = target.check.fall if check.up else target.check.rise
        progress = f" ({check.streak} of {needed})" if check.streak else ""
        return f"{target.type} {target.authority}: {check.finding}{progress}"

    def _grow(self, size: int) -> None:
        if size > len(self._passing):
            self._passing = np.pad(self._passing, (0, 2 * size - len(self._passing)))
            self._passive.grow(2 * size)

    def _vacate(self, row: int) -> Check | None:
        self._fallen.discard(row)
        entry = self._rows.pop(row)
        self._services[entry.service].discard(row)
        self._passing[row] = False
        self._passive.clear(row)
        if entry.check:
            entry.check.rows.discard(row)
        return entry.check

    def _assign(self, service: Service, member: Member, target: Target | str | None) -> None:
        row, backend = member.row, member.backend
        if (old := self._rows.get(row)) is None:
            self._passive.clear(row)
        elif (old.service, old.backend.name, old.backend.addresses) != (
            service.name,
            backend.name,
            backend.addresses,
        ):
            self._vacate(row)
        elif old.check:
            old.check.rows.discard(row)

        settings = service.policy.health_check
        watched = settings.type is not CheckType.NONE
        has_range = any(port.last != port.port for port in service.ports)
        has_one_port = len(service.ports) == 1 and not has_range
        entry = self._rows[row] = _Row(service.name, backend)
        if isinstance(target, Target):
            entry.check = self._prober.subscribe(target, row)
            entry.flows_are_probes = (
                has_one_port
                and target.type == service.ports[0].protocol.value == CheckType.TCP
                and target.port == backend.port_for(service.ports[0])
            )
            # Editing a check must not take a serving backend out until the first new result.
            if entry.check.up is not None:
                self._passing[row] = entry.check.up
        else:
            entry.note = target or ("passive checks only" if watched else "checks are off")
            self._passing[row] = target is None
        self._passive.watch(
            row,
            service=self._numbers[service.name],
            fall=settings.fall if watched else 0,
            one_port=has_one_port,
            sole_witness=not (has_range or entry.check),
        )

    def _publish(self, check: Check) -> None:
        for row in check.rows:
            entry = self._rows[row]
            if self._passing[row] and not check.up:
                self._fallen.add(row)
                log.warning("%s/%s is down: %s", entry.service, entry.backend.name, check.finding)
            elif check.up and not self._passing[row]:
                self._passive.pardon(row)
                if row in self._fallen:
                    self._fallen.remove(row)
                    log.info("%s/%s is up again", entry.service, entry.backend.name)
            self._passing[row] = check.up

    def _is_serving(self, check: Check, now: float) -> bool:
        since = now - check.target.check.interval / 2
        return any(
            self._rows[row].flows_are_probes and self._passive.accepted_since(row, since)
            for row in check.rows
        )

    def _probed(self) -> Iterator[Probed]:
        for entry in self._rows.values():
            if entry.check:
                yield Probed(entry.service, entry.backend, entry.check)
