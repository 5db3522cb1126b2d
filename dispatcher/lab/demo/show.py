"""Builds the demo's two sites and plays the sessions."""

from pathlib import Path

import psutil
from rich.console import Console
from rich.live import Live

from dispatcher.lab import Lab, Site
from dispatcher.lab.audience import Audience, plan_visits, play
from dispatcher.lab.demo.screen import Screen, Side, save_picture
from dispatcher.lab.farm import Farm
from dispatcher.lab.kernel_nat import balance_with_nftables

SIZES = 0.08, 0.08, 0.16, 0.32
"""In cores, whatever the machine: both sites together need less than one."""
LOAD = 0.65
STAY = 12
_BUSY_PERCENT = 85
_PLAIN_INTERVAL = 5


def show(console: Console, *, seconds: int, seed: int, picture: Path | None) -> None:
    with Lab() as lab:
        with console.status("Building two sites in network namespaces, and compiling Headroom"):
            screen = Screen([_behind_nftables(lab), _behind_headroom(lab)], seconds)
        visits = plan_visits(seconds=seconds, cores=LOAD * sum(SIZES), stay=STAY, seed=seed)
        psutil.cpu_percent()
        with Live(screen, console=console, auto_refresh=False) as live:
            for elapsed in play(visits, [side.audience for side in screen.sides], seconds):
                screen.update(elapsed)
                if console.is_interactive:
                    live.refresh()
                elif elapsed % _PLAIN_INTERVAL == 0:
                    console.print(screen.progress_line(), soft_wrap=True)
        machine_was_busy = psutil.cpu_percent() > _BUSY_PERCENT
    if not console.is_terminal:
        console.line()  # Live ends its last line only on a terminal
    console.print(screen.summary(machine_was_busy=machine_was_busy))
    if picture:
        save_picture(screen, picture)


def _behind_nftables(lab: Lab) -> Side:
    farm = Farm(Site(lab, pods=len(SIZES)), SIZES)
    balance_with_nftables(farm.site.node, farm.site.pods, masquerade=False)
    return Side("Random", "nftables, as kube-proxy does it", Audience(farm))


def _behind_headroom(lab: Lab) -> Side:
    farm = Farm(Site(lab, pods=len(SIZES)), SIZES)
    farm.site.start(farm.service())
    return Side("Headroom", "native XDP, by measured load", Audience(farm))
