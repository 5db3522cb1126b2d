"""What the demo draws. Every figure on it is measured."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from dispatcher.lab.audience import FRAME_RATE, SMOOTH_RATE, Audience, Viewer
from dispatcher.lab.farm import Worker
from dispatcher.model.errors import InvalidError

# Two shades of each, so that neighbouring sessions can be told apart.
GREENS = "#4ade80", "#16a34a"
REDS = "#f87171", "#dc2626"
GREYS = "#94a3b8", "#64748b"
GREY = "#7d8590"
BLOCK, SPARE, LIMIT = "▆", "·", "│"
MAX_WIDTH = 100
_BESIDE_THE_BAR = 34
"""The width of a panel's borders and other columns."""


@dataclass
class Side:
    name: str
    method: str
    audience: Audience
    usage: dict[str, float] = field(default_factory=dict)

    @property
    def stuttering(self) -> int:
        return sum(viewer.stutters for viewer in self.audience.viewers)


@dataclass
class Screen:
    sides: Sequence[Side]
    seconds: float
    elapsed: float = 0

    def update(self, elapsed: float) -> None:
        self.elapsed = elapsed
        for side in self.sides:
            side.usage = {each.name: each.measure_usage() for each in side.audience.farm.workers}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, MAX_WIDTH)
        yield Text.from_markup(
            " [b]The same video sessions go to two equal sites.[/] Each frame burns real CPU.\n"
            f" [{GREY}]A block is a session, as wide as its cost: 720p, 1080p or 4K.\n "
            f"[{GREENS[0]}]{BLOCK}[/] smooth   [{REDS[0]}]{BLOCK}[/] under {SMOOTH_RATE} of "
            f"{FRAME_RATE} frames a second   [{GREYS[0]}]{BLOCK}[/] just arrived   "
            f"{LIMIT} CPU limit[/]\n"
        )
        for side in self.sides:
            yield _panel(side, width)
        clock = Table.grid(padding=(0, 1), pad_edge=True)
        clock.add_row(
            ProgressBar(
                self.seconds, self.elapsed, width - 8, complete_style=GREY, finished_style=GREY
            ),
            Text(f"{self.elapsed:3.0f} s", GREY),
        )
        yield clock

    def progress_line(self) -> Text:
        """For a log, where nothing can be redrawn."""
        counts = (
            f"{side.name}: {side.stuttering:2} of {len(side.audience.viewers):2} sessions stutter"
            for side in self.sides
        )
        return Text(f"{self.elapsed:3.0f} s   " + "   ".join(counts))

    def summary(self, *, machine_was_busy: bool) -> Group:
        headings = "sessions", "broken", "time overloaded", "time smooth"
        columns = (Column(heading, justify="right") for heading in headings)
        table = Table("", *columns, box=None, header_style=GREY)
        for side in self.sides:
            audience, score = side.audience, side.audience.score
            table.add_row(
                f"[b]{side.name}",
                str(len(audience.everyone)),
                str(audience.broken),
                f"{score.overloaded_share:.1%}",
                f"[b]{score.smooth_share:.1%}",
            )
        notes = ["Headroom was told where to read load, but no sizes and no costs."]
        if machine_was_busy:
            notes.append("Other work kept this machine busy, which costs both sites frames.")
        notes.append("The lab has been removed.")
        return Group("", table, "", *(Text(f" {note}", GREY) for note in notes))


def save_picture(screen: RenderableType, path: Path) -> None:
    console = Console(file=io.StringIO(), record=True, width=MAX_WIDTH, color_system="truecolor")
    console.print(screen)
    svg = console.export_svg(title="headroom demo")
    try:
        # Without Rich's web fonts, opening the picture fetches nothing.
        path.write_text(re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL))
    except OSError as error:
        raise InvalidError(f"Can't write {path}: {error.strerror}") from error


def _panel(side: Side, width: int) -> Panel:
    workers = side.audience.farm.workers
    bar_width = max(12, width - _BESIDE_THE_BAR)
    cells_a_core = (bar_width - 3) / max(worker.cores for worker in workers)
    figures = (Column(heading, justify="right") for heading in ("sessions", " CPU", "fps"))
    bars = Column(width=bar_width, no_wrap=True)
    table = Table("", bars, *figures, box=None, pad_edge=False, header_style=GREY)
    for worker in workers:
        viewers = side.audience.viewers_on(worker.name)
        table.add_row(
            worker.name,
            bar(worker, viewers, cells_a_core),
            str(len(viewers)),
            f"{side.usage.get(worker.name, 0):.0%}",
            frame_rate(viewers),
        )
    colour = REDS[0] if side.stuttering else GREENS[0]
    verdict = f"[{colour}]{side.stuttering} of {len(side.audience.viewers)} sessions stutter[/]"
    if side.audience.score.timed:
        verdict += f" {SPARE} smooth [b]{side.audience.score.smooth_share:.0%}[/] of the time"
    return Panel(
        table,
        title=Text.assemble((side.name, f"bold {colour}"), f" {SPARE} {side.method}"),
        title_align="left",
        subtitle=verdict,
        subtitle_align="right",
        border_style=GREY,
        width=width,
    )


def bar(worker: Worker, viewers: Sequence[Viewer], cells_a_core: float) -> Text:
    blocks, cores = Text(), 0.0
    for viewer in viewers:
        cores += viewer.visit.cores
        shades = GREYS if viewer.frame_rate is None else REDS if viewer.stutters else GREENS
        width = round(cores * cells_a_core) - len(blocks)
        blocks.append(BLOCK * width, shades[len(blocks.spans) % 2])
    limit = round(worker.cores * cells_a_core)
    blocks.append(SPARE * (limit - len(blocks)), GREY)
    within, beyond = blocks.divide([limit])
    return Text.assemble(within, LIMIT, beyond)


def frame_rate(viewers: Sequence[Viewer]) -> Text:
    rates = [viewer.frame_rate for viewer in viewers if viewer.frame_rate is not None]
    if not rates:
        return Text("-", GREY)
    rate = fmean(rates)
    return Text(f"{rate:.0f}", REDS[0] if rate < SMOOTH_RATE else GREENS[0])
