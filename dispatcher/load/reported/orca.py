"""ORCA load reports, from gRPC's out-of-band stream or from an HTTP header."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from dispatcher.load.meter import RESOURCES, ReadError, Reading
from dispatcher.load.reported import orca_messages
from dispatcher.load.reported.network import Network, PolledMeter, RemoteMeter
from dispatcher.model.load import Gauge, Orca
from dispatcher.model.service import Address

STREAM = "/xds.service.orca.v3.OpenRcaService/StreamCoreMetrics"
HEADER = "endpoint-load-metrics"
MAX_REPORT = 16 << 10
MAX_BURST = 100
MAX_RATE = 25  # reports a second, once the burst is used up
FLOOD_COST = 0.05  # what a burst takes to read; it delays the next attempt by seconds
MAX_SILENCE = 75.0  # gRPC's servers report at most every 30 s, unless configured otherwise

_GAUGES = {
    spelling: gauge
    for resource, gauge in RESOURCES.items()
    for spelling in (resource.value, resource.name.lower())
}


class _OrcaMeter(RemoteMeter):
    kind = "orca"

    def __init__(self, address: Address, spec: Orca) -> None:
        super().__init__(address, spec)
        self._path = spec.path or ""
        self._given: set[str] = set()

    def interpret(self, report: Any) -> Reading:
        # proto3 leaves zeros out. So a missing field is zero if the backend has given it before,
        # and unknown if it never has.
        self._given.update(field.name for field, _ in report.ListFields())
        reading, device = Reading(), (self.name, self._path)
        if self._given & {"application_utilization", "cpu_utilization"}:
            reading.add(Gauge.CPU, report.application_utilization or report.cpu_utilization, device)
        if "mem_utilization" in self._given:
            reading.add(Gauge.MEMORY, report.mem_utilization, device)
        named = {name: getattr(report, name) for name in self._given & {"rps_fractional", "eps"}}
        for name, number in {**named, **report.named_metrics, **report.utilization}.items():
            if isinstance(name, str):  # bytes, if it is not UTF-8
                reading.add(_GAUGES.get(name, name), number, device)
        return reading


class OrcaStreamMeter(_OrcaMeter):
    async def readings(self, network: Network) -> AsyncGenerator[Reading]:
        import grpc

        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", MAX_REPORT),
            ("grpc.use_local_subchannel_pool", 1),  # or it inherits the last attempt's backoff
        ]
        scheme = "ipv6" if self.authority.startswith("[") else "ipv4"
        async with grpc.aio.insecure_channel(f"{scheme}:{self.authority}", options) as channel:
            stream: Any = channel.unary_stream(STREAM)
            self.cost = 0
            call = stream(orca_messages.request(network.interval(self)))
            allowance, last = float(MAX_BURST), None
            try:
                while True:
                    async with asyncio.timeout(MAX_SILENCE):
                        message = await call.read()
                    if not isinstance(message, bytes):
                        raise ReadError("the stream ended")
                    now = time.monotonic()
                    gap, last = now - (last or now), now
                    allowance = min(allowance + gap * MAX_RATE, MAX_BURST) - 1
                    if allowance < 0:
                        self.cost = FLOOD_COST
                        raise ReadError(f"over {MAX_RATE} reports a second")
                    reading = self.interpret(orca_messages.Report.FromString(message))
                    reading.lasts = min(2.5 * gap, MAX_SILENCE)
                    yield reading
            except grpc.aio.AioRpcError as error:
                raise ReadError(f"{error.code().name}: {error.details()}") from None
            except TimeoutError:
                raise ReadError(f"no report for {MAX_SILENCE:g} s") from None
            except DecodeError:
                raise ReadError("the message is not an ORCA report") from None


class OrcaHeaderMeter(_OrcaMeter, PolledMeter):
    async def poll(self, network: Network) -> Reading:
        async with network.get(self, self._path, {f"{HEADER}-format": "TEXT"}) as response:
            return self.interpret(parse_headers(response.headers))


def parse_headers(headers: Mapping[str, str]) -> Any:
    if binary := headers.get(f"{HEADER}-bin"):
        header = f"BIN {binary}"
    elif not (header := headers.get(HEADER) or headers.get(f"{HEADER}-json", "")):
        raise ReadError(f"the reply has no {HEADER} header")
    form, _, body = header.partition(" ")
    report = orca_messages.Report()
    try:
        if form == "BIN":
            return report.FromString(base64.b64decode(body + "=="))  # gRPC drops the padding
        if form == "JSON":
            return json_format.Parse(body, report, ignore_unknown_fields=True)
        if form == "TEXT":
            return json_format.ParseDict(_nest(body), report, ignore_unknown_fields=True)
    except (ValueError, DecodeError, json_format.ParseError):
        pass
    raise ReadError(f"expected an ORCA report as TEXT, JSON or BIN, but got {header[:60]!a}")


def _nest(text: str) -> dict[str, Any]:
    """`eps=1, named_metrics.fps=30` is `{"eps": 1, "named_metrics": {"fps": 30}}`."""
    scalars: dict[str, float] = {}
    maps: dict[str, dict[str, float]] = {}
    for pair in filter(str.strip, text.split(",")):
        name, number = pair.strip().split("=")
        field, _, key = name.partition(".")
        if key:
            maps.setdefault(field, {})[key] = float(number)
        else:
            scalars[field] = float(number)
    return {**scalars, **maps}
