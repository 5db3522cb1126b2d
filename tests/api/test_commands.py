"""The commands, run as an operator runs them."""

import json
import re
import sys
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

from dispatcher.lab import VIP, Dispatcher, wait_for
from tests.api.rig import TOKENS, write_tokens
from tests.sources.sample import TEXT


def backend_of_new_session(rig):
    session = rig.site.connect()
    with session.socket:
        return session.who()[0]


def test_status_explain_and_flows_show_a_session(rig, daemon):
    session = rig.site.connect()
    backend, port = session.who()[0], session.socket.getsockname()[1]

    def loaded(command):
        """A pushed reading lapses in 10 s, and a busy machine is slow to start commands."""
        daemon.put(f"/v1/services/echo/backends/{backend}/load", {"gpu": 0.97})
        wait_for(lambda: daemon.backends("echo")[backend]["load"].get("gpu") == 0.97)
        return daemon.cli(command).stdout

    assert re.search(rf"{backend} +\S+ +full +\S+% +1 .*gpu 97%", loaded("status"))
    status = json.loads(daemon.cli("status --json").stdout)
    assert (status["node"]["name"], status["services"][0]["sessions"]) == ("node-1", 1)
    assert re.search(r" binds\n +load +.*gpu 97%.* \(read ", loaded("explain echo"))
    flows = daemon.cli(f"flows echo --client {rig.site.client.address}").stdout
    assert re.search(rf":{port} +{VIP}:7000 +TCP +echo +{backend}", flows)
    daemon.put(f"/v1/services/echo/backends/{backend}/load", {"gpu": 0})
    session.socket.close()


def test_drain_waits_for_sessions_and_keeps_the_weight(rig, daemon):
    session = rig.site.connect()
    backend = session.who()[0]
    override = f"/v1/services/echo/backends/{backend}/override"
    daemon.put(override, {"weight": 3})
    command = [daemon.executable, "drain", "echo", backend, "--wait"]
    waiting = rig.site.node.spawn(command, env=daemon.env)
    wait_for(lambda: "1 session left" in waiting.log)
    assert backend not in {backend_of_new_session(rig) for _ in range(12)}
    assert session.who()[0] == backend
    assert waiting.poll() is None
    session.socket.close()
    assert waiting.wait(30) == 0

    daemon.cli(f"undrain echo {backend}")
    status = daemon.backends("echo")[backend]
    assert (status["override"]["drain"], status["weight"]) == (None, 3)
    daemon.request("DELETE", override)


def test_a_deadline_ends_what_is_left(rig, daemon):
    session = rig.site.connect()
    backend = session.who()[0]
    daemon.cli(f"drain echo {backend} --deadline 200ms --wait")
    with pytest.raises(ConnectionError):
        session.who()
    daemon.cli(f"undrain echo {backend}")
    assert daemon.backends("echo")[backend]["override"] is None


def test_evict_ends_a_session(rig, daemon):
    session = rig.site.connect()
    session.who()
    assert "Ended " in daemon.cli(f"evict echo --client {rig.site.client.address}").stdout
    with pytest.raises(ConnectionError):
        session.who()


MISTAKES = {
    "explain absent": "no Service named absent",
    "drain echo absent": "no backend named absent",
    "drain echo pod-1 --deadline soon": "deadline: expected a duration",
    "evict echo --client camera": "client: expected an IP address",
    "evict echo --client 198.18.0.99": "has no flows",
    "status --socket {dir}/absent": "no daemon answers",
    "--socket {dir}/absent top": "no daemon answers",
    "detach": "stop it",
    "run": "--config FILE",
    "check {dir}/absent": "No such file",
    "run --config {config}": "another daemon answers",
    "run --config {config} --socket {config}": "cannot listen",
    "{run} --listen 127.0.0.1:1": "needs --tokens",
    "{run} --listen 0.0.0.0:1 --tokens {tokens}": "needs --tls-cert",
    "{run} --listen :1 --tokens {tokens} --tls-cert {config}": "expected a PEM certificate",
    "{run} --metrics 9181": "expected HOST:PORT",
    "{run} --metrics 127.0.0.1:9181": "already in use",
    "{run} --config {tokens}": "tokens.yaml:1: tokens: unknown key",
}


@pytest.mark.parametrize(("command", "message"), MISTAKES.items())
def test_a_mistake_gets_one_line(daemon, tmp_path, command, message):
    config, tokens = daemon.config_file, write_tokens(tmp_path / "tokens.yaml", TOKENS)
    run = f"run --config {config} --socket {tmp_path}/s --pin-dir {daemon.pin_dir}-other"
    done = daemon.cli(
        command.format(dir=tmp_path, config=config, tokens=tokens, run=run), check=False
    )
    assert done.returncode == 1
    assert re.fullmatch(rf"headroom: .*{re.escape(message)}.*\n", done.stderr)
    assert daemon.api.get("/readyz").is_success


def test_the_shell_completes_backends(rig, daemon):
    words = {"COMP_WORDS": "headroom drain echo po", "COMP_CWORD": "3"}
    env = daemon.env | words | {"_HEADROOM_COMPLETE": "complete_bash"}
    assert rig.site.node.run([daemon.executable], env=env).stdout.split() == ["pod-1", "pod-2"]


def test_help_imports_nothing_heavy(lab):
    loaded = lab.run([sys.executable, "-c", "import api.cli, sys; print(*sys.modules)"]).stdout
    assert not {"asyncio", "fastapi", "numpy", "pydantic", "rich"} & set(loaded.split())


def test_the_schema_and_check_accept_the_documented_files(daemon, tmp_path):
    schema = jsonschema_rs.validator_for(json.loads(daemon.cli("schema").stdout))
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for example in [TEXT, *re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)]:
        (tmp_path / "f.yaml").write_text(example)
        schema.validate(yaml.safe_load(example))
        schema.validate(json.loads(daemon.cli(f"check --json {tmp_path}/f.yaml").stdout))
    assert not schema.is_valid(yaml.safe_load(TEXT.replace("weight", "wieght")))


def test_a_stopped_daemon_leaves_traffic_flowing_until_detach(lab, site):
    site.serve_echo()
    daemon = Dispatcher(site.node, site.config(site.service())).start()
    session = site.connect()
    backend = session.who()[0]
    daemon.config_file.write_text("services: [")
    wait_for(lambda: "headroom.yaml:" in daemon.cli("status").stdout)
    assert daemon.stop() == 0
    assert not daemon.socket.exists()
    assert "Traceback" not in daemon.log
    assert session.who()[0] == backend
    daemon.cli("detach")
    assert not daemon.pin_dir.exists()
    assert "xdp" not in site.node.ip("link show eth0")
