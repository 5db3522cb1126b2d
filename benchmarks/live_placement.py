"""Placement under real CPU load, beside real HAProxy and nftables' random choice.

    sudo .venv/bin/python -m benchmarks.live_placement

Eight backends of sizes 1 : 2 : 4 render sessions that cost 1 : 2.2 : 9. Each balancer in turn gets
the same arrivals. Headroom is told no sizes. HAProxy's agents know them, and report absolute spare
CPU five times a second. It needs about one idle core: on a saturated machine every
balancer loses frames, and Headroom rightly finds every backend full.
"""

import threading
from contextlib import suppress

import psutil
import typer
from rich.console import Console
from rich.table import Column, Table

from benchmarks.haproxy import start_haproxy
from dispatcher.lab import Lab, Site
from dispatcher.lab.audience import SMOOTH_RATE, Audience, Score, plan_visits, play
from dispatcher.lab.farm import Farm
from dispatcher.lab.kernel_nat import balance_with_nftables
from dispatcher.lab.site import PORT

SIZES = 0.08, 0.08, 0.08, 0.08, 0.16, 0.16, 0.32, 0.32
AGENT_PORT = 7100


def percent_of_largest(cores):
    return max(1, round(100 * cores / max(SIZES)))


def serve_agent(worker):
    """HAProxy's agent-check protocol: each connection is told a weight."""
    listener = worker.pod.socket()
    listener.bind(("", AGENT_PORT))
    listener.listen()

    def answer():
        with suppress(OSError):  # the lab has ended
            while True:
                with listener.accept()[0] as connection, suppress(ConnectionError):
                    spare = (1 - worker.measure_usage()) * worker.cores
                    connection.sendall(f"{percent_of_largest(spare)}%\n".encode())

    threading.Thread(target=answer, daemon=True).start()


def run_haproxy(farm, algorithm, options=lambda worker: ""):
    servers = [
        f"server {worker.name} {worker.pod.address}:{PORT} {options(worker)}"
        for worker in farm.workers
    ]
    start_haproxy(farm.site.node, {PORT: [f"balance {algorithm}", *servers]})


def nftables_random(farm):
    balance_with_nftables(farm.site.node, farm.site.pods, masquerade=False)


def least_connections(farm):
    run_haproxy(farm, "leastconn")


def weighted_least_connections(farm):
    run_haproxy(farm, "leastconn", lambda worker: f"weight {percent_of_largest(worker.cores)}")


def round_robin_with_agents(farm):
    for worker in farm.workers:
        serve_agent(worker)
    check = f"weight 100 agent-check agent-port {AGENT_PORT} agent-inter 200ms"
    run_haproxy(farm, "roundrobin", lambda worker: check)


def headroom(farm):
    farm.site.start(farm.service())


BALANCERS = {
    "nftables, random": nftables_random,
    "HAProxy, leastconn": least_connections,
    "HAProxy, leastconn, told sizes": weighted_least_connections,
    "HAProxy, round robin, agents": round_robin_with_agents,
    "Headroom": headroom,
}


def watch(set_up, visits, *, warm_up, seconds):
    with Lab() as lab:
        farm = Farm(Site(lab, pods=len(SIZES)), SIZES)
        set_up(farm)
        audience = Audience(farm)
        for elapsed in play(visits, [audience], warm_up + seconds):
            if elapsed == warm_up:
                audience.score = Score()
    return audience


def main(seconds: int = 120, stay: int = 15, load: float = 0.6, seed: int = 1, only: str = ""):
    """SECONDS are scored for each balancer whose name has ONLY in it, after a warm-up of STAY."""
    visits = plan_visits(seconds=stay + seconds, cores=load * sum(SIZES), stay=stay, seed=seed)
    headings = "Time overloaded", f"Time at {SMOOTH_RATE}+ fps", "Held", "Broken", "Machine CPU"
    table = Table("Balancer", *(Column(heading, justify="right") for heading in headings))
    table.caption = (
        f"{len(visits)} sessions; {load:.0%} load. Held: sessions that were never slower."
    )
    console = Console()
    for name in (name for name in BALANCERS if only in name):
        psutil.cpu_percent()
        with console.status(name):
            audience = watch(BALANCERS[name], visits, warm_up=stay, seconds=seconds)
        held = sum(not viewer.has_stuttered for viewer in audience.everyone)
        table.add_row(
            name,
            f"{audience.score.overloaded_share:.2%}",
            f"{audience.score.smooth_share:.2%}",
            f"{held / len(audience.everyone):.1%}",
            str(audience.broken),
            f"{psutil.cpu_percent():.0f}%",
        )
    console.print(table)


if __name__ == "__main__":
    typer.run(main)
