"""The alert rules, the dashboard, the systemd unit and the page on bpftool."""

import configparser
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from dispatcher.lab import VIP, Dispatcher, wait_for
from dispatcher.lab.dispatcher import installed_headroom

ROOT = Path(__file__).parents[2]
RULES = yaml.safe_load((ROOT / "daemonset/alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = (ROOT / "daemonset/dashboard.json").read_text()
UNIT = (ROOT / "daemonset/headroom.service").read_text()
CASES = Path(__file__).with_name("alert_cases.yaml")
EXAMPLES = [
    example
    for block in re.findall(r"```console\n(.*?)```", (ROOT / "docs/bpftool.md").read_text(), re.S)
    for example in re.findall(r"^\$ (.*\n(?: .*\n)*)((?:[^$].*\n)*)", block, re.M)
]


@pytest.fixture(scope="module")
def daemon(site):
    """Started as the unit starts it, with one session and one denied packet."""
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    assert unit["Service"]["ExecStart"].endswith("/headroom run")
    daemon = Dispatcher(site.node, None)
    service = site.service(backends=site.pods[:1], sourceRanges=[site.client.address])
    daemon.write_config(site.config(service, maxFlows=1024))
    daemon.env[unit["Service"]["Environment"].partition("=")[0]] = str(daemon.config_file)
    daemon.start()
    site.connect().who()
    site.client.ip("addr add 198.18.0.200/32 dev eth0")
    site.connect(VIP, udp=True, source=("198.18.0.200", 0)).socket.send(b"denied")
    wait_for(lambda: daemon.get("/v1/node")["drops"]["source_denied"])
    return daemon


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_each_alert_fires_when_it_should_and_is_in_the_manual():
    run("promtool", "test", "rules", CASES)
    for rule in RULES:
        assert f'alertname="{rule["alert"]}"' in CASES.read_text()
        assert f"`{rule['alert']}`" in (ROOT / "docs/operations.md").read_text()


def test_the_dashboards_queries_are_promql(tmp_path):
    queries = [each["expr"] for p in json.loads(DASHBOARD)["panels"] for each in p["targets"]]
    rules = [
        {"record": "panel", "expr": each.replace("$__rate_interval", "1m")} for each in queries
    ]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    checked = run("promtool", "check", "rules", "--lint=none", tmp_path / "rules")
    assert f"{len(queries)} rules found" in checked.stdout


def test_alerts_and_panels_name_only_what_the_daemon_exports(daemon):
    page, text = daemon.api.get("/metrics").text, DASHBOARD + json.dumps(RULES)
    named = set(re.findall(r"\b(?:headroom|process)_\w+", text))
    assert len(named) > 15
    assert named <= set(re.findall(r"^# TYPE (\w+)", page, re.M))
    for label, words in re.findall(r'(state|reason)=~?\\"([\w|]+)', text):
        for word in words.split("|"):
            assert f'{label}="{word}"' in page


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "headroom.service"
    unit.write_text(UNIT.replace("/usr/local/bin/headroom", installed_headroom()))
    assert "headroom.service" not in run("systemd-analyze", "verify", unit).stderr


@pytest.mark.parametrize(("command", "shown"), EXAMPLES, ids=[each[0][8:50] for each in EXAMPLES])
def test_each_bpftool_command_prints_what_the_page_shows(daemon, command, shown):
    output = daemon.host.run(["bash", "-eo", "pipefail", "-c", f"cd {daemon.pin_dir}; {command}"])
    assert shown
    for line in shown.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("…"))), output.stdout)
