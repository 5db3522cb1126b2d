"""Fractions drawn in characters."""

import math
from collections.abc import Iterable

from rich.text import Text

_TRACK = "grey27"
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def gauge(load: float, limit: float, width: int) -> Text:
    if math.isnan(load):
        return Text("unknown", "dim")
    colour = "red" if load >= limit else "yellow" if load >= 0.75 * limit else "green"
    return meter(load, f"{load:.0%}", width, colour)


def meter(fraction: float, figure: object, width: int, colour: str) -> Text:
    label = f" {figure:>4}"
    return Text.assemble(bar(fraction, width - len(label), colour), label)


def bar(fraction: float, width: int, colour: str) -> Text:
    whole, half = divmod(math.ceil(min(fraction, 1) * width * 2 - 0.01), 2)
    return Text.assemble(("━" * whole + "╸" * half, colour), ("━" * (width - whole - half), _TRACK))


def graph(fractions: Iterable[float], width: int, colour: str, *, height: int = 1) -> Text:
    """Columns over time, the newest on the right. NaN leaves a gap, and 0 a thin line."""
    # The top eighth stays empty, so that graphs in neighbouring rows do not run together.
    levels = [0 if math.isnan(f) else 1 + round(min(f, 1) * (8 * height - 2)) for f in fractions]
    lines = (
        "".join(_EIGHTHS[max(0, min(level - 8 * row, 8))] for level in levels[-width:]).rjust(width)
        for row in reversed(range(height))
    )
    return Text("\n".join(lines), colour)
