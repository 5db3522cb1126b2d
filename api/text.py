"""The words and figures that the commands, `top` and the status page share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dispatcher.model.text import printable

STATE_COLOURS = {"ready": "green", "full": "yellow", "draining": "cyan", "down": "red"}


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, indent: str = ""
) -> list[str]:
    """Aligned lines. A heading that starts with `>` aligns its column to the right.

    Rich's tables would take seconds over ten thousand rows.
    """
    lines = [[name.removeprefix(">") for name in header]]
    for row in rows:
        cells = list(map(str, row))
        lines.append(cells if "".join(cells).isprintable() else list(map(printable, cells)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    form = "  ".join(
        f"{{:{'>' if name.startswith('>') else '<'}{width}}}"
        for name, width in zip(header, widths, strict=True)
    )
    return [indent + form.format(*line).rstrip() for line in lines]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def endpoint(address: str, port: object) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def readings(load: Mapping[str, float], *, digits: int = 0) -> str:
    """Fractions as percentages; a policy's target is in its own unit."""
    return ", ".join(
        f"{name} {value:g}" if name == "target" else f"{name} {value:.{digits}%}"
        for name, value in load.items()
    )


def busiest(load: Mapping[str, float]) -> tuple[str, float]:
    """The resource that is most in use, and its fraction."""
    fractions = (each for each in load.items() if each[0] != "target")
    return max(fractions, key=lambda each: each[1], default=("unknown", math.nan))


def problems(by_place: Mapping[str, str]) -> list[str]:
    return [text if place in text else f"{place}: {text}" for place, text in by_place.items()]


def frontends(spec: Mapping[str, Any]) -> str:
    ports = (
        f"{port['port']}{f'-{end}' if (end := port['endPort']) else ''}/{port['protocol']}"
        for port in spec["ports"]
    )
    return f"{', '.join(spec['vips'])}  {', '.join(ports)}"
