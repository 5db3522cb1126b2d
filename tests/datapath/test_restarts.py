"""Crashes, upgrades and changes of size, under traffic."""

import shutil
from pathlib import Path

import pytest

import dispatcher
from dispatcher.datapath.libbpf import Program, open_pin
from dispatcher.datapath.maps import Map
from dispatcher.lab import LabError, wait_for
from tests.datapath.rig import Chatter, assert_unbroken


@pytest.fixture
def services(rig):
    return [rig.serve(rig.pods), rig.serve(rig.hosts), rig.serve(rig.backends, **STICKY)]


@pytest.fixture
def sessions(rig, services):
    """Their counts, too, must come through the test."""

    def counts():
        return [rig.daemon.get(served.path)["sessions"] for served in services]

    opened = [session for served in services for session in served.open_every_kind()]
    assert counts() == [4, 4, 2]
    yield opened
    wait_for(lambda: counts() == [4, 4, 2], "the session counts")


STICKY = {"sessionAffinity": "ClientIP"}


def program_id(rig):
    return Program(open_pin(rig.daemon.pin_dir / "progs" / "in")).id


def wait_for_size(rig, max_flows):
    wait_for(lambda: rig.status()["maxFlows"] == max_flows, "the new table", timeout=300)


def assert_places_sessions(services):
    for served in services:
        for version in (4, 6):
            served.open(version).close()


def test_sessions_are_served_and_placed_while_the_daemon_is_dead(rig, services, sessions):
    before = program_id(rig)
    with Chatter(sessions):
        rig.daemon.kill()
        later = [served.open(version) for served in services for version in (4, 6)]
        rig.daemon.start()
    assert_unbroken(later)
    assert program_id(rig) == before, "nothing needed compiling"
    assert [each.backend for each in later[-2:]] == [each.backend for each in sessions[-4::2]]
    for session in later:
        session.close()


def test_an_upgrade_with_changed_c(rig, services, sessions, tmp_path):
    for package in ("api", "bpf", "dispatcher"):
        shutil.copytree(Path(dispatcher.__file__).parents[1] / package, tmp_path / package)
    answer = tmp_path / "bpf" / "answer.h"
    answer.write_text(answer.read_text().replace("OUR_HOP_LIMIT 64", "OUR_HOP_LIMIT 99"))
    with Chatter(sessions):
        rig.daemon.kill()
        rig.daemon.env["PYTHONPATH"] = str(tmp_path)  # and so it stays, which spares a compile
        rig.daemon.start()
    assert "ttl=99" in rig.router.run("ping -c 1 -W 20 192.0.2.10").stdout
    assert_places_sessions(services)


@pytest.mark.parametrize("max_flows", [8192, 1024], ids=["growing", "shrinking"])
def test_a_change_of_max_flows(rig, services, sessions, max_flows):
    """Each mode changes size once while running, and once across a restart."""
    restarts = (rig.attach == "xdp") == (max_flows == 1024)
    with Chatter(sessions):
        if restarts:
            rig.daemon.kill()
        rig.configure(maxFlows=max_flows)
        if restarts:
            rig.daemon.start()
        wait_for_size(rig, max_flows)
    assert_places_sessions(services)
    assert not rig.status()["problems"]


def test_a_crash_while_compiling_is_mended_by_the_next_start(rig, services, sessions):
    max_flows = rig.status()["maxFlows"]
    with Chatter(sessions):
        rig.configure(maxFlows=4096)
        wait_for(lambda: list(rig.daemon.pin_dir.glob("staging-*/maps/*")), timeout=120)
        rig.daemon.kill()
        rig.configure(maxFlows=max_flows)
        rig.daemon.start()
    assert_places_sessions(services)


def test_maps_of_another_format_are_left_serving(rig, sessions):
    [build] = Map(rig.daemon.pin_dir / "maps" / "build").share()
    rig.daemon.stop()
    build.format += 1
    with pytest.raises(LabError, match="headroom detach"):
        rig.daemon.start()
    assert "Traceback" not in rig.daemon.log
    assert_unbroken(sessions)
    build.format -= 1
    rig.daemon.start()
