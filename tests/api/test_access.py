"""Who may do what, and how much of it."""

import asyncio
import json
import re

import pytest
from starlette.responses import Response

from api.gate import BURST, Gate, Refusals
from api.server import MAX_CONNECTIONS, MAX_HANDSHAKES
from api.tokens import Caller, Role
from dispatcher.lab import Dispatcher, Site
from tests.api.rig import LISTEN, TOKENS, client, write_tokens


def every_call(daemon):
    """From the OpenAPI document, so that a new path is tried too."""
    paths = daemon.get("/openapi.json")["paths"]
    calls = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    calls += [("GET", "/"), ("GET", "/openapi.json")]
    assert len(calls) > 15
    return [
        (method, path.replace("{name}", "echo").replace("{backend}", "pod-1"))
        for method, path in calls
    ]


@pytest.mark.parametrize("token", [None, "wrong-0123456789abcdef", TOKENS["admin"][:-1]])
def test_no_path_opens_without_a_token(rig, daemon, token):
    remote = rig.remote(token)
    assert {remote.request(*call).status_code for call in every_call(daemon)} == {401}


@pytest.mark.parametrize(
    ("role", "may"),
    [
        ("admin", lambda method, path: True),
        ("readOnly", lambda method, path: method == "GET"),
        ("placements", lambda method, path: path == "/v1/services/echo/placements"),
    ],
)
def test_each_role_on_every_path(rig, daemon, role, may):
    remote = rig.remote(TOKENS[role])
    for method, path in every_call(daemon):
        response = remote.request(method, path)
        allowed = {200, 204, 409, 422} if may(method, path) else {403}
        assert response.status_code in allowed, (method, path)
        assert not any(token in response.text + daemon.log for token in TOKENS.values())


def test_a_placement_token_is_good_for_one_service(rig):
    remote = rig.remote(TOKENS["placements"])
    assert remote.post("/v1/services/echo2/placements").status_code == 403


def test_a_browsers_password_only_reads(rig):
    browser, password = rig.remote(None), ("anyone", TOKENS["admin"])
    assert browser.get("/").headers["www-authenticate"].startswith("Basic")
    assert browser.get("/", auth=password).status_code == 200
    assert browser.post("/v1/services/echo/placements", auth=password).status_code == 401


def test_the_metrics_port_serves_nothing_else(rig, daemon):
    served = {
        path for method, path in every_call(daemon) if rig.scraper.request(method, path).is_success
    }
    assert served == {"/healthz", "/readyz", "/metrics"}


def test_only_root_can_open_the_socket(daemon):
    assert (daemon.socket.stat().st_uid, daemon.socket.stat().st_mode & 0o777) == (0, 0o600)


def test_tokens_rotate_without_a_restart(rig, daemon):
    old, new = rig.remote(TOKENS["readOnly"]), rig.remote("rotated-0123456789abcdef")
    write_tokens(rig.tokens, TOKENS | {"readOnly": "rotated-0123456789abcdef"})
    assert (old.get("/v1/node").status_code, new.get("/v1/node").status_code) == (401, 200)
    rig.tokens.write_text("tokens: [{misplaced-0123456789abcdef}]")
    assert new.get("/v1/node").status_code == 200
    assert "tokens.yaml:1: tokens[0]: unknown key" in daemon.log
    assert "misplaced" not in daemon.log
    write_tokens(rig.tokens, TOKENS)


def test_silent_connections_lock_nobody_out(rig):
    host, port = LISTEN.split(":")
    silent = [rig.site.node.socket() for _ in range(MAX_CONNECTIONS + 20)]
    for each in silent:
        each.settimeout(20)
        each.connect((host, int(port)))
    assert rig.remote(TOKENS["readOnly"]).get("/v1/node").status_code == 200
    assert silent[0].recv(1) == b""
    for each in silent:
        each.close()


def test_a_flood_is_refused_and_reported_once(caplog):
    """On the gate alone: a busy machine cannot serve requests as fast as the limit."""
    refusals, statuses = Refusals(), []
    gate = Gate(Response(), lambda scope: Caller(scope["client"][0], Role.ADMIN), refusals)

    async def call(who, path):
        async def send(message):
            statuses.extend([message["status"]] if "status" in message else [])

        await gate({"type": "http", "method": "GET", "path": path, "client": (who, 0)}, None, send)
        return statuses[-1]

    async def flood():
        while statuses.count(429) < 2:
            for _ in range(BURST):
                await call("flooder", "/v1/node")
        assert await call("flooder", "/healthz") == await call("other", "/v1/node") == 200

    asyncio.run(flood())
    assert statuses.index(429) >= BURST
    assert refusals.counts[429] == statuses.count(429)
    assert caplog.text.count("refused flooder") == 1


def test_refusals_are_counted(rig):
    rig.remote(None).get("/v1/node")
    assert re.search(r'api_refusals_total\{code="401"\} [1-9]', rig.scraper.get("/metrics").text)


def test_tls_from_another_host_and_a_json_log_of_who_changed_what(lab):
    site = Site(lab, pods=1)
    cert, key = lab.directory / "cert.pem", lab.directory / "key.pem"
    lab.run(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=node"
        f" -addext subjectAltName=IP:{site.node.address} -out {cert} -keyout {key}"
    )
    tokens = write_tokens(lab.directory / "tokens.yaml", TOKENS)
    daemon = Dispatcher(
        site.node,
        site.config(site.service()),
        options=f"--listen :9180 --tokens {tokens} --tls-cert {cert} --tls-key {key}",
        env={"HEADROOM_LOG_FORMAT": "json"},
    ).start()
    silent = [site.client.socket() for _ in range(MAX_HANDSHAKES + 20)]
    for each in silent:
        each.settimeout(20)
        each.connect((site.node.address, 9180))
    assert silent[0].recv(1) == b""
    remote = client(
        site.client, f"https://{site.node.address}:9180", TOKENS["admin"], authority=cert
    )
    assert remote.put("/v1/services/echo/backends/pod-1/override", json={"weight": 3}).is_success
    entries = [json.loads(line) for line in daemon.log.splitlines()]
    (change,) = [each for each in entries if each["logger"] == "api.changes"]
    assert change["who"] == f"token our-admin ({site.client.address})"
    assert '{"weight":3.0}' in change["message"]
