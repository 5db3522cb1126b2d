import asyncio
import os
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import asynccontextmanager, suppress

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.health import HealthCheck
from tests.health.harness import QUICK, Listener, bound, monitoring, roster, until, up, verdict

PASSED = (True, "passed")
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """An authority, a server and a client that it signed, and a stranger."""
    folder = tmp_path_factory.mktemp("pki")
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": "",
        "stranger": "",
        "client": signed,
        "server": f"{signed} -addext subjectAltName=IP:127.0.0.1,DNS:app.test",
    }.items():
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-subj /CN={name} -keyout {name}.key -out {name}.crt {options}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


def files(pki, ca="ca", client="client"):
    return {"ca": pki / f"{ca}.crt", "cert": pki / f"{client}.crt", "key": pki / f"{client}.key"}


@asynccontextmanager
async def http_server(reply=OK, *, pki=None, mutual=True, host="127.0.0.1", endless=False):
    context = None
    if pki:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "server.crt", pki / "server.key")
        context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    requests = []

    async def answer(reader, writer):
        with suppress(OSError, EOFError):  # a monitor that stops hangs up mid-probe
            requests.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(reply)
            if endless:
                await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, host, 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1], requests


@asynccontextmanager
async def grpc_server(*, pki=None, host="127.0.0.1"):
    server, servicer = grpc.aio.server(), health.aio.HealthServicer()
    await servicer.set("sick", health_pb2.HealthCheckResponse.NOT_SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    if pki:
        key, cert, ca = ((pki / n).read_bytes() for n in ("server.key", "server.crt", "ca.crt"))
        secrets = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
        port = server.add_secure_port(f"{host}:0", secrets)
    else:
        port = server.add_insecure_port(f"[{host}]:0" if ":" in host else f"{host}:0")
    await server.start()
    try:
        yield port, None
    finally:
        await server.stop(None)


TLS_SERVERS = {"HTTPS": http_server, "GRPC": grpc_server}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (OK, PASSED),
        (b"HTTP/1.0 204 No Content\r\n\r\n", PASSED),
        (b"HTTP/1.1 503 \x1b[2J\r\n\r\n", (False, "status 503")),
        (b"RTSP? no\r\n\r\n", (False, "the reply is not valid HTTP")),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 10**5, (False, "the reply is not valid HTTP")),
        (b"", (False, "the connection closed before a reply")),
    ],
    ids=["ok", "empty", "error", "garbage", "huge header", "hang-up"],
)
async def test_http_replies(reply, expected):
    async with http_server(reply) as (port, _):
        assert await verdict(port, {"type": "HTTP"}) == expected


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_http_sends_the_path_and_name(host):
    check = {"type": "HTTP", "path": "//app.test/ready?full=1", "serverName": "app.test"}
    async with http_server(host=host) as (port, requests):
        assert await verdict(port, check, host=host) == PASSED
    assert requests[0].startswith(b"GET //app.test/ready?full=1 HTTP/1.1\r\nHost: app.test\r\n")


@pytest.mark.parametrize("size", [10, 10**6])
async def test_http_does_not_wait_for_the_end_of_a_stream(size):
    async with http_server(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * size, endless=True) as (port, _):
        assert await verdict(port, {"type": "HTTP", "timeout": 2}) == PASSED


async def test_probes_follow_no_redirect_and_no_proxy(monkeypatch):
    async with http_server() as (elsewhere, strays):
        url = f"http://127.0.0.1:{elsewhere}/"
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        async with http_server(f"HTTP/1.1 302 Found\r\nLocation: {url}\r\n\r\n".encode()) as found:
            assert await verdict(found[0], {"type": "HTTP"}) == PASSED
        async with grpc_server() as (port, _):
            assert await verdict(port, {"type": "GRPC"}) == PASSED
    assert strays == []


@pytest.mark.parametrize("kind", ["HTTP", "HTTPS", "GRPC"])
async def test_a_closed_or_mute_port_fails(kind):
    with bound() as closed:
        passed, finding = await verdict(closed.getsockname()[1], {"type": kind})
    assert not passed
    assert "connection refused" in finding
    mute = Listener()
    assert await verdict(mute.port, {"type": kind, "timeout": 0.1}) == (False, "timed out")


@pytest.mark.parametrize(
    ("host", "service", "expected"),
    [
        ("127.0.0.1", None, PASSED),
        ("::1", None, PASSED),
        ("127.0.0.1", "sick", (False, "not serving")),
        ("127.0.0.1", "absent", (False, "NOT_FOUND")),
    ],
)
async def test_grpc(host, service, expected):
    async with grpc_server(host=host) as (port, _):
        assert await verdict(port, {"type": "GRPC", "grpcService": service}, host=host) == expected


async def test_https_without_an_authority_takes_any_certificate(pki):
    async with http_server(pki=pki, mutual=False) as (port, _):
        assert await verdict(port, {"type": "HTTPS"}) == PASSED


@pytest.mark.parametrize("kind", TLS_SERVERS)
async def test_both_ends_verify_certificates(kind, pki):
    async with TLS_SERVERS[kind](pki=pki) as (port, _):

        async def check(**keys):
            return await verdict(port, {"type": kind, "tlsFiles": files(pki)} | keys)

        assert await check() == PASSED
        assert await check(serverName="app.test") == PASSED
        for passed, finding in (
            await check(serverName="other.test"),
            await check(tlsFiles=files(pki, ca="stranger")),
        ):
            assert not passed
            assert "certificate" in finding
        assert not (await check(tlsFiles=files(pki, client="stranger")))[0]
        assert not (await check(tlsFiles={"ca": pki / "ca.crt"}))[0]


@pytest.mark.parametrize("kind", TLS_SERVERS)
async def test_rotated_files_are_picked_up(kind, pki, tmp_path):
    def install(name, *suffixes):
        for suffix in suffixes:
            shutil.copy(pki / f"{name}.{suffix}", tmp_path / f"client.{suffix}")

    shutil.copy(pki / "ca.crt", tmp_path)
    install("stranger", "crt", "key")
    check = QUICK | {"type": kind, "tlsFiles": files(tmp_path)}
    async with (
        TLS_SERVERS[kind](pki=pki) as (port, _),
        monitoring(roster([port], check)) as monitor,
    ):
        assert up(monitor) == [False]
        install("client", "crt", "key")
        await until(lambda: up(monitor) == [True])
        install("stranger", "crt")  # halfway: the last good pair goes on
        assert await verdict(port, check) == PASSED
        install("stranger", "key")
        await until(lambda: up(monitor) == [False])


@pytest.mark.parametrize("make", [lambda path: None, os.mkfifo, lambda path: path.write_text("x")])
async def test_unusable_files_are_named_as_the_cause(make, tmp_path):
    make(path := tmp_path / "ca.crt")
    server = Listener()
    passed, finding = await verdict(server.port, {"type": "HTTPS", "tlsFiles": {"ca": path}})
    assert not passed
    assert finding.startswith("cannot use tlsFiles: ")


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"send": "ping", "expect": "PING"}, PASSED),
        ({"send": "ping", "expect": "pong"}, (False, "the reply lacks the expected text")),
        ({"timeout": 0.1}, PASSED),
        ({"timeout": 0.1, "expect": "pong"}, (False, "timed out")),
    ],
)
async def test_udp(check, expected):
    class Shout(asyncio.DatagramProtocol):
        def datagram_received(self, data, peer):
            if data:
                transport.sendto(data.upper(), peer)

    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_datagram_endpoint(Shout, ("127.0.0.1", 0))
    port = transport.get_extra_info("sockname")[1]
    assert await verdict(port, {"type": "UDP"} | check) == expected
    transport.close()


async def test_a_stall_does_not_turn_a_silent_pass_into_a_timeout():
    with socket.socket(type=socket.SOCK_DGRAM) as mute:
        mute.bind(("127.0.0.1", 0))
        loop = asyncio.get_running_loop()

        def stall():
            loop.remove_reader(mute)
            time.sleep(0.3)

        loop.add_reader(mute, stall)
        assert await verdict(mute.getsockname()[1], {"type": "UDP", "timeout": 0.1}) == PASSED


async def test_udp_port_unreachable_fails():
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        claim.bind(("127.0.0.1", 0))
        claim.connect(claim.getsockname())  # so it keeps the port, but hears no one else
        port = claim.getsockname()[1]
        assert await verdict(port, {"type": "UDP"}) == (False, "connection refused")


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        ({"path": "/ready"}, "path needs type HTTP or HTTPS"),
        ({"type": "HTTP", "tlsFiles": {"ca": "ca.crt"}}, "tlsFiles needs type HTTPS or GRPC"),
        ({"type": "HTTP", "path": "ready"}, "a path such as /healthz"),
        ({"type": "HTTP", "path": "/a\r\nX: y"}, "a path such as /healthz"),
        ({"type": "GRPC", "tlsFiles": {"key": "a.key"}}, "key needs cert"),
        ({"interval": "1ms"}, "0.1"),
        ({"port": "70000"}, "65535"),
        ({"port": 0}, "65535"),
    ],
)
def test_a_wrong_check_is_refused(check, complaint):
    with pytest.raises(InvalidError, match=complaint):
        validate(HealthCheck, check)


def test_a_check_survives_a_round_trip():
    check = validate(HealthCheck, {"type": "grpc", "port": "2379", "timeout": "500ms", "tls": "on"})
    assert (check.port, check.timeout, check.tls) == (2379, 0.5, True)
    assert HealthCheck.model_validate_json(check.model_dump_json()) == check
