"""A metric on a page in Prometheus's text format."""

import math
import re
import time
from collections.abc import Callable, Mapping

from prometheus_client.parser import text_string_to_metric_families

from dispatcher.load.meter import RESOURCES, Key, ReadError, Reading
from dispatcher.load.rate import Rates
from dispatcher.load.reported.network import Network, PolledMeter
from dispatcher.model.load import Prometheus
from dispatcher.model.policy import Target
from dispatcher.model.service import Address

MAX_PAGE = 4 << 20
MAX_SERIES_TEXT = 32 << 10  # of one metric: the parser is slow, and runs in the event loop

_PLAIN = re.compile(r'[^"\\\n]+').fullmatch  # a label value that is written without escapes

_Labels = frozenset[tuple[str, str]]


class _Metric:
    """The worst of the series that have one name and some labels."""

    def __init__(self, name: str, labels: Mapping[str, str], worst: Callable[..., float]) -> None:
        self._name, self._labels, self._worst = name, frozenset(labels.items()), worst
        self._lines = re.compile(rb"\n" + re.escape(name.encode()) + rb"[{ \t][^\n]*")
        self._hints = [f'{key}="{labels[key]}"'.encode() for key in labels if _PLAIN(labels[key])]
        self._rates: dict[_Labels, Rates] = {}

    def read(self, page: bytes | bytearray, now: float) -> float:
        series = self._series(page)
        if not series:
            with_labels = " with those labels" if self._labels else ""
            raise ReadError(f"the page has no {self._name}{with_labels}")
        if any(map(math.isnan, series.values())):
            return math.nan
        if not self._name.endswith("_total"):
            return self._worst(series.values())
        self._rates = {labels: self._rates.get(labels) or Rates() for labels in series}
        rates = [self._rates[labels].update(now, (total,)) for labels, total in series.items()]
        if not any(rates):
            raise ReadError(f"measuring the rate of {self._name}")
        return self._worst(rate[0] for rate in rates if rate)

    def _series(self, page: bytes | bytearray) -> dict[_Labels, float]:
        lines = self._lines.findall(page)
        for hint in self._hints:
            lines = [line for line in lines if hint in line]
        if len(text := b"".join(lines)) > MAX_SERIES_TEXT:
            raise ReadError(f"the series of {self._name} take over {MAX_SERIES_TEXT >> 10} KiB")
        try:
            return {
                labels: float(sample.value)
                for family in text_string_to_metric_families(text.decode())
                for sample in family.samples
                if (labels := frozenset(sample.labels.items())) >= self._labels
            }
        except (ValueError, IndexError):
            raise ReadError(f"{self._name} is not in Prometheus's text format") from None


class PrometheusMeter(PolledMeter):
    kind = "prometheus"

    def __init__(self, address: Address, spec: Prometheus, target: Target | None) -> None:
        super().__init__(address, spec)
        self._spec = spec
        self._device = (self.name, spec.path, spec.metric, frozenset(spec.labels.items()))
        self._metrics: dict[Key, _Metric] = {}
        self.promises = (RESOURCES[spec.resource],) if spec.metric else ()
        if spec.metric:
            self._metrics[RESOURCES[spec.resource]] = _Metric(spec.metric, spec.labels, max)
        if target:
            worst = max if target.at_least is None else min
            self._metrics[target.metric] = _Metric(target.metric, {}, worst)
            self.identity = (self.identity, target.metric, worst)

    async def poll(self, network: Network) -> Reading:
        page = bytearray(b"\n")
        accept = {"Accept": "text/plain;version=0.0.4"}
        async with network.get(self, self._spec.path, accept) as response:
            async for chunk in response.content.iter_any():
                page += chunk
                if len(page) > MAX_PAGE:
                    self.cost = 0.005  # about what receiving it took
                    raise ReadError(f"the page is over {MAX_PAGE >> 20} MiB")
        reading, now, started = Reading(), time.monotonic(), time.thread_time()
        for key, metric in self._metrics.items():
            try:
                number = metric.read(page, now)
            except ReadError as error:
                reading.refuse(key, str(error))
            else:
                full = 1 if isinstance(key, str) else self._spec.full
                reading.add(key, number / full, self._device)
        self.cost = time.thread_time() - started
        return reading
