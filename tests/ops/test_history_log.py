"""The history's files: their bounds, their damage, and a flood."""

import asyncio
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from api.cli.history import moment
from dispatcher.history import History, Search, ration, segments
from dispatcher.history.search import encode
from dispatcher.history.segments import Segments
from dispatcher.model.errors import NotFoundError
from dispatcher.model.pool import SESSION_FLOW

START = datetime(2027, 1, 1, tzinfo=UTC)
NAMES = {1: "dns", 2: "cameras", 3: "one"}


def line(number, client="10.0.0.1", second=0):
    fields = {"protocol": "TCP", "vip": "192.0.2.10", "port": 80, "event": "began"}
    return encode(START + timedelta(seconds=second), client=client, clientPort=number, **fields)


def numbers(log, unwritten=b"", **terms):
    """Through every page."""
    found, cursor = [], None
    while True:
        page = Search(cursor=cursor, **terms).page(log.backwards(unwritten, cursor))
        found += [each.client_port for each in page.events]
        if (cursor := page.next) is None:
            return found


@settings(max_examples=60)
@given(
    events=st.lists(st.tuples(st.sampled_from(["10.0.0.1", "10.0.0.11"]), st.integers(0, 9))),
    written=st.integers(0, 30),
    client=st.sampled_from([None, "10.0.0.1"]),
    since=st.integers(0, 5),
    until=st.integers(4, 10),
    limit=st.integers(1, 5),
)
def test_pages_hold_each_matching_event_once(events, written, client, since, until, limit):
    lines = [line(number, *each) for number, each in enumerate(events)]
    with tempfile.TemporaryDirectory() as directory:
        log = Segments(Path(directory))
        for each in lines[:written]:
            log.append(each)
        found = numbers(
            log,
            b"".join(lines[written:]),
            client=client and ip_address(client),
            since=START + timedelta(seconds=since),
            until=START + timedelta(seconds=until),
            limit=limit,
        )
    assert found[::-1] == [
        number
        for number, (who, second) in enumerate(events)
        if client in (None, who) and since <= second < until
    ]


def test_the_oldest_files_make_way(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1000)
    monkeypatch.setattr(segments, "TOTAL_BYTES", 5000)
    newer_format = tmp_path / "000000000000000.v2.jsonl"
    newer_format.write_text("?")
    log = Segments(tmp_path)
    for number in range(200):
        log.append(line(number))
        assert sum(each.stat().st_size for each in tmp_path.glob("*.v1.jsonl")) <= 5000
    found = numbers(log, limit=7)
    assert len(found) > 25
    assert found == list(range(199, 199 - len(found), -1))
    assert newer_format.read_text() == "?"


def test_damage_costs_only_the_lines_that_it_touches(tmp_path):
    log = Segments(tmp_path)
    log.append(line(1) + b"\0\xff\xfe" * 50 + b"\n" + line(2) + line(3)[:40])
    log.append(line(4))
    page = Search().page(log.backwards(b"", None))
    assert [each.client_port for each in page.events] == [4, 2, 1]
    assert page.gaps == ("damaged lines were skipped: 2",)


def flows(service, clients):
    made = np.zeros(len(clients), SESSION_FLOW)
    made["service"], made["backend"], made["is_open"] = service, 3, True
    made["client"] = [IPv6Address(f"::ffff:{each}").packed for each in clients]
    return made


def no_status(service):
    raise NotFoundError(service)


def test_a_flood_hides_no_other_client_or_service_and_is_reported(tmp_path, caplog):
    async def flood():
        history = History(tmp_path, name_of=NAMES.get, status_of=no_status)
        running = asyncio.create_task(history.run())
        await asyncio.sleep(0)
        for _ in range(50):
            history.note(flows(1, ["10.0.0.66"] * 2000))
        history.note(flows(1, ["10.0.0.1"]))
        for first in range(20):
            history.note(flows(1, [f"10.1.{first}.{last}" for last in range(250)]))
        history.note(flows(2, ["10.0.0.1"]))
        await history.save()
        running.cancel()
        return await history.page(Search(client=ip_address("10.0.0.1")))

    page = asyncio.run(flood())
    assert [each.service for each in page.events] == ["cameras", "dns"]
    assert page.gaps == ("events of dns were left out: 95,001 since the daemon started",)
    assert caplog.text.count("cannot keep up with dns") == 1
    stored = b"".join(each.read_bytes() for each in (tmp_path / "history").iterdir())
    assert stored.count(b"\n") == ration.BURST + 1


def test_flooded_services_share_one_rate():
    allowance, flood = ration.Ration(), flows(1, [f"10.0.{n}.{n}" for n in range(250)])
    for _ in range(100):
        for service in range(4):
            allowance.admit(service, flood)
        allowance.refill(60)
    kept = sum(len(allowance.admit(service, flood)) for service in range(4))
    assert kept == 60 * ration.RATE


def test_a_time_of_day_is_the_last_one():
    now = datetime.now().astimezone()
    for hour in range(24):
        then = moment(f"{hour}:00")
        assert timedelta(0) <= now - then + timedelta(seconds=5) <= timedelta(hours=25, seconds=5)
        assert then.hour == hour
