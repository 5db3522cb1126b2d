"""The life of `headroom run`: the daemon and its API in one event loop, until a signal."""

import asyncio
import importlib
import logging
import signal
from collections.abc import Coroutine

from api.listeners import Listeners
from dispatcher.admin import Admin
from dispatcher.daemon import Daemon

log = logging.getLogger(__name__)


async def run(daemon: Daemon, listeners: Listeners) -> None:
    await _until_first_ends(daemon.run(), _serve(daemon, listeners), _signalled())


async def _serve(daemon: Daemon, listeners: Listeners) -> None:
    # FastAPI takes half a second to import. Meanwhile the daemon starts the compiler.
    server = await asyncio.to_thread(importlib.import_module, "api.server")
    await server.serve(Admin(daemon), listeners)


async def _signalled() -> None:
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    # Habit sends SIGHUP to reload, and must not kill us. The file is followed anyway.
    loop.add_signal_handler(signal.SIGHUP, lambda: None)
    await stop.wait()
    log.info("stopping; traffic flows on until `headroom detach`")


async def _until_first_ends(*jobs: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    await asyncio.wait(tasks)
    for task in (*done, *others):
        if not task.cancelled():
            task.result()
