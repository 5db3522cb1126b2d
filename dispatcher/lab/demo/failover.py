"""`headroom demo --nodes 3`: the node that owns the VIP dies under live sessions."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from dispatcher.lab import Echo, Lab, Session, Site, wait_for
from dispatcher.lab.audience import (
    COSTS,
    SAMPLE_INTERVAL,
    Audience,
    Viewer,
    Visit,
    plan_visits,
    play,
)
from dispatcher.lab.demo.screen import GREENS, GREY, MAX_WIDTH, REDS, bar, frame_rate, save_picture
from dispatcher.lab.farm import Farm
from dispatcher.lab.pool import LAN_VIP, Pool
from dispatcher.lab.site import PORT
from dispatcher.lab.stream import Stream

CORES = 0.6
"""For all the pods together, whatever the machine."""
PODS = 2
LOAD = 0.4
"""Low enough that the other nodes have room for the dead one's sessions."""
STAY = 30
_ECHO_PORT = PORT + 1
_BESIDE_THE_BAR = 50
_PLAIN_INTERVAL = 5
_MOST_LATECOMERS = 40


@dataclass
class Story:
    """What happens, and the screen that shows it. Every figure is measured."""

    pool: Pool
    audience: Audience
    owner: str
    dead: str | None = None
    spared: list[Viewer] = field(default_factory=list)
    """The sessions that were on other nodes when it died."""
    stranded: list[Viewer] = field(default_factory=list)
    events: list[Text] = field(default_factory=list)
    elapsed: float = 0

    def note(self, event: str) -> None:
        self.events.append(Text.assemble((f" {self.elapsed:4.1f} s  ", GREY), event))

    def kill_the_owner(self) -> None:
        """A stream to a backend elsewhere times the gap."""
        self.owner = self.pool.owner()
        while self.pool.home_of((probe := self._open_probe()).who().name) == self.owner:
            probe.close()
        with Stream(probe.socket) as stream:
            self._ensure_a_session_elsewhere()
            self.dead = self.owner
            self.pool.cut(self.dead)
            self.pool.daemons.pop(self.dead).kill()
            stream.wait_for_answers()
        for viewer in self.audience.viewers:
            is_stranded = self.pool.home_of(viewer.backend or "") == self.dead
            (self.stranded if is_stranded else self.spared).append(viewer)
        self.owner = self.pool.owner()
        self.note(f"{self.dead} dies. All {len(self.audience.viewers)} sessions came in by it.")
        self.note(
            f"{self.owner} answers for the VIP. Clients saw a gap of {stream.gap * 1000:.0f} ms."
        )

    def reconnect_the_stranded(self) -> None:
        """As a camera would, once it has seen no frame for a while."""
        for viewer in self.stranded:
            if viewer.frame_rate == 0 and viewer in self.audience.viewers:
                viewer.leave()
                self.audience.viewers.remove(viewer)
                self.audience.admit(viewer.visit)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, MAX_WIDTH)
        bar_width, workers = max(12, width - _BESIDE_THE_BAR), self.audience.farm.workers
        figures = (Column(heading, justify="right") for heading in ("sessions", "fps"))
        columns = Column(width=6), Column(width=12), "", Column(width=bar_width, no_wrap=True)
        table = Table(*columns, *figures, box=None, pad_edge=False, header_style=GREY)
        for number, worker in enumerate(workers):
            node, viewers = self.pool.home_of(worker.name), self.audience.viewers_on(worker.name)
            table.add_row(
                *(("", "") if number % PODS else (node, self._role_of(node))),
                worker.name,
                bar(worker, viewers, (bar_width - 3) / worker.cores),
                str(len(viewers)),
                frame_rate(viewers),
            )
        yield Text.from_markup(
            f" [b]{len(self.pool.nodes)} nodes serve one VIP, and then its owner dies.[/]\n"
            f" [{GREY}]A block is a video session. Each comes in by the owner, wherever it runs.\n"
        )
        yield Panel(table, title=LAN_VIP, title_align="left", border_style=GREY, width=width)
        yield from self.events

    def summary(self) -> Group:
        went_on = sum(not each.broken and each.frame_rate != 0 for each in self.spared)
        return Group(
            "",
            f" [b]{went_on} of the {len(self.spared)} sessions on other nodes went on.",
            f" The {len(self.stranded)} on {self.dead} itself had to connect again.",
            Text(" The lab has been removed.", GREY),
        )

    def _ensure_a_session_elsewhere(self) -> None:
        """On a busy machine every node reads as full, and one may get a whole burst."""
        for _ in range(_MOST_LATECOMERS):
            wait_for(self._are_all_placed, "every session's first frame")
            homes = {self.pool.home_of(each.backend or "") for each in self.audience.viewers}
            if homes - {self.owner, None}:
                return
            self.audience.admit(Visit(self.elapsed, STAY, min(COSTS.values())))
            time.sleep(SAMPLE_INTERVAL)

    def _are_all_placed(self) -> bool:
        self.audience.sample(self.elapsed)
        return all(each.backend or each.broken for each in self.audience.viewers)

    def _open_probe(self) -> Session:
        return self.pool.site.connect(LAN_VIP, _ECHO_PORT, udp=True)

    def _role_of(self, node: str | None) -> Text:
        if node == self.dead:
            return Text("dead", f"bold {REDS[0]}")
        return Text("owns the VIP" if node == self.owner else "", f"bold {GREENS[0]}")


def show_failover(
    console: Console, *, nodes: int, seconds: int, seed: int, picture: Path | None
) -> None:
    with Lab() as lab:
        with console.status(
            f"Building {nodes} nodes in network namespaces, and compiling Headroom"
        ):
            story = _build(lab, nodes)
        visits = plan_visits(seconds=seconds, cores=LOAD * CORES, stay=STAY, seed=seed)
        # Those who would have come earlier are there from the start.
        early = plan_visits(seconds=STAY / 2, cores=LOAD * CORES, stay=STAY, seed=seed + 1)
        visits[:0] = (Visit(0, max(each.seconds, seconds / 2), each.cores) for each in early)
        with Live(story, console=console, auto_refresh=False) as live:
            for elapsed in play(visits, [story.audience], seconds):
                story.elapsed = elapsed
                if not story.dead and elapsed >= seconds / 3:
                    story.kill_the_owner()
                story.reconnect_the_stranded()
                if console.is_interactive:
                    live.refresh()
                elif elapsed % _PLAIN_INTERVAL == 0:
                    sessions = len(story.audience.viewers)
                    console.print(f"{elapsed:3.0f} s   {sessions} sessions by {story.owner}")
    if not console.is_terminal:
        console.line()  # Live ends its last line only on a terminal
    console.print(story.summary())
    if picture:
        save_picture(story, picture)


def _build(lab: Lab, nodes: int) -> Story:
    site = Site(lab, nodes=nodes, pods=PODS)
    farm = Farm(site, [CORES / len(site.pods)] * len(site.pods), vip=LAN_VIP)
    for pod in site.pods:
        Echo(pod, _ECHO_PORT)
    echo = site.service(port=_ECHO_PORT, vips=[LAN_VIP], policy={"algorithm": "Random"})
    pool = Pool(site).start(farm.service(), echo)
    return Story(pool, Audience(farm), pool.owner())
