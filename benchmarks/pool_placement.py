"""Whether three nodes that take sessions at once place them as well as one.

    sudo .venv/bin/python -m benchmarks.pool_placement

Equal sites get the same sessions: one node with six backends, and three nodes with two each, which
take turns as the entry. Connections are real. GPU load is what a backend's sessions add up to, and
is pushed every 200 ms. Nodes' own CPU is hidden from them, since here they all share one machine.
"""

import math
import random
import time
from collections import Counter
from pathlib import Path

import typer
from rich.console import Console
from rich.table import Table

from dispatcher.lab import Dispatcher, Lab
from dispatcher.lab.dispatcher import installed_headroom
from tests.pool.pools import Rig

SIZES = 10, 40, 20, 10, 40, 20
COSTS, ODDS = (1, 2.2, 9), (0.45, 0.45, 0.1)
STEP, STAY = 0.2, 10
IDLE_MACHINE = """#!/bin/sh
exec unshare --mount sh -c 'mount --bind "$0" /proc/stat && exec "$@"' {stat} {headroom} "$@"
"""


class Side:
    def __init__(self, lab, nodes, algorithm, executable):
        self.name = f"{algorithm}, {nodes} node{'s' * (nodes > 1)}"
        pool = self.pool = Rig(lab, nodes=nodes, pods=len(SIZES) // nodes)
        for name, node in pool.nodes.items():
            config = pool.config(name, pool.service(policy={"algorithm": algorithm}))
            pool.daemons[name] = Dispatcher(node, config, executable=executable).start()
        pool.wait_for_backends()
        self.sizes = dict(zip((pod.name for pod in self.pool.site.pods), SIZES, strict=True))
        self.sessions, self.samples, self.overloaded = [], 0, 0

    def admit(self, number, cost, until):
        vips = [vip for vip, _ in self.pool.entries.values()]
        return self.pool.site.connect(vips[number % len(vips)]), cost, until

    def step(self, now, arrivals, *, is_scored):
        opened = [self.admit(*each) for each in arrivals]
        self.sessions += [(s, s.who().name, cost, until) for s, cost, until in opened]
        for session, *_, until in self.sessions:
            if until <= now:
                session.close()
        self.sessions = [each for each in self.sessions if each[-1] > now]
        used = Counter()
        for _, backend, cost, _ in self.sessions:
            used[backend] += cost / self.sizes[backend]
        for backend in self.sizes:
            daemon = self.pool.daemons[self.pool.home_of(backend)]
            daemon.put(f"/v1/services/echo/backends/{backend}/load", {"gpu": min(used[backend], 1)})
        if is_scored:
            self.samples += len(self.sessions)
            self.overloaded += sum(used[backend] > 1 for _, backend, *_ in self.sessions)


def on_an_idle_machine(lab):
    """A `headroom` command for which /proc/stat stands still."""
    stat, command = lab.directory / "stat", lab.directory / "headroom"
    stat.write_text(Path("/proc/stat").read_text())
    command.write_text(IDLE_MACHINE.format(stat=stat, headroom=installed_headroom()))
    command.chmod(0o755)
    return command


def play(sides, chance, *, seconds, load, burst):
    mean_cost = sum(cost * odds for cost, odds in zip(COSTS, ODDS, strict=True))
    rate, coming, number = load * sum(SIZES) / mean_cost / STAY / burst, 0, 0
    began = time.monotonic()
    for step in range(round((STAY + seconds) / STEP)):
        now, arrivals = step * STEP, []
        time.sleep(max(0, began + now - time.monotonic()))
        while coming <= now:
            coming += chance.expovariate(rate)
            for _ in range(burst):
                until = now + chance.expovariate(1 / STAY)
                arrivals.append((number := number + 1, chance.choices(COSTS, ODDS)[0], until))
        for side in sides:
            side.step(now, arrivals, is_scored=now >= STAY)


def main(seconds: int = 90, load: float = 0.6, seed: int = 1):
    with Lab() as lab:
        executable, chance = on_an_idle_machine(lab), random.Random(seed)
        kinds = (1, "Balance"), (3, "Balance"), (1, "LeastSessions")
        sides = [Side(lab, nodes, algorithm, executable) for nodes, algorithm in kinds]
        table = Table("Session time overloaded", *(side.name for side in sides), box=None)
        for burst in (1, 6):
            play(sides, chance, seconds=seconds, load=load, burst=burst)
            shares = (f"{side.overloaded / side.samples:.1%}" for side in sides)
            table.add_row(f"arriving {burst} at a time", *shares)
            for side in sides:
                side.step(math.inf, [], is_scored=False)
                side.samples = side.overloaded = 0
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
