"""`top` in a real terminal, and the status page in real Chromium."""

import re

import pytest

from dispatcher.lab import wait_for
from tests.api.rig import LISTEN, TOKENS

UNSIZED = "env", "-u", "COLUMNS", "-u", "LINES"  # readline exports them, and they override tmux
LOAD_LINE = r'"Load of pod-1">\n.*class="line" d="M[^"]*L'


@pytest.fixture(scope="module", autouse=True)
def crowd(rig):
    """A second Service, with more backends than fit on a screen."""
    backends = [{"name": f"b{n:03}", "address": f"198.18.0.{100 + n}"} for n in range(150)]
    policy = {"healthCheck": {"type": "None"}}
    body = rig.site.service("many", port=81, backends=backends, policy=policy)
    rig.daemon.put("/v1/services/many", body)


def load(daemon, **readings):
    daemon.put("/v1/services/echo/backends/pod-1/load", readings)


def test_top_follows_load_keys_and_resizes(rig, daemon, tmp_path):
    def tmux(*words):
        return rig.site.node.run([*UNSIZED, "tmux", "-u", "-S", tmp_path / "tmux", *words]).stdout

    def see(pattern):
        try:
            wait_for(lambda: re.search(pattern, tmux("capture-pane", "-p")), pattern)
        finally:
            print(tmux("capture-pane", "-p"))

    server = rig.site.node.spawn(
        [*UNSIZED, "tmux", "-f", "/dev/null", "-S", tmp_path / "tmux", "-D"]
    )
    wait_for((tmp_path / "tmux").exists)
    top = f"{daemon.executable} top --socket {daemon.socket} --interval 0.2; echo left $?; cat"
    tmux("new-session", "-d", "-x", 120, "-y", 24, top)
    see(r"node-1 ● ready")
    load(daemon, cpu=0.95, gpu=0.4)
    see(r"pod-1 +● full +[━╸]+ +95% +[━╸]+ +40%")
    tmux("send-keys", "Down", "Tab", "End")
    see(r"(?s)many · Balance.*b149.*150/150")
    tmux("send-keys", "/", "e", "c", "Enter")
    see(r"(?s)Services /ec.*1/1.*echo · Balance")
    tmux("resize-window", "-x", 70, "-y", 16)
    see(r"(?s)\A Headroom.*pod-2 +● (ready|full).*q quit")
    tmux("send-keys", "q")
    see("left 0")
    server.terminate()


def test_top_prints_one_screen_to_a_pipe(daemon):
    assert "b000" in daemon.cli("top many").stdout


def test_the_page_draws_history_in_chromium(rig, daemon, tmp_path):
    def has_history():
        load(daemon, cpu=0.5)
        return re.search(LOAD_LINE, daemon.api.get("/").text)

    wait_for(has_history)
    daemon.config_file.write_text("<script>alert(1)</script>: 1")
    # Not just any problem: a reading that an earlier test pushed becomes one when it lapses.
    wait_for(lambda: "<script>" in str(daemon.get("/v1/node")["problems"]))
    browser = rig.site.node.run(
        f"chromium --headless --no-sandbox --user-data-dir={tmp_path} --enable-logging=stderr"
        f" --disable-background-networking --dump-dom http://:{TOKENS['readOnly']}@{LISTEN}/",
        timeout=100,
    )
    page = browser.stdout
    assert "<title>node-1 · Headroom</title>" in page
    assert re.search(LOAD_LINE, page)
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    assert "CONSOLE" not in browser.stderr
    assert not re.search(r'(src|href)="(?!\?|data:)', page)


def test_the_pages_cover_every_backend_once(daemon):
    seen, link = [], ["?"]
    while link:
        page = daemon.api.get("/" + link[0].replace("&amp;", "&")).text
        seen += re.findall(r'aria-label="Load of (\S+)"', page)
        link = re.findall(r'href="([^"]+)" rel="next"', page)
    assert seen == [*daemon.backends("echo"), *daemon.backends("many")]
