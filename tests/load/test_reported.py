import asyncio
import base64
import struct
import time
from contextlib import suppress
from ipaddress import ip_address

import grpc
import prometheus_client
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.load.meter import ReadError
from dispatcher.load.reported import network, orca
from dispatcher.load.reported.agent import AgentMeter
from dispatcher.model.load import Agent, Gauge, Orca
from dispatcher.model.plan import Delivery

LOOPBACK = ip_address("127.0.0.1")
FPS = {"target": {"metric": "fps", "atLeast": 25}}


class Server:
    """Answers each connection with `reply`, or says nothing while that is None."""

    def __init__(self, rig, reply, *, until=b"\r\n\r\n", address="127.0.0.1"):
        self.reply, self.requests, self._until = reply, [], until
        self.listener = rig.run(asyncio.start_server(self._answer, address, 0))
        self.spec = {"port": self.listener.sockets[0].getsockname()[1], "interval": 0.1}

    async def _answer(self, reader, writer):
        with suppress(OSError, EOFError):
            self.requests.append(self._until and await reader.readuntil(self._until))
            if self.reply is None:
                await reader.read()
            else:
                writer.write(self.reply() if callable(self.reply) else self.reply)
                await writer.drain()
        writer.close()


@pytest.fixture
def serve(rig):
    servers = []

    def serve(reply, **options):
        servers.append(Server(rig, reply, **options))
        return servers[-1]

    yield serve
    for server in servers:
        rig.call(server.listener.close)


def http(body="", status="200 OK", header="X: y"):
    return f"HTTP/1.1 {status}\r\nConnection: close\r\n{header}\r\n\r\n{body}".encode()


def double(field, number):
    return struct.pack("<Bd", field << 3 | 1, number)


def entry(field, name, number):
    """One entry of a map<string, double>, encoded without the code under test."""
    body = bytes([0x0A, len(name)]) + name.encode() + double(2, number)
    return bytes([field << 3 | 2, len(body)]) + body


@pytest.fixture
def orca_server(rig):
    """A real gRPC server that streams `report` every `pause` seconds."""

    class State:
        report, pause, requests = b"", 0.05, []

    async def stream(request, context):
        State.requests.append(request)
        while True:
            yield State.report
            await asyncio.sleep(State.pause)

    async def start():
        server = grpc.aio.server()
        methods = {"StreamCoreMetrics": grpc.unary_stream_rpc_method_handler(stream)}
        service = "xds.service.orca.v3.OpenRcaService"
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        State.spec = {"port": server.add_insecure_port("127.0.0.1:0"), "interval": 0.25}
        await server.start()
        return server

    State.server = rig.run(start())
    yield State
    rig.run(State.server.stop(0))


def test_an_orca_stream_is_shared_and_followed(rig, orca_server):
    orca_server.report = (
        double(1, 0.4) + double(2, 0.5) + entry(5, "gpu", 0.9) + entry(8, "fps", 24)
    )
    load = {"orca": orca_server.spec}
    rig.watch(None, delivery=Delivery.NAT, policy={"load": load} | FPS)
    rig.watch(load, name="other", first=1, delivery=Delivery.NAT)
    loads = rig.until(lambda known: known == {"cpu": 0.4, "memory": 0.5, "gpu": 0.9, "target": 24})
    assert loads.known(1) == {"cpu": 0.4, "memory": 0.5, "gpu": 0.9}
    assert loads.device[0, Gauge.CPU] == loads.device[1, Gauge.CPU] > 0
    assert orca_server.requests == [bytes.fromhex("0a051080e59a77")]  # 250,000,000 ns

    orca_server.report = double(1, 0.4) + double(9, 1.2)  # and memory is zero, so is left out
    rig.until(lambda known: known == {"cpu": 1.2, "memory": 0})
    rig.run(orca_server.server.stop(0))
    assert rig.until(lambda known: not known).expected[0, Gauge.CPU]
    assert rig.problems(1)[0].startswith("orca 127.0.0.1:")


@pytest.mark.parametrize(
    ("report", "pause", "cause"),
    [
        (double(1, 85), 0.05, "cpu is 85; expected a fraction such as 0.85"),
        (double(1, -0.5), 0.05, "cpu is -0.5"),
        (double(1, float("nan")), 0.05, "cpu is nan"),
        (b"\xff\xff", 0.05, "not an ORCA report"),
        (double(1, 0.5) * 10_000, 0.05, "RESOURCE_EXHAUSTED"),
        (double(1, 0.5), 0, "reports a second"),
    ],
    ids=["percent", "negative", "nan", "garbage", "huge", "flood"],
)
def test_bad_orca_reports_are_unknown(rig, orca_server, report, pause, cause):
    orca_server.report, orca_server.pause = report, pause
    rig.watch({"orca": orca_server.spec})
    loads = rig.problem(cause)
    assert "cpu" not in loads.known(0)
    assert loads.expected[0, Gauge.CPU]


def test_an_empty_orca_report_is_not_an_idle_backend():
    meter = orca.OrcaStreamMeter(LOOPBACK, Orca(port=1))
    assert meter.interpret(orca.orca_messages.Report()).values == {}


BINARY = base64.b64encode(double(1, 0.3) + entry(8, "fps", 30)).decode().rstrip("=")


@pytest.mark.parametrize(
    "header",
    [
        "endpoint-load-metrics: TEXT cpu_utilization=0.3, eps=1,named_metrics.fps=30, new=1",
        'Endpoint-Load-Metrics: JSON {"cpu_utilization": 0.3, "named_metrics": {"fps": 30}}',
        'endpoint-load-metrics-json: JSON {"cpuUtilization": 0.3, "namedMetrics": {"fps": 30}}',
        f"endpoint-load-metrics: BIN {BINARY}",
        f"endpoint-load-metrics-bin: {BINARY}",
    ],
)
def test_orca_headers(rig, serve, header):
    server = serve(http(header=header))
    rig.watch({"orca": server.spec | {"path": "/load"}}, delivery=Delivery.NAT, policy=FPS)
    rig.until(lambda known: known == {"cpu": 0.3, "target": 30})
    assert server.requests[0].startswith(b"GET /load ")


PIECES = ["cpu_utilization", "named_metrics", "utilization", ".gpu", "=", ",", "0.5", "nan", "-1"]


@given(
    st.sampled_from(["TEXT ", "JSON ", "BIN ", ""]),
    st.lists(st.sampled_from([*PIECES, *'{}[]":', "\x1b"]) | st.text(max_size=3)).map("".join),
)
def test_any_header_gives_sound_values_or_a_printable_cause(form, body):
    meter = orca.OrcaHeaderMeter(LOOPBACK, Orca(port=1, path="/"))
    try:
        reading = meter.interpret(orca.parse_headers({orca.HEADER: form + body}))
    except ReadError as error:
        assert str(error).isprintable()
    else:
        assert all(
            0 <= value.usage <= 2 for key, value in reading.values.items() if key in [*Gauge]
        )


@pytest.mark.parametrize(
    ("replies", "usage"),
    [
        (["75%\n"], 0.25),
        (["UP,ready\t10% maxconn:30\r\n"], 0.9),
        (["150%"], 0),
        (["up\n"], None),
        (["down # 90% of disks are full\n"], 1),
        (["60%\n", "drain\n", "up 80%\n"], 1),
        (["60%\n", "drain\n", "ready\n"], 0.4),
        (["maint\n", "ready\n"], None),
    ],
)
def test_agent_replies(replies, usage):
    meter = AgentMeter(LOOPBACK, Agent(port=1))
    *_, reading = map(meter.interpret, replies)
    expected = [] if usage is None else [pytest.approx(usage)]
    assert [value.usage for value in reading.values.values()] == expected


def test_an_agent_over_ipv6(rig, serve):
    server = serve(b"up 30%\n", until=b"\n", address="::1")
    rig.watch({"agent": server.spec | {"send": "load?\n", "resource": "gpu"}}, address="::1")
    rig.until(lambda known: known["gpu"] == 0.7)
    assert server.requests[0] == b"load?\n"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"", "expected a weight"),
        (b"up -5%\n", "expected a weight"),
        (b"0.85\x1b[2J\n", r"got '0.85\x1b[2J'"),
        (b"9" * 100_000, "over 1024 bytes"),
        (None, "no whole reply"),
    ],
    ids=["empty", "negative", "no-percent", "huge", "silent"],
)
def test_bad_agents_are_unknown_and_stall_no_other(rig, serve, monkeypatch, reply, cause):
    monkeypatch.setattr(network, "TIMEOUT", 0.3)
    bad, good = serve(reply, until=None), serve(b"50%\n", until=None)
    rig.watch({"agent": bad.spec}, {"agent": good.spec})
    assert "cpu" not in rig.problem(cause).known(0)
    rig.until(lambda known: known["cpu"] == 0.5, row=1)


def test_the_measurement_takes_over_when_a_report_fails(rig, serve, lab):
    server = serve(b"10%\n", until=None)
    rig.watch(
        {"pid": lab.spawn("sleep 60", name="idle").pid}, policy={"load": {"agent": server.spec}}
    )
    rig.until(lambda known: known["cpu"] == 0.9 and "memory" in known)
    server.reply = b"nonsense\n"
    rig.until(lambda known: known["cpu"] == 0)


def test_a_prometheus_page_gives_load_and_the_worst_target(rig, serve):
    registry = prometheus_client.CollectorRegistry()
    busy = prometheus_client.Gauge("busy", "", ["gpu", "note"], registry=registry)
    for gpu, percent in {"0": 40, "1": 90}.items():
        busy.labels(gpu, 'a "}" b').set(percent)
    prometheus_client.Gauge("busy_peak", "", registry=registry).set(100)
    fps = prometheus_client.Gauge("fps", "", ["camera"], registry=registry)
    fps.labels("door").set(30)
    fps.labels("yard").set(12)
    server = serve(http(prometheus_client.generate_latest(registry).decode()))
    spec = server.spec | {"metric": "busy", "resource": "gpu", "full": 100}
    one = spec | {"labels": {"gpu": "0", "note": 'a "}" b'}}
    specs = [{"prometheus": each} for each in (spec, one, server.spec)]
    rig.watch(*specs, delivery=Delivery.NAT, policy=FPS)
    rig.until(lambda known: known == {"gpu": 0.9, "target": 12})
    rig.until(lambda known: known == {"gpu": 0.4, "target": 12}, row=1)
    rig.until(lambda known: known == {"target": 12}, row=2)


def test_a_prometheus_counter_gives_its_rate(rig, serve):
    server = serve(lambda: http(f"cpu_seconds_total {time.monotonic() * 3}\n"))
    rig.watch({"prometheus": server.spec | {"metric": "cpu_seconds_total", "full": 4}})
    rig.until(lambda known: 0.7 < known["cpu"] < 0.8)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (http("busy 85\n"), "cpu is 85; expected a fraction"),
        (http('busy{a="1"} 0.1\nbusy{a="2"} NaN\n'), "cpu is nan"),
        (http("busy lots\n"), "not in Prometheus's text format"),
        (http("<html>"), "the page has no busy"),
        (http("busy 0.1\n" * 10_000), "take over 32 KiB"),
        (http("# padding\n" * 500_000), "over 4 MiB"),
        (http("busy 0.1\n", status="503 Busy"), "HTTP status 503"),
        (b"SSH-2.0\r\n\r\n", "not HTTP"),
        (None, "no whole reply"),
    ],
    ids=["percent", "nan", "text", "absent", "series", "huge", "status", "not-http", "silent"],
)
def test_bad_pages_are_unknown(rig, serve, monkeypatch, reply, cause):
    if reply is None:
        monkeypatch.setattr(network, "TIMEOUT", 0.2)
    rig.watch({"prometheus": serve(reply).spec | {"metric": "busy", "path": "/m?token=secret"}})
    loads = rig.problem(cause)
    assert "cpu" not in loads.known(0)
    assert loads.expected[0, Gauge.CPU]
    assert "secret" not in str(rig.problems())


def test_neither_redirects_nor_proxies_lead_elsewhere(rig, serve, orca_server, monkeypatch):
    elsewhere = serve(http("busy 0.1\n"))
    url = f"http://127.0.0.1:{elsewhere.spec['port']}"
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, url)
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    redirect = serve(http(status="302 Found", header=f"Location: {url}/metrics"))
    orca_server.report = double(1, 0.5)
    rig.watch({"prometheus": redirect.spec | {"metric": "busy"}}, {"orca": orca_server.spec})
    rig.problem("HTTP status 302")
    rig.until(lambda known: known["cpu"] == 0.5, row=1)
    assert elsewhere.requests == []


def test_eager_meters_are_slowed_before_patient_ones():
    async def intervals():
        net = network.Network(lambda *_: None)
        meters = [AgentMeter(LOOPBACK, Agent(port=1, interval=each)) for each in [1] + [0.1] * 99]
        for meter in meters:
            net.add(meter)
        result = net.interval(meters[0]), net.interval(meters[1])
        for meter in meters:  # before any has run
            net.remove(meter)
        await net.close()
        return result

    assert asyncio.run(intervals()) == (1, 100 / network.MAX_RATE)
