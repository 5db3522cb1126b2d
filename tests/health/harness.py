"""Rosters, counters and a running monitor for the health tests."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import fields

import numpy as np

from dispatcher.health import HealthMonitor
from dispatcher.model.plan import Counts, Delivery, Member, Roster
from dispatcher.model.service import Backend, Service

QUICK = {"interval": 0.1, "timeout": 5}


def roster(numbers, check=None, *, name="web", first_row=0, host="127.0.0.1", ports=None, **extra):
    """A Service with one backend on `host` for each port number."""
    service = Service.model_validate(
        {
            "name": name,
            "vips": ["2001:db8::10" if ":" in host else "192.0.2.10"],
            "ports": ports or [{"port": 80, "targetPort": "main"}],
            "policy": {"healthCheck": check or {}},
        }
    )
    backends = tuple(
        Backend(name=f"b{index}", address=host, ports={"main": number}, **extra)
        for index, number in enumerate(numbers)
    )
    # Added afterwards, because a real Service may not have loopback backends.
    service = service.model_copy(update={"backends": backends})
    members = tuple(
        Member(row, backend, Delivery.LOCAL)
        for row, backend in enumerate(service.backends, first_row)
    )
    return Roster(service, members, {0: tuple(member.row for member in members)})


def no_traffic(size):
    return Counts(*(np.zeros(size, np.int64) for _ in fields(Counts)))


def up(monitor, size=1):
    return monitor.sample(no_traffic(size), time.monotonic()).tolist()


def bound(host="127.0.0.1", port=0):
    """A port of our own that refuses connections until it is told to listen."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind((host, port))
    return sock


class Listener:
    """A TCP port that can be opened and closed, and stays ours meanwhile."""

    def __init__(self, host="127.0.0.1"):
        self._claim = bound(host)
        self.host, self.port = host, self._claim.getsockname()[1]
        self.open()

    def open(self):
        self.sock = bound(self.host, self.port)
        self.sock.listen()

    def close(self):
        self.sock.close()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def monitoring(*rosters, fencing=None):
    monitor = HealthMonitor()
    monitor.configure(fencing)
    for each in rosters:
        monitor.watch(each)
    task = asyncio.create_task(monitor.run())
    try:
        await until(lambda: monitor.settled)
        yield monitor
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def verdict(port, check, **options):
    """Whether one backend passes its first check, and what the check found."""
    async with monitoring(roster([port], QUICK | check, **options)) as monitor:
        return up(monitor)[0], monitor.describe(0).split(": ", 1)[1]
