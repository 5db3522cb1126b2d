"""How long each command and path takes on a real daemon, at the usual size and far above it.

sudo .venv/bin/python -m benchmarks.api
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import yaml

from dispatcher.lab import Dispatcher, Lab, Site, wait_for

SERVICE = "/v1/services/s0"


def service(number: int, backends: int, weight: int = 1) -> dict[str, Any]:
    return {
        "name": f"s{number}",
        "vips": ["192.0.2.10"],
        "ports": [{"port": 1000 + number}],
        "backends": [
            {"name": f"b{n}", "address": f"198.18.0.{100 + n}", "weight": weight}
            for n in range(backends)
        ],
        "policy": {"healthCheck": {"type": "None"}},
    }


def timed(action: Callable[[], object], rounds: int) -> list[float]:
    action()
    times = []
    for _ in range(rounds):
        time.sleep(0.002)  # Stay under the limit on the request rate.
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return times


def edits(daemon: Dispatcher, backends: int, rounds: int) -> Iterator[float]:
    """From replacing the file, until the daemon shows a change that it has given the kernel."""
    for weight in range(2, 2 + rounds):
        daemon.config["services"][0] = service(0, backends, weight)
        draft = daemon.directory / "draft"
        draft.write_text(yaml.dump(daemon.config, Dumper=yaml.CSafeDumper))
        began = time.perf_counter()
        draft.replace(daemon.config_file)
        wait_for(lambda weight=weight: daemon.backends("s0")["b1"]["weight"] == weight)
        yield time.perf_counter() - began


def measure(services: int, backends: int) -> Iterator[tuple[str, list[float], float]]:
    """Yields a name, its times, and the CPU seconds for each call."""
    with Lab() as lab:
        daemon = Site(lab, pods=0).start(*(service(n, backends) for n in range(services)))
        process, weights = psutil.Process(daemon.process.pid), itertools.cycle([1, 2])

        def cpu() -> float:
            """Of the daemon, and of the commands that have ended."""
            return sum(process.cpu_times()[:2]) + sum(psutil.Process().cpu_times()[2:4])

        backend = f"{SERVICE}/backends/b0"
        actions: dict[str, tuple[int, Callable[[], object]]] = {
            f"GET {path}": (rounds, lambda path=path: daemon.api.get(path).raise_for_status())
            for path, rounds in {
                "/healthz": 300,
                "/v1/node": 300,
                SERVICE: 300,
                "/v1/flows": 50,
                "/v1/services": 5,
                "/metrics": 5,
                "/": 10,
            }.items()
        }
        actions |= {
            "PUT load": (300, lambda: daemon.put(f"{backend}/load", {"cpu": 0.1})),
            "POST placements": (300, lambda: daemon.request("POST", f"{SERVICE}/placements")),
            "PUT override": (
                20,
                lambda: daemon.put(f"{backend}/override", {"weight": next(weights)}),
            ),
            "PUT a Service": (
                20,
                lambda: daemon.put(
                    f"/v1/services/s{services}", service(services, backends, next(weights))
                ),
            ),
        }
        commands = ["--help", "status", "status s0", "explain s0", "top", "flows", "undrain s0 b0"]
        for command in [*commands, f"check {daemon.config_file}"]:
            name = f"headroom {command.partition(' /')[0]}"
            actions[name] = (5, lambda command=command: daemon.cli(command))
        for name, (rounds, action) in actions.items():
            before = cpu()
            times = timed(action, rounds)
            yield name, times, (cpu() - before) / (rounds + 1)
        before = cpu()
        times = list(edits(daemon, backends, 8))
        yield "an edit to the file", times, (cpu() - before) / 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["10x10", "100x100"], metavar="SERVICESxBACKENDS"
    )
    for size in parser.parse_args().sizes:
        print(f"\n{size:28} {'median ms':>10} {'p99 ms':>10} {'CPU ms':>14}")
        for name, times, cpu in measure(*map(int, size.split("x"))):
            median, worst = np.percentile(times, [50, 99]) * 1000
            print(f"{name:28} {median:10.1f} {worst:10.1f} {cpu * 1000:14.1f}", flush=True)


if __name__ == "__main__":
    main()
