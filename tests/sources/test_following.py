"""A file that changes under the daemon, in each of the ways that programs change files."""

import asyncio
import contextlib
import queue
import threading

import pytest

from dispatcher.model.errors import InvalidError
from dispatcher.sources.file import FileSource
from tests.sources.sample import TEXT, edited

HEAVIER = edited("weight: 2", "weight: 3")


@pytest.fixture
def path(tmp_path):
    """Laid out as the kubelet mounts a ConfigMap."""
    (tmp_path / "first").mkdir()
    (tmp_path / "first/f.yaml").write_text(TEXT)
    (tmp_path / "data").symlink_to("first")
    (tmp_path / "f.yaml").symlink_to("data/f.yaml")
    return tmp_path / "f.yaml"


@pytest.fixture
def published(path):
    """Returns the next Desired."""
    states, loop = queue.Queue(), asyncio.new_event_loop()
    task = loop.create_task(FileSource(path).follow(states.put))

    def run():
        with contextlib.closing(loop), contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run)
    thread.start()
    yield lambda: states.get(timeout=20)
    loop.call_soon_threadsafe(task.cancel)
    thread.join()


def in_place(path):
    path.write_text(HEAVIER)


def by_rename(path):
    path.with_name("draft").write_text(HEAVIER)
    path.with_name("draft").replace(path)


def by_symlink_swap(path):
    (path.parent / "second").mkdir()
    (path.parent / "second/f.yaml").write_text(HEAVIER)
    path.with_name("link").symlink_to("second")
    path.with_name("link").replace(path.with_name("data"))


@pytest.mark.parametrize("edit", [in_place, by_rename, by_symlink_swap])
def test_an_edit_changes_its_own_service_alone(path, published, edit):
    before = published()
    edit(path)
    after = published()
    assert after.services["web"].backends[0].weight == 3
    assert after.services["dns"] is before.services["dns"]
    assert not after.problems


def test_another_spelling_leaves_a_service_the_same_object(path, published):
    before = published()
    path.write_text(edited("ClientIP", "clientip"))
    assert published().services["web"] is before.services["web"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text(""), "is empty"),
        (lambda path: path.write_text(edited("weight: 2", "weight: x")), ":11: "),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_the_last_good_state_outlives_a_fault(path, published, spoil, message):
    good = published()
    spoil(path)
    spoilt = published()
    assert spoilt.services == good.services
    assert message in spoilt.problems[str(path)]
    by_rename(path)
    mended = published()
    assert not mended.problems
    assert mended.services["web"].backends[0].weight == 3


def test_half_a_file_is_not_served_while_its_writer_pauses(path, published):
    published()
    half = HEAVIER.index("  - name: dns")
    with path.open("w") as writer:
        writer.write(HEAVIER[:half])
        writer.flush()
        waiting = published()
        assert list(waiting.services) == ["web", "dns"]
        assert "writing it" in waiting.problems[str(path)]
        writer.write(HEAVIER[half:])
    done = published()
    assert list(done.services) == ["web", "dns"]
    assert done.services["web"].backends[0].weight == 3


def test_a_bad_file_at_start_is_an_error(path):
    path.write_text("services: 3")
    with pytest.raises(InvalidError, match=":1: services: expected keys and values"):
        asyncio.run(FileSource(path).follow(print))
