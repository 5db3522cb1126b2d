"""`headroom history`, against real sessions."""

import json
import socket
import struct
from datetime import UTC, datetime

import pytest

from dispatcher.lab import VIP, VIP6, wait_for


def camera(site, number):
    address = f"198.18.0.{number}"
    site.client.ip(f"addr add {address}/32 dev eth0")
    return address


def events(daemon, client, count):
    """Oldest first, once there are so many."""

    def found():
        page = daemon.api.get("/v1/history", params={"client": client}).json()
        return page["events"][::-1] if len(page["events"]) >= count else None

    return wait_for(found, f"{count} events of {client}")


def test_it_says_where_a_session_went_and_why(site, daemon):
    # The host, since a busy machine's own load would count against a pod.
    for name, cpu in {"pod-1": 0.99, "pod-2": 0.99, "host-1": 0.2}.items():
        daemon.put(f"/v1/services/echo/backends/{name}/load", {"cpu": cpu})
    wait_for(lambda: daemon.backends("echo")["host-1"]["load"])  # so the pods' are in too
    client, before = camera(site, 200), datetime.now(UTC).replace(microsecond=0)
    with site.connect(source=(client, 40000)) as session:
        assert session.who().name == "host-1"
        events(daemon, client, 1)
    daemon.put("/v1/services/echo/backends/host-1/load", {"cpu": 0.7})
    site.connect().who()

    began, ended = events(daemon, client, 2)
    assert before <= datetime.fromisoformat(began["time"]) <= datetime.now(UTC)
    flow = {"service": "echo", "backend": "host-1", "protocol": "TCP", "vip": VIP, "port": 7000}
    assert (flow | {"clientPort": 40000, "event": "began"}).items() <= began.items()
    assert (flow | {"clientPort": 40000, "event": "closed"}).items() <= ended.items()
    assert "share 100%" in began["reason"]
    assert "cpu is at 20%" in began["reason"]

    header, first, second = daemon.cli(f"history --client {client}").stdout.splitlines()
    assert header.split() == ["TIME", "CLIENT", "SERVICE", "PORT", "BACKEND", "EVENT"]
    assert first.split()[2:7] == [f"{client}:40000", "echo", "7000/TCP", "host-1", "began:"]
    assert second.endswith("closed")


def test_it_says_how_sessions_ended(site, daemon):
    client = camera(site, 201)
    with site.connect(source=(client, 0)) as session:
        session.who()
        session.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    site.connect(source=(client, 0)).who()
    daemon.request("POST", "/v1/services/echo/evictions", {"client": client})
    endings = [each["event"] for each in events(daemon, client, 4)]
    assert endings == ["began", "reset by the client", "began", "evicted"]


def test_udp_over_ipv6_is_found_however_the_address_is_spelled(site, daemon):
    session = site.connect(VIP6, udp=True)
    session.who()
    backend = session.who().name
    [began] = events(daemon, "FD00:18:0::2", 1)
    assert (began["backend"], began["protocol"], began["vip"]) == (backend, "UDP", VIP6)


def test_a_removed_backend_keeps_its_name(site, daemon):
    client = camera(site, 202)
    daemon.put("/v1/services/brief", site.service("brief", vips=["192.0.2.11"]))
    with site.connect("192.0.2.11", source=(client, 0)) as session:
        backend = session.who().name
        events(daemon, client, 1)
        daemon.request("DELETE", "/v1/services/brief")
    ended = events(daemon, client, 2)[1]
    assert (ended["service"], ended["backend"]) == ("brief", backend)


def test_it_outlives_the_daemon_and_notes_what_happened_meanwhile(site, daemon):
    client = camera(site, 203)
    first = site.connect(source=(client, 0)).who().name
    events(daemon, client, 1)
    daemon.stop()
    second = site.connect(source=(client, 0)).who().name
    daemon.start()
    seen, unseen = events(daemon, client, 2)
    assert (seen["backend"], unseen["backend"]) == (first, second)
    assert "no daemon ran" in unseen["reason"]
    assert "no daemon ran" not in seen["reason"]


def test_the_command_takes_times_and_a_limit(site, daemon):
    client = camera(site, 204)
    for number in range(1, 4):
        site.connect(source=(client, 41000 + number)).who()
        stored = events(daemon, client, number)

    def ports(options):
        listed = json.loads(daemon.cli(f"history echo --json --client {client} {options}").stdout)
        return [each["clientPort"] for each in listed]

    assert ports("--limit 2") == [41002, 41003]
    assert ports(f"--since {stored[1]['time']} --until {stored[2]['time']}") == [41002]
    wrong = daemon.cli("history --until teatime", check=False)
    assert (wrong.returncode, "such as 03:00" in wrong.stderr) == (2, True)


@pytest.mark.parametrize("query", ["client=camera", "until=0001-01-01T00:00%2B12:00", "limit=0"])
def test_a_wrong_query_is_refused(daemon, query):
    assert daemon.api.get(f"/v1/history?{query}").status_code == 422
