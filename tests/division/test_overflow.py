"""Sessions between two real sites."""

import contextlib
import signal
import time

import pytest
import yaml

from dispatcher.lab import VIP, wait_for
from dispatcher.lab.audience import Viewer, Visit
from dispatcher.lab.farm import Worker
from dispatcher.lab.site import PORT
from dispatcher.model.config import Config
from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from tests.api.rig import client
from tests.division.manual import example
from tests.division.sites import API_PORT, TOKEN, TwoSites

UNCHECKED = {"healthCheck": {"type": "None"}}


@pytest.fixture(scope="module")
def shared_sites(module_lab):
    sites = TwoSites(module_lab)
    sites.serve_echo()
    return sites.start()


@pytest.fixture
def sites(shared_sites):
    yield shared_sites
    for side in (shared_sites.east, shared_sites.west):
        side.await_sessions(**dict.fromkeys(side.backends(), 0))
        side.daemon.api.delete("/v1/services/echo")
        assert "Traceback" not in side.daemon.log


@pytest.fixture
def call(sites):
    """Opens sessions at a side, and gives them by the site that answers."""

    def open_sessions(side, count, **options):
        found = {"east": [], "west": []}
        for _ in range(count):
            session = stack.enter_context(side.connect(**options))
            found["west" if session.who().name.startswith("west") else "east"].append(session)
        return found

    with contextlib.ExitStack() as stack:
        yield open_sessions


def counted(found):
    return len(found["east"]), len(found["west"])


@pytest.mark.parametrize(("algorithm", "version"), [("Balance", 4), ("Hash", 6)])
def test_a_burst_spills_at_the_session_that_finds_the_pool_full(sites, call, algorithm, version):
    east = sites.east
    sites.join(east={"maxSessions": 3, "algorithm": algorithm}, west={"maxSessions": 50})
    home = call(east, 6, version=version)["east"]
    assert len(home) == 6
    spilled = call(east, 10, version=version)["west"]
    assert len(spilled) == 10
    wait_for(lambda: east.backends()["west"]["share"] == 1)

    home[0].close()
    wait_for(lambda: east.daemon.get("/v1/services/echo/headroom")["room"] == 1)
    metrics = east.daemon.api.get("/metrics").text
    assert 'headroom_service_demand_backends{service="echo"} 1.667\n' in metrics
    assert counted(call(east, 1, version=version)) == (1, 0)
    assert all(each.who().name.startswith("west") for each in spilled)


def test_sessions_spill_when_their_own_load_fills_the_pool_and_then_come_home(sites):
    east, west = sites.east, sites.west
    workers = {side: [Worker(each, cores=0.06) for each in side.servers] for side in (east, west)}
    for side in (west, east):
        sites.serve(side, target=PORT)
    viewers = []

    def watch(seconds):
        """Each server reports the use of its own cgroup."""
        for _ in range(round(seconds / 0.2)):
            time.sleep(0.2)
            for side in workers:
                for worker in workers[side]:
                    path = f"/v1/services/echo/backends/{worker.name}/load"
                    side.daemon.put(path, {"cpu": worker.measure_usage()})
            for viewer in viewers:
                viewer.count_frames()

    def lands_away():
        viewers.append(viewer := Viewer(east.client.socket(), VIP, Visit(0, 0, cores=0.012)))
        wait_for(lambda: watch(0.6) or viewer.backend)
        return viewer.backend.startswith("west")

    watch(1)
    east.await_state("west", "ready")
    wait_for(lands_away, "a session to spill")
    *home, spilled = viewers
    assert 5 <= len(home) <= 11  # Eight fit under the limit, and ten fill every core.

    for viewer in home:
        viewer.leave()
        viewers.remove(viewer)
    wait_for(lambda: watch(0.2) or east.backends()["west"]["share"] == 0)
    assert not lands_away()
    assert not spilled.broken
    for viewer in viewers:
        viewer.leave()


def test_two_full_sites_keep_their_own_sessions(sites, call):
    east, west = sites.east, sites.west
    sites.join(east={"maxSessions": 1}, west={"maxSessions": 2})
    assert counted(call(east, 2)) == (2, 0)
    for room in (4, 3, 2, 1):  # A report that crosses a burst errs low, until the next.
        wait_for(lambda room=room: east.backends()["west"]["room"] == room)
        assert counted(call(east, 1)) == (0, 1)
    east.await_state("west", "full")
    west.await_state("east", "full")
    for side in (east, west):
        with pytest.raises(ConnectionRefusedError):
            side.connect()
    assert west.backends()["east"]["sessions"] == 0


def test_a_session_is_never_sent_back_whatever_the_reports_say(sites, call):
    """Each asks after the other's spare Service, and so is told of room that is not there."""
    east, west = sites.east, sites.west
    for side in (east, west):
        spare = sites.site.service("spare", vips=side.vips, port=9, backends=side.servers)
        side.daemon.put("/v1/services/spare", spare | {"policy": UNCHECKED})
    for side in (east, west):
        sites.serve(side, {"maxSessions": 1, **UNCHECKED}, service="spare")
    east.await_state("west", "ready")
    west.await_state("east", "ready")
    assert counted(call(east, 4)) == (2, 2)
    for version in (4, 6):
        with pytest.raises(ConnectionRefusedError):
            east.connect(version)
    traffic = west.daemon.api.get("/metrics").text
    assert 'headroom_backend_packets_total{service="echo",backend="east"} 0.0' in traffic


def test_a_silent_site_gets_no_sessions_and_keeps_those_it_has(sites, call):
    east, daemon = sites.east, sites.west.daemon.process
    sites.join(east={"maxSessions": 1}, west={"maxSessions": 9})
    [spilled] = call(east, 3)["west"]
    daemon.send_signal(signal.SIGSTOP)
    try:
        assert "silent" in east.await_state("west", "down")["reason"]
        with pytest.raises(ConnectionRefusedError):
            east.connect()
        assert spilled.who().name.startswith("west")
    finally:
        daemon.send_signal(signal.SIGCONT)
    east.await_state("west", "ready")
    assert counted(call(east, 1)) == (0, 1)


def test_even_sites_both_spread_first(sites, call):
    policy = {"maxSessions": 50, "distribution": {"by": "site"}}
    sites.join(east=policy, west=policy)
    assert counted(call(sites.east, 20)) == (10, 10)
    sites.west.await_sessions(east=0)


def test_reports_need_the_token_and_the_certificate(sites, tmp_path):
    east, west = sites.east, sites.west
    sites.serve(west, {"maxSessions": 4})
    url = f"https://{west.node.address}:{API_PORT}"
    remote = client(east.node, url, TOKEN, authority=sites.cert)
    west.await_state("west-1", "ready"), west.await_state("west-2", "ready")
    assert remote.get("/v1/services/echo/headroom").json() == {
        "room": 8,
        "sessions": 0,
        "demand": 0,
    }
    assert remote.get("/v1/services/echo").status_code == 403

    token = tmp_path / "token"
    token.write_text("wrong-0123456789abcdef")
    for keys, cause in (
        ({"caFile": None}, "certificate verify failed"),
        ({"tokenFile": "/nowhere"}, "there is no file /nowhere"),
        ({"tokenFile": str(token)}, "HTTP status 401"),
    ):
        sites.serve(east, **keys)
        wait_for(lambda cause=cause: cause in east.backends()["west"]["reason"], cause)
    token.write_text(TOKEN)
    east.await_state("west", "ready")
    sites.serve(east, urls=[f"https://{west.node.address}:1", url])
    east.await_state("west", "ready")
    assert TOKEN not in east.daemon.log + east.daemon.api.get("/v1/services/echo").text


def test_only_root_may_name_a_token_file(sites):
    east, admin = sites.east, "admin-0123456789abcdef"
    sites.join()
    entry = {"name": "ops", "role": "admin", "token": admin}
    tokens = yaml.safe_load(sites.tokens.read_text())["tokens"]
    sites.tokens.write_text(yaml.safe_dump({"tokens": [*tokens, entry]}))
    remote = client(east.node, f"https://{east.node.address}:{API_PORT}", admin)
    reply = remote.put("/v1/services/echo", json=east.daemon.get("/v1/services/echo")["spec"])
    assert "needs the socket" in reply.json()["detail"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("https://198.19.0.11", "http://198.19.0.11", "expected https://HOST:PORT"),
        ("https://198.19.0.11", "https://user:secret@198.19.0.11", "expected https://HOST:PORT"),
        ("https://198.19.0.11", "https://west.example", "IPv4 addresses that the site sends from"),
        ("name: west", "name: west\n        node: edge-a", "behind no node"),
        ("  site:", "  cgroup: /a\n          site:", "no other source"),
        ("    ports:", "    sessionAffinity: ClientIP\n    ports:", "all our clients for one"),
    ],
)
def test_a_site_that_could_not_work_is_refused(old, new, complaint):
    text = example("services:")
    validate(Config, yaml.safe_load(text))
    with pytest.raises(InvalidError, match=complaint):
        validate(Config, yaml.safe_load(text.replace(old, new)))
