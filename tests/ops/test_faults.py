"""Each of these leaves traffic flowing, and is reported."""

import contextlib
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dispatcher.lab import wait_for

OVERRIDE = "/v1/services/echo/backends/{}/override"


@pytest.fixture
def flowing(site, daemon):
    """Checks that sessions from before the fault go on, and that new ones start."""
    sessions = [site.connect(udp=udp) for udp in (False, True, False, True)]
    backends = [each.who().name for each in sessions]
    for each in sessions:
        each.who()  # a UDP flow of one datagram is no session yet, and lapses in 15 s

    def check():
        assert [each.who().name for each in sessions] == backends
        for udp in False, True:
            with site.connect(udp=udp) as session:
                assert session.echo(b"still here") == b"still here"

    yield check
    check()
    assert daemon.api.get("/healthz").is_success


def reported(daemon, place):
    text = wait_for(lambda: daemon.get("/v1/node")["problems"].get(place), f"{place} as a problem")
    wait_for(lambda: text in daemon.log, "the log to say so")
    assert "\nheadroom_problems 0" not in daemon.api.get("/metrics").text
    return text


def test_a_full_disk(site, daemon, flowing):
    daemon.state_dir.mkdir(exist_ok=True)
    disk = site.lab.directory / "disk"
    disk.mkdir()
    site.lab.run(["mount", "-t", "tmpfs", "-o", "size=256k", "full", disk])
    try:
        filler = disk / "filler"
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(1 << 20))
        # Only now, or the history might get a page of it first, and go on writing there.
        site.lab.run(["mount", "--bind", disk, daemon.state_dir])
        flowing()
        assert "No space left" in reported(daemon, "history")
        refusal = daemon.api.put(OVERRIDE.format("pod-1"), json={"drain": True})
        assert (refusal.status_code, "No space left" in refusal.text) == (503, True)
        assert daemon.backends("echo")["pod-1"]["override"] is None
        daemon.write_config(site.config(site.service(), site.service("new", port=7001)))
        wait_for(lambda: "new" in daemon.get("/v1/service-names"))
        site.connect(source=(site.client.address, 20001)).who()
        wait_for(lambda: ":20001 " in daemon.cli("history").stdout)
        assert "0 MiB free" in daemon.cli("doctor").stdout

        filler.unlink()
        wait_for(lambda: not daemon.get("/v1/node")["problems"], "the problem to pass")
        [log] = (daemon.state_dir / "history").iterdir()
        ports = [json.loads(line)["clientPort"] for line in log.read_text().splitlines()]
        assert ports.count(20001) == 1

        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(1 << 20))
        assert daemon.stop() == 0
        daemon.start()
        flowing()
    finally:
        site.lab.run(["umount", "--lazy", daemon.state_dir, disk])


def test_corrupt_state_files(daemon, flowing):
    daemon.put(OVERRIDE.format("pod-1"), {"weight": 2})
    flowing()
    daemon.stop()
    files = [each for each in daemon.state_dir.rglob("*") if each.is_file()]
    for file in files:
        file.write_bytes(file.read_bytes()[:20] + b"\xff\0" * 20)
    daemon.start()
    flowing()
    for place in "REST state", "learned costs":
        assert "is corrupt" in reported(daemon, place)
    assert all(f"{each.name}.corrupt" in daemon.log for each in files if each.suffix == ".json")
    history = daemon.cli("history")
    assert "began" in history.stdout
    assert "damaged lines were skipped" in history.stderr
    daemon.put(OVERRIDE.format("pod-1"), {"weight": 1})


def test_a_hung_load_source(site, daemon, flowing):
    """The kernel accepts the connection, and nobody ever answers."""
    hung = site.pods[0].socket()
    hung.bind(("", 9100))
    hung.listen(64)
    source = {"prometheus": {"port": 9100, "metric": "busy"}}
    backends = [site.backend(site.pods[0], load=source), *site.backends[1:]]
    daemon.write_config(site.config(site.service(backends=backends)))

    def problems():
        found = daemon.backends("echo")["pod-1"]["loadProblems"]
        return [each for each in found if "no whole reply within" in each]

    [problem] = wait_for(problems, "a timeout")
    flowing()
    assert problem in daemon.cli("explain echo").stdout
    series = 'headroom_backend_load_problems{service="echo",backend="pod-1"} 1'
    assert series in daemon.api.get("/metrics").text
    daemon.put("/v1/services/echo/backends/pod-2/load", {"gpu": 0.25})
    wait_for(lambda: daemon.backends("echo")["pod-2"]["load"].get("gpu") == 0.25)
    daemon.write_config(site.config(site.service()))


def test_a_flood_of_api_calls(site, daemon, flowing):
    request = b"GET /v1/service-names HTTP/1.1\r\nHost: x\r\n\r\n"
    last = b"GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"

    def flood(_):
        with socket.socket(socket.AF_UNIX) as caller:
            caller.connect(str(daemon.socket))
            caller.sendall(request * 250 + last)
            return caller.makefile("rb").read()

    # On a busy machine the daemon would not even reach the rate that it allows.
    os.setpriority(os.PRIO_PROCESS, daemon.process.pid, -15)
    with ThreadPoolExecutor(16) as callers:
        replies = callers.map(flood, range(32))
        for _ in range(5):
            flowing()
            assert daemon.api.get("/healthz").is_success
        replies = list(replies)
    assert all(each.endswith(b"ok\n") for each in replies)
    assert any(b"HTTP/1.1 429" in each for each in replies)
    page = wait_for(lambda: (reply := daemon.api.get("/metrics")).is_success and reply.text)
    assert daemon.log.count("requests a second") in (1, 2, 3)
    assert 'headroom_api_refusals_total{code="429"} 0' not in page


def test_a_stepped_clock(site, daemon, flowing):
    """libfaketime sets the daemon's wall clock alone."""
    offset = daemon.directory / "faketime"
    offset.write_text("+0")
    [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    daemon.env |= {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_CACHE_DURATION": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # or threads spin while they wait for the GIL
        "NO_FAKE_STAT": "1",
    }
    daemon.restart()
    session = site.connect()
    backend = session.who().name
    daemon.put(OVERRIDE.format(backend), {"drain": True, "deadline": "1h"})
    for days, step in (-1, "-86,4"), (2, "+259,2"):
        offset.with_suffix(".new").write_text(f"{days:+}d")
        offset.with_suffix(".new").replace(offset)
        wait_for(lambda step=step: step in reported(daemon, "the clock"))
        flowing()
    daemon.restart()
    time.sleep(1)  # two rounds of deadlines
    assert session.who().name == backend
