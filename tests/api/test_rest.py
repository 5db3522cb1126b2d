"""The REST paths, on a real daemon."""

import json
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from api.metrics import _Page
from api.routes import MAX_BODY
from dispatcher.lab import VIP, wait_for
from tests.api.rig import LISTEN, TOKENS

OTHER_VIP = "192.0.2.20"
LOAD = "/v1/services/echo/backends/pod-1/load"


def test_a_service_is_forwarded_from_put_until_delete(rig, daemon):
    body = rig.site.service(backends=rig.site.pods[1:], vips=[OTHER_VIP])
    del body["name"]
    written = daemon.put("/v1/services/web.default", body)
    assert (written["name"], written["source"]) == ("web.default", "rest")
    assert rig.site.connect(OTHER_VIP).who()[0] == "pod-2"
    assert [each["name"] for each in daemon.get("/v1/services")] == ["echo", "web.default"]
    assert daemon.put("/v1/services/web.default", written["spec"])["spec"] == written["spec"]

    daemon.request("DELETE", "/v1/services/web.default")
    assert daemon.get("/v1/service-names") == ["echo"]
    assert "Service web.default was deleted, by the socket (pid " in daemon.log


WEB = {"vips": [OTHER_VIP], "ports": [{"port": 80}]}
REFUSALS = [
    ("PUT /v1/services/echo", WEB, 409, "comes from the file"),
    ("DELETE /v1/services/echo", None, 409, "comes from the file"),
    ("PUT /v1/services/web", {"vips": [VIP], "ports": [{"port": 7000}]}, 409, "Service echo"),
    ("PUT /v1/services/web", WEB | {"name": "other"}, 422, "as in the path"),
    ("PUT /v1/services/web", WEB | {"vips": [10]}, 422, "vips[0]: expected an IP address"),
    ("PUT /v1/services/web", WEB | {"ports": [{"prot": 1}]}, 422, "ports[0].prot: unknown key"),
    ("PUT /v1/services/a b", WEB, 422, "name: expected a name"),
    ("GET /v1/services/absent%1b[2J", None, 404, r"absent\x1b[2J"),
    ("DELETE /v1/services/absent", None, 404, "absent"),
    ("PUT /v1/services/echo/backends/absent/load", {"cpu": 0.5}, 404, "absent"),
    ("PUT /v1/services/echo/backends/pod-1/override", {"deadline": 5}, 422, "needs drain"),
    (f"PUT {LOAD}", {"cpu": 85}, 422, "cpu: expected at most 1, not 85"),
    (f"PUT {LOAD}", {"cpu": -1}, 422, "cpu: expected 0 or more"),
    (f"PUT {LOAD}", b'{"cpu": NaN}', 422, "cpu: expected a finite number"),
    (f"PUT {LOAD}", b'{"cpu": 0.5', 422, "expected JSON"),
    (f"PUT {LOAD}", b'{"\\ud800": 1}', 422, "expected JSON"),
    (f"PUT {LOAD}", b"[" * 100_000, 422, "recursion limit"),
    (f"PUT {LOAD}", None, 422, "expected a JSON object"),
    (f"PUT {LOAD}", bytes(MAX_BODY + 1), 413, "4 MiB"),
    ("POST /v1/services/echo/placements", {"client": "::1"}, 422, "client: ::1 is a loopback"),
    ("GET /v1/flows?limit=1001", None, 422, "limit: expected at most 1000"),
    ("GET /v1/flows?client=camera", None, 422, "client: expected an IP address"),
]


@pytest.mark.parametrize(
    ("call", "body", "status", "message"), REFUSALS, ids=[row[3] for row in REFUSALS]
)
def test_a_refusal_says_why_and_changes_nothing(daemon, call, body, status, message):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = daemon.api.request(*call.split(" ", 1), content=content)
    assert response.status_code == status
    assert message in response.json()["detail"]
    assert daemon.get("/v1/service-names") == ["echo"]


def test_curl_needs_no_content_type(rig, daemon):
    curl = f"curl -fsS --unix-socket {daemon.socket} -X PUT -d '{{\"gpu\": 0.25}}' http://h{LOAD}"
    rig.site.node.run(curl)
    wait_for(lambda: daemon.backends("echo")["pod-1"]["load"].get("gpu") == 0.25)


def test_a_placement_names_a_backend_that_answers(rig):
    matchmaker, body = rig.remote(TOKENS["placements"]), {"client": "::ffff:198.18.0.2"}
    placed = matchmaker.post("/v1/services/echo/placements", json=body).json()
    backend = next(host for host in rig.site.backends if host.name == placed["backend"])
    assert (placed["address"], placed["port"]) == (backend.address, 7000)


def test_flows_come_in_pages(rig, daemon):
    sessions = [rig.site.connect() for _ in range(7)]
    for session in sessions:
        session.who()
    ports, cursor = [], 0
    while cursor is not None:
        page = daemon.get(f"/v1/flows?service=echo&limit=3&cursor={cursor}")
        assert len(page["flows"]) <= 3
        ports += [flow["clientPort"] for flow in page["flows"]]
        cursor = page["next"]
    assert len(ports) == len(set(ports))
    assert {session.socket.getsockname()[1] for session in sessions} <= set(ports)


def test_metrics_count_real_traffic_and_pass_promtool(rig, daemon):
    session = rig.site.connect()
    backend = session.who()[0]
    session.echo(bytes(50_000))
    text = rig.scraper.get("/metrics").text
    rig.site.node.run("promtool check metrics", input=text)
    values = {
        (sample.name, sample.labels.get("backend")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["headroom_ready", None] == 1
    assert values["headroom_backend_sessions", backend] >= 1
    assert values["headroom_backend_bytes_total", backend] >= 100_000


def test_a_label_stays_text(lab):
    page = _Page()
    page.add([("attached", ('a"\\\n%s', "xdp"), True)])
    lab.run("promtool check metrics", input=page.text().decode())
    families = text_string_to_metric_families(page.text().decode())
    (sample,) = [sample for family in families for sample in family.samples]
    assert (sample.labels["interface"], sample.value) == ('a"\\\n%s', 1)


# Real names and sound addresses, to get past the 404s and the 422s. A 503 is "no room".
FUZZING = """
checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "503"]
[dictionaries]
names.values = ["echo", "fuzzed"]
backends.values = ["pod-1"]
vips.values = ["192.0.2.30", "192.0.2.31"]
addresses.values = ["198.18.0.101", "198.18.0.102"]
[parameters]
"path.name" = {dictionary = "names", probability = 0.9}
"path.backend" = {dictionary = "backends", probability = 0.9}
"body.name" = {dictionary = "names"}
"body.vips[*]" = {dictionary = "vips"}
"body.backends[*].address" = {dictionary = "addresses"}
"body.backends[*].addresses[*]" = {dictionary = "addresses"}
"""


def test_schemathesis_finds_no_server_error(rig, daemon, tmp_path):
    settings = tmp_path / "schemathesis.toml"
    settings.write_text(FUZZING)
    command = [
        *("env", "-C", tmp_path, Path(sys.executable).with_name("schemathesis")),
        *("--config-file", settings, "run", f"http://{LISTEN}/openapi.json"),
        *("--header", f"Authorization: Bearer {TOKENS['admin']}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--max-examples", 25, "--generation-deterministic", "--suppress-health-check", "all"),
    ]
    done = rig.site.node.run(command, check=False, timeout=110)
    assert done.returncode == 0, done.stdout
    assert daemon.api.get("/readyz").is_success
    assert "backend pod-1 of echo was" in daemon.log
