"""The state directory: through reboots, corruption, downgrades and a full disk."""

import subprocess
import time

import pytest

from dispatcher.model.errors import HostError, NotFoundError
from dispatcher.model.service import Override
from dispatcher.sources.rest import RestStore
from dispatcher.state import StateFile
from tests.sources.sample import service


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_saved_data_is_private_and_comes_back(tmp_path):
    path = tmp_path / "new" / "state.json"
    assert StateFile(path, 1).load() is None
    StateFile(path, 1).save({"a": [1]})
    assert StateFile(path, 2).load() == {"a": [1]}
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", [b"", b"\0" * 99, b'{"version": 1', b"[]", b"[" * 99_999])
def test_a_corrupt_file_is_set_aside(tmp_path, content):
    file = StateFile(tmp_path / "state.json", 1)
    file.path.write_bytes(content)
    assert file.load() is None
    assert "corrupt" in file.problem
    file.save({})
    assert (tmp_path / "state.json.corrupt").read_bytes() == content


def test_a_newer_format_is_never_overwritten(tmp_path):
    StateFile(tmp_path / "state.json", 2).save({"new": True})
    older = StateFile(tmp_path / "state.json", 1)
    assert older.load() is None
    with pytest.raises(HostError, match="has format 2"):
        older.save({})
    assert StateFile(older.path, 2).load() == {"new": True}


def test_rest_writes_survive_a_restart(tmp_path):
    policy = {"healthCheck": {"type": "None"}, "rules": [{"backends": {"tier": "a"}}]}
    web = service(backends=[{"name": "one", "address": "10.0.0.1"}], policy=policy)
    longest = service("x" * 253, "192.0.2.11")
    store, began = RestStore(tmp_path), time.monotonic()
    for each in (web, longest, service("gone")):
        store.put_service(each)
    store.set_override("gone", "one", Override(weight=2))
    store.set_override("web", "one", Override(drain=True, deadline="1m"))
    store.set_override("of-the-file", "one", Override(weight=3))
    store.set_override("undone", "one", Override(weight=3))
    store.set_override("undone", "one", None)
    store.delete_service("gone")

    again = RestStore(tmp_path)
    assert again.services == store.services == {"web": web, longest.name: longest}
    assert again.overrides == store.overrides
    assert set(again.overrides) == {("web", "one"), ("of-the-file", "one")}
    assert began + 59 <= again.deadlines["web", "one"] <= time.monotonic() + 60
    assert again.problem is None
    with pytest.raises(NotFoundError):
        again.delete_service("of-the-file")


def test_the_first_format_still_opens(tmp_path):
    (tmp_path / "rest").mkdir()
    (tmp_path / "rest" / "web-4b5e57f6eb2f42b9.json").write_text(
        '{"version": 1, "data": {"name": "web", "service": {"name": "web", "vips": ["192.0.2.10"],'
        ' "ports": [{"port": 80}]}, "overrides": {"one": {"override": {"drain": true}}}}}'
    )
    store = RestStore(tmp_path)
    assert store.services == {"web": service()}
    assert store.overrides == {("web", "one"): Override(drain=True)}
    store.delete_service("web")
    assert not RestStore(tmp_path).services


@pytest.mark.parametrize("content", ["{", '{"version": 1, "data": {"name": "bad", "service": 3}}'])
def test_one_corrupt_service_spares_the_others(tmp_path, content):
    store = RestStore(tmp_path)
    store.put_service(service("good"))
    store.put_service(service("bad"))
    next(tmp_path.glob("rest/bad-*")).write_text(content)
    again = RestStore(tmp_path)
    assert list(again.services) == ["good"]
    assert "set aside" in again.problem


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    StateFile(tmp_path / "rest" / "web.json", 99).save({})
    with pytest.raises(HostError, match="upgrade Headroom"):
        RestStore(tmp_path)


def test_a_full_disk_changes_nothing(small_disk):
    store = RestStore(small_disk)
    store.put_service(service())
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    with pytest.raises(HostError, match="No space left"):
        store.put_service(service(vip="192.0.2.99"))
    assert store.services == RestStore(small_disk).services == {"web": service()}
    assert len(list(small_disk.glob("rest/*"))) == 1
