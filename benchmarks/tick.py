"""Time placement's tick while sessions come and go and every reading changes.

Each backend has its own CPU and memory, a GPU shared with three others, and the node's two gauges.

    .venv/bin/python benchmarks/tick.py
"""

import time
from ipaddress import IPv4Address

import numpy as np

from dispatcher.model.load import Gauge, Loads
from dispatcher.model.plan import Counts, Delivery, Member, Roster
from dispatcher.model.service import Backend, Port, Service
from dispatcher.placement import Placer

GAUGES = [Gauge.CPU, Gauge.MEMORY, Gauge.GPU, Gauge.NODE_CPU, Gauge.NODE_MEMORY]
WARM_UP, TICKS = 200, 300


def roster(number, size):
    rows = range(number * size, (number + 1) * size)
    backends = [
        Backend(name=f"pod-{row}", addresses=[IPv4Address("10.0.0.1") + row]) for row in rows
    ]
    service = Service(
        name=f"service-{number}", vips=["192.0.2.1"], ports=[Port(port=80)], backends=backends
    )
    members = [Member(row, each, Delivery.LOCAL) for row, each in zip(rows, backends, strict=True)]
    return Roster(service, tuple(members), {number: tuple(rows)})


def timed(function, *arguments):
    began = time.thread_time()
    function(*arguments)
    return 1000 * (time.thread_time() - began)


def measure(services, size):
    random, placer, rows = np.random.default_rng(1), Placer(), services * size
    for number in range(services):
        placer.watch(roster(number, size))
    loads = Loads.unknown(rows)
    loads.expected[:, GAUGES], loads.size[:, GAUGES] = True, 1
    loads.device[:, [Gauge.CPU, Gauge.MEMORY]] = np.arange(rows)[:, None] + 1
    loads.device[:, Gauge.GPU] = np.arange(rows) // 4 + 1
    loads.device[:, [Gauge.NODE_CPU, Gauge.NODE_MEMORY]] = 1
    counts, up = Counts(*np.zeros((7, rows), np.int64)), np.ones(rows, bool)

    def tick(number):
        starts = random.poisson(0.02, rows)
        counts.started[:] += starts
        counts.sessions[:] += starts - random.binomial(counts.sessions, 0.002)
        noise = random.normal(0, 0.01, (rows, len(GAUGES)))
        loads.usage[:, GAUGES] = 0.1 + 0.04 * counts.sessions[:, None] + noise
        loads.taken[:] = number / 10
        return timed(placer.tick, number / 10, loads, counts, up)

    ticks = [tick(number) for number in range(WARM_UP + TICKS)][WARM_UP:]
    placer.watch(roster(0, size))
    print(
        f"{services:8} {size:8} {np.mean(ticks):6.2f} {np.percentile(ticks, 99):6.2f}"
        f" {tick(WARM_UP + TICKS):14.2f} {timed(placer.verdicts, 'service-0'):9.2f}"
        f" {timed(placer.learned):8.2f}"
    )


if __name__ == "__main__":
    print("Milliseconds of CPU")
    print("services backends   mean    p99 after a change  verdicts  learned")
    for shape in [(10, 10), (100, 100), (1, 4096), (1000, 10)]:
        measure(*shape)
