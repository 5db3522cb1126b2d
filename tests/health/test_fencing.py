import asyncio
import sys

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.health import Fencing
from tests.health.harness import QUICK, Listener, monitoring, roster, until, up

AFTER = 0.3
SCRIPT = """
import os, sys, time
def note(*words):
    with open(sys.argv[1], "a") as journal:
        print(*words, file=journal)
note(*(os.environ["FENCE_" + key] for key in ("SERVICE", "BACKEND", "ADDRESS")), *sys.argv[2:])
time.sleep(0.2)
note("done")
"""


@pytest.fixture
def journal(tmp_path):
    (path := tmp_path / "journal").touch()
    return path


@pytest.fixture
def fencing(journal):
    return Fencing(command=(sys.executable, "-c", SCRIPT, str(journal), "$HOME"), after=AFTER)


def service(size, **options):
    servers = [Listener() for _ in range(size)]
    return servers, roster([server.port for server in servers], QUICK, **options)


async def test_each_outage_is_fenced_once_and_one_at_a_time(fencing, journal):
    servers, web_service = service(5)
    async with monitoring(web_service, fencing=fencing) as monitor:
        servers[0].close()
        servers[1].close()
        await until(lambda: journal.read_text().count("done") == 2)
        await asyncio.sleep(3 * AFTER)
        lines = journal.read_text().splitlines()
        assert sorted(lines[::2]) == ["web b0 127.0.0.1 $HOME", "web b1 127.0.0.1 $HOME"]
        assert lines[1::2] == ["done", "done"]

        servers[0].open()
        await until(lambda: up(monitor)[0])
        servers[0].close()
        await until(lambda: journal.read_text().count("b0") == 2)


@pytest.mark.parametrize("scope", ["service", "node"])
async def test_nothing_is_fenced_while_most_look_down(scope, fencing, journal):
    ours, first = service(3)
    theirs, second = service(6, name="other", first_row=3)
    victim, *rest = ours[:2] if scope == "service" else [ours[0], *theirs]
    async with monitoring(first, second, fencing=fencing):
        for server in (victim, *rest):
            server.close()
        await asyncio.sleep(4 * AFTER)
        assert journal.read_text() == ""
        for server in rest:
            server.open()
        await until(lambda: "done" in journal.read_text())
        assert journal.read_text().startswith("web b0")


async def test_a_backend_that_is_draining_or_was_never_up_is_spared(fencing, journal):
    starting, first = service(3)
    draining, second = service(3, name="other", first_row=3, drain=True)
    starting[0].close()
    async with monitoring(first, second, fencing=fencing) as monitor:
        draining[0].close()
        await until(lambda: up(monitor, 6).count(False) == 2)
        await asyncio.sleep(3 * AFTER)
    assert journal.read_text() == ""


async def test_a_failed_webhook_is_tried_again_and_its_url_stays_secret(caplog):
    calls = []

    async def handle(request):
        calls.append((request.path, await request.json()))
        return web.Response(status=307 if len(calls) == 1 else 204, headers={"Location": "/moved"})

    servers, web_service = service(3)
    async with RawTestServer(handle) as hook:
        fencing = Fencing(webhook=str(hook.make_url("/s3cret")), after=AFTER)
        async with monitoring(web_service, fencing=fencing):
            servers[2].close()
            await until(lambda: len(calls) == 2)
    facts = {"service": "web", "backend": "b2", "address": "127.0.0.1"}
    assert calls == [("/s3cret", facts | {"reason": "connection refused"})] * 2
    assert "the webhook answered 307" in caplog.text
    assert "s3cret" not in caplog.text + repr(fencing)


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        (("sleep", "30"), 0.1, "timed out"),
        (("false",), 20, "status 1"),
        (("/absent/fence",), 20, "No such file"),
    ],
)
async def test_a_bad_command_is_reported_and_not_left_running(command, timeout, cause, caplog):
    servers, web_service = service(3)
    before = set(psutil.Process().children())
    async with monitoring(
        web_service, fencing=Fencing(command=command, after=AFTER, timeout=timeout)
    ):
        servers[0].close()
        await until(lambda: "could not fence web/b0" in caplog.text)
        assert cause in caplog.text
        assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("settings", [{}, {"command": ["true"], "webhook": "http://fence.test/"}])
def test_exactly_one_action_is_needed(settings):
    with pytest.raises(InvalidError, match="either command or webhook"):
        validate(Fencing, settings)
