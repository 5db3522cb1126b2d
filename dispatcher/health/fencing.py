"""Runs the node's command or webhook for a backend that stays down."""

import asyncio
import logging
import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from subprocess import DEVNULL
from typing import NamedTuple

from dispatcher.health.active import Check
from dispatcher.model.errors import HeadroomError
from dispatcher.model.health import Fencing
from dispatcher.model.service import Backend

log = logging.getLogger(__name__)

Outage = tuple[Check, float | None]


class Probed(NamedTuple):
    service: str
    backend: Backend
    check: Check

    @property
    def outage(self) -> Outage:
        return self.check, self.check.fell_at


class Fencer:
    def __init__(self, census: Callable[[], Iterable[Probed]]) -> None:
        self.settings: Fencing | None = None
        self._census = census
        self._since: dict[Outage, float] = {}
        """When each outage's wait began; infinity once it has been fenced."""
        self._finished_at = -math.inf

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(self.settings.after / 4, 5) if self.settings else 1)
            if (settings := self.settings) and (victim := self._choose(settings.after)):
                await self._fence(victim, settings)

    def _choose(self, after: float) -> Probed | None:
        now = time.monotonic()
        everyone = list(self._census())
        down = [each for each in everyone if not each.check.up]
        self._since = {
            each.outage: self._since.get(each.outage, fell_at)
            for each in down
            # One that was never up may be starting, or have a wrong check.
            if (fell_at := each.check.fell_at) is not None
        }
        candidates = [each for each in down if self._since.get(each.outage, math.inf) < math.inf]

        # When most look down, the fault is likelier elsewhere. Their wait starts once it clears.
        most = 2 * len({each.check for each in down}) > len({each.check for each in everyone})
        sizes = Counter(each.service for each in everyone)
        losses = Counter(each.service for each in down)
        for each in candidates:
            if most or 2 * losses[each.service] > sizes[each.service] or each.backend.drain:
                self._since[each.outage] = now

        overdue = [
            each
            for each in candidates
            if now - max(self._since[each.outage], self._finished_at) >= after
            and not each.check.streak
        ]
        return min(overdue, key=lambda each: self._since[each.outage], default=None)

    async def _fence(self, victim: Probed, settings: Fencing) -> None:
        check = victim.check
        facts = {
            "service": victim.service,
            "backend": victim.backend.name,
            "address": check.target.host,
            "reason": check.finding,
        }
        name = f"{victim.service}/{victim.backend.name}"
        log.warning("fencing %s: %s", name, check.finding)
        self._since[victim.outage] = time.monotonic()
        try:
            async with asyncio.timeout(settings.timeout):
                if settings.webhook:
                    await _post(str(settings.webhook), facts)
                else:
                    await _execute(settings.command, facts)
        except (HeadroomError, OSError, ValueError) as error:
            log.error("could not fence %s: %s", name, str(error) or "timed out")
        else:
            self._since[victim.outage] = math.inf
        self._finished_at = time.monotonic()


async def _execute(command: tuple[str, ...], facts: dict[str, str]) -> None:
    environment = os.environ | {f"FENCE_{key.upper()}": value for key, value in facts.items()}
    process = await asyncio.create_subprocess_exec(
        *command,
        env=environment,
        stdin=DEVNULL,
        stdout=DEVNULL,
        stderr=DEVNULL,
        start_new_session=True,
    )
    try:
        if status := await process.wait():
            raise HeadroomError(f"the command exited with status {status}")
    finally:
        if process.returncode is None:
            # Its children too, or the next fencing could overlap this one.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


async def _post(url: str, facts: dict[str, str]) -> None:
    import aiohttp

    try:
        async with aiohttp.request("POST", url, json=facts, allow_redirects=False) as response:
            if not 200 <= response.status < 300:
                raise HeadroomError(f"the webhook answered {response.status}")
    except aiohttp.ClientError as error:
        # The error's text may hold the URL, and the URL a token.
        raise HeadroomError(f"the webhook failed: {type(error).__name__}") from None
