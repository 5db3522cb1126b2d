import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from dispatcher.lab.dispatcher import installed_headroom


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A short one: the admin socket goes below it, and its path can't exceed 107 bytes."""
    return tmp_path_factory.mktemp("demo")


def demo(tmp_path, *options, **streams):
    """Its lab's files go in `tmp_path`. They are the last thing that the janitor removes."""
    env = {**os.environ, "TMPDIR": str(tmp_path), "TERM": "xterm-256color"}
    # A shell's background job ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", installed_headroom(), "demo", *options]
    return subprocess.Popen(command, env=env, **streams)


def test_without_a_terminal_it_logs_and_sums_up(tmp_path):
    picture = tmp_path / "demo.svg"
    process = demo(tmp_path, "--seconds=5", f"--picture={picture}", stdout=subprocess.PIPE)
    output = process.communicate()[0].decode()

    assert process.returncode == 0
    assert "\x1b" not in output
    assert re.search(r"5 s +Random: +\d+ of +\d+ sessions stutter", output)
    totals = re.findall(r"^ (?:Random|Headroom) +(\d+) +(\d+) ", output, re.MULTILINE)
    (sessions, broken), headroom = totals
    assert int(sessions) > 5
    assert broken == "0"
    assert headroom == (sessions, broken)
    assert "pod-4" in picture.read_text()
    assert list(tmp_path.iterdir()) == [picture]


def test_on_a_terminal_it_draws_and_ctrl_c_leaves_nothing(tmp_path):
    ours, theirs = pty.openpty()
    process = demo(tmp_path, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE)
    os.close(theirs)
    screen = b""
    while b"of the time" not in screen:
        screen += os.read(ours, 65536)

    process.send_signal(signal.SIGINT)
    with suppress(OSError):  # the terminal's last user has gone
        while True:
            screen += os.read(ours, 65536)
    os.close(ours)

    assert process.communicate()[1] == b""
    assert process.returncode == 130
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor is back"
    assert not list(tmp_path.iterdir())
