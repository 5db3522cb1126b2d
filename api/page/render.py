"""Fills in the page's template."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import jinja2

from api.page.recent import WINDOW, Point, Recent
from api.text import busiest, count, frontends, problems, readings
from dispatcher.model.status import BackendStatus, NodeStatus, ServiceStatus

WIDTH, HEIGHT = 240, 36

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("api.page", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"count": count, "readings": readings, "frontends": frontends}


@dataclass(frozen=True, slots=True)
class Chart:
    line: str
    """SVG path data."""
    area: str
    limit: float | None = None
    """The height at which to draw the limit."""


@dataclass(frozen=True, slots=True)
class Row:
    backend: BackendStatus
    load: Chart
    sessions: Chart


def render(
    node: NodeStatus,
    names: Sequence[str],
    shown: Iterable[tuple[ServiceStatus, Sequence[BackendStatus]]],
    recent: Recent,
    *,
    selected: str | None,
    more: str | None,
) -> str:
    return _templates.get_template("status.html").render(
        node=node,
        problems=problems(node.problems),
        names=names,
        services=[(service, _rows(service, backends, recent)) for service, backends in shown],
        selected=selected,
        more=more,
        minutes=round(WINDOW / 60),
        width=WIDTH,
        height=HEIGHT,
    )


def _rows(service: ServiceStatus, backends: Sequence[BackendStatus], recent: Recent) -> list[Row]:
    histories = [
        [*recent.of(service.name, each.name), Point(0, busiest(each.load)[1], each.sessions)]
        for each in backends
    ]
    # One scale for the Service, so that its backends can be compared by eye.
    most = max((point.sessions for history in histories for point in history), default=0)
    limits = service.spec.policy.limits.model_dump()
    return [
        Row(
            backend,
            _chart([(p.age, p.load) for p in history], limits.get(busiest(backend.load)[0])),
            _chart([(p.age, p.sessions / max(most, 1)) for p in history]),
        )
        for backend, history in zip(backends, histories, strict=True)
    ]


def _chart(points: Sequence[tuple[float, float]], limit: float | None = None) -> Chart:
    """Draw (age, fraction) points, with a gap where the fraction is unknown."""
    line = area = ""
    for unknown, run in groupby(points, key=lambda point: math.isnan(point[1])):
        if not unknown:
            spots = [(round(WIDTH * (1 - age / WINDOW), 1), _height(value)) for age, value in run]
            path = "M" + "L".join(f"{x} {y}" for x, y in spots)
            line += f"{path}h0"
            area += f"{path}V{HEIGHT}H{spots[0][0]}Z"
    return Chart(line, area, None if limit is None else _height(limit))


def _height(fraction: float) -> float:
    return round(1 + (HEIGHT - 2) * (1 - min(fraction, 1)), 1)
