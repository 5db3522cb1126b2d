"""A LoadMonitor in the tests' event loop, driven as the daemon drives it."""

import asyncio
import time
from contextlib import suppress

from dispatcher.lab import wait_for
from dispatcher.load import LoadMonitor
from dispatcher.model.plan import Delivery, Member, Roster
from dispatcher.model.service import Backend, Service
from tests import loop

ROWS = 8


def roster(*loads, name="app", first=0, delivery=Delivery.LOCAL, address="127.0.0.1", policy=None):
    """A backend for each of `loads`, in consecutive rows."""
    backends = [Backend(name=f"b{i}", address=address, load=load) for i, load in enumerate(loads)]
    service = Service(name=name, vips=["192.0.2.1"], ports=[{"port": 80}], policy=policy or {})
    members = tuple(Member(row, each, delivery) for row, each in enumerate(backends, first))
    return Roster(service, members, {})


class Rig:
    run = staticmethod(loop.run)

    def __init__(self, host=None):
        self.monitor = LoadMonitor(host)
        self._task = self.call(lambda: asyncio.create_task(self.monitor.run()))

    def call(self, function, *arguments):
        async def in_the_loop():
            return function(*arguments)

        return self.run(in_the_loop())

    def watch(self, *loads, **options):
        self.call(self.monitor.watch, roster(*loads, **options))

    def sample(self):
        return self.call(lambda: self.monitor.sample(ROWS, time.monotonic()))

    def until(self, condition, row=0):
        """The first sample in which `condition` holds of the row's known readings."""

        def attempt():
            loads = self.sample()
            with suppress(KeyError):
                return condition(loads.known(row)) and loads

        return self._wait(attempt, row)

    def problem(self, words, row=0):
        """The first sample at which one of the row's problems has these words."""

        def attempt():
            loads = self.sample()
            return any(words in each for each in self.problems(row)) and loads

        return self._wait(attempt, row)

    def problems(self, row=0):
        return self.call(self.monitor.problems, row)

    def _wait(self, attempt, row):
        try:
            return wait_for(attempt, "a reading")
        except Exception as error:
            error.add_note(f"{self.sample().known(row)} {self.problems(row)}")
            raise

    def close(self):
        async def stop():
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task

        self.run(stop())


def write(root, files):
    """Each file appears whole, as the kernel's do."""
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(".draft")).write_text(f"{text}\n")
        draft.replace(path)
