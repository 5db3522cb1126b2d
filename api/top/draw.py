"""Paints a View."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from api.text import STATE_COLOURS, busiest, count, frontends, problems, readings, span
from api.top.view import Cursor, View
from dispatcher.model.text import printable

_TRACK = "grey27"
_FRAME = 3  # A panel's two borders, and its table's heading.
_DETAIL = 2
_KEYS = {"↑↓": "move", "tab": "switch", "s": "sort", "/": "filter", "q": "quit"}


def draw(view: View, width: int, height: int) -> RenderableType:
    top = [_headline(view), *_alerts(view)]
    rows = height - len(top) - 2 * _FRAME - _DETAIL - 1
    view.service.height = max(1, min(len(view.service.names), rows // 3))
    view.backend.height = max(1, rows - view.service.height)
    view.fetch_missing()
    return Group(*top, _services(view, width), _backends(view, width), *_detail(view), _keys(view))


def _headline(view: View) -> Text:
    node = view.node
    state = "no reply" if view.error else "ready" if node["ready"] else "not ready"
    links = ", ".join(f"{each['interface']} {each['mode']}" for each in node["attachments"])
    return _line(
        (" Headroom ", "bold black on cyan"),
        (f" {node['name']} ", "bold"),
        (f"● {state}", "green" if state == "ready" else "red"),
        (f"  {printable(links)}", ""),
        ("  flows ", "dim"),
        _bar(node["flows"] / node["maxFlows"], 8, "cyan"),
        f" {node['flows']:,}",
        ("  drops ", "dim"),
        (f"{view.drop_rate:,.0f}/s", "red" if view.drop_rate else ""),
    )


def _alerts(view: View) -> list[Text]:
    alerts = [view.error] if view.error else problems(view.node["problems"])
    if len(alerts) > 2:
        alerts[1:] = [f"and {len(alerts) - 1} more problems: see `headroom status`"]
    return [_line((f" ! {printable(alert)}", "red")) for alert in alerts]


def _services(view: View, width: int) -> Panel:
    names = [name for name in view.service.visible() if name in view.services]
    name_width = _name_width(names, width)
    columns = {"SERVICE": name_width, "BACKENDS": 17, "BUSIEST": 16, "SESSIONS": 8}
    spare = _spare(columns, width)
    if spare > 50:
        columns["TREND"] = min(40, spare - 44)
    columns["SERVES"] = max(1, _spare(columns, width))
    table = _table(columns)
    for name in names:
        service = view.services[name]
        trend = view.trends.get((name, ""), ())
        most = max(trend, default=0) or 1
        loads = (busiest(backend["load"]) for backend in service["backends"])
        resource, load = max(loads, key=lambda each: max(0, each[1]), default=busiest({}))
        cells = {
            "SERVICE": Text(name, "bold"),
            "BACKENDS": _states(service["backends"]),
            "BUSIEST": _gauge(load, _limit(service, resource), columns["BUSIEST"]),
            "SESSIONS": Text(f"{service['sessions']:,}", justify="right"),
            "TREND": _sparkline(
                (each / most for each in trend), columns.get("TREND", 0), "magenta"
            ),
            "SERVES": Text(frontends(service["spec"]), "dim"),
        }
        table.add_row(*map(cells.get, columns), style=_row_style(view, view.service, name))
    title = f"Services /{printable(view.filter)}" if view.filter else "Services"
    return _panel(table, title, view, view.service)


def _backends(view: View, width: int) -> Panel:
    name = view.service.name or ""
    if name not in view.services:
        return _panel(Text("No Services.", "dim"), "Backends", view, view.backend)
    service, backends = view.services[name], view.backends.values()
    columns = _backend_columns(view, width)
    table = _table(columns)
    most_sessions = max((each["sessions"] for each in backends), default=0) or 1
    most_share = max((each["share"] for each in backends), default=0) or 1
    for each in map(view.backends.__getitem__, view.backend.visible()):
        sessions, share, room = each["sessions"], each["share"], each["room"]
        cells = {
            "BACKEND": Text(each["name"]),
            "STATE": Text(f"● {each['state']}", STATE_COLOURS.get(each["state"], "")),
            "SHARE": _meter(share / most_share, f"{share:.0%}", columns["SHARE"], "cyan"),
            "SESSIONS": _meter(sessions / most_sessions, sessions, columns["SESSIONS"], "magenta"),
            "ROOM": Text("-" if room is None else f"{room:.0f}", justify="right"),
            "TREND": _sparkline(
                view.trends.get((name, each["name"]), ()), columns.get("TREND", 0), "blue"
            ),
        }
        for resource in columns.keys() - cells.keys():
            kind, load = (resource, each["load"].get(resource, math.nan))
            if resource == "LOAD":
                kind, load = busiest(each["load"])
            cells[resource] = _gauge(load, _limit(service, kind), columns[resource])
        table.add_row(*map(cells.get, columns), style=_row_style(view, view.backend, each["name"]))
    order = "" if view.order == "listed" else f" · by {view.order}"
    title = f"{name} · {service['spec']['policy']['algorithm']}{order}"
    return _panel(table, title, view, view.backend)


def _backend_columns(view: View, width: int) -> dict[str, int]:
    """A bar for each resource that is known, or where those do not fit, one for the busiest."""
    known = dict.fromkeys(name for each in view.backends.values() for name in each["load"])
    resources = [name for name in known if name != "target"]
    fixed = {"BACKEND": _name_width(view.backends, width), "STATE": 10, "ROOM": 5}
    spare = _spare(fixed, width) + 2
    if not resources or spare // (len(resources) + 2) < 14:
        resources = ["LOAD"]
    bars = [*resources, "SHARE", "SESSIONS"]
    bar = max(5, min(22, spare // (len(bars) + (spare > 15 * (len(bars) + 1))) - 2))
    columns = {"BACKEND": 0, "STATE": 0} | dict.fromkeys(bars, bar) | fixed
    if (trend := _spare(columns, width)) >= 8:
        columns["TREND"] = trend
    return columns


def _detail(view: View) -> Iterator[Text]:
    backend = view.backends.get(view.backend.name or "")
    if not backend:
        yield from [Text()] * _DETAIL
        return
    yield _line((f" {backend['name']} ", "bold"), printable(backend["reason"]))
    age = "" if backend["loadAge"] is None else f", read {span(backend['loadAge'])} ago"
    load = "; ".join(backend["loadProblems"]) or (readings(backend["load"]) or "load unknown") + age
    where = f"{backend['addresses'][0]} ({backend['delivery']})"
    yield _line((printable(f" {where} · {load} · health: {backend['health']}"), "dim"))


def _keys(view: View) -> Text:
    if view.typing:
        return _line((" filter ", "black on cyan"), f" {printable(view.filter)}▏")
    parts = [((f" {key} ", "bold cyan"), (f"{does}  ", "dim")) for key, does in _KEYS.items()]
    return _line(*(part for pair in parts for part in pair))


def _states(backends: list[Any]) -> Text:
    states = Counter(backend["state"] for backend in backends)
    present = [(state, colour) for state, colour in STATE_COLOURS.items() if states[state]]
    return Text(" ").join(
        Text(f"{states[state]} {state}" if len(present) < 3 else f"●{states[state]}", colour)
        for state, colour in present
    ) or Text(count(0, "backend"), "red")


def _limit(service: Any, resource: str) -> float:
    limits = service["spec"]["policy"]["limits"]
    return float(limits.get(resource) or limits.get(resource.removeprefix("node").lower(), 1))


def _gauge(load: float, limit: float, width: int) -> Text:
    if math.isnan(load):
        return Text("unknown", "dim")
    colour = "red" if load >= limit else "yellow" if load >= 0.75 * limit else "green"
    return _meter(load, f"{load:.0%}", width, colour)


def _meter(fraction: float, figure: object, width: int, colour: str) -> Text:
    label = f" {figure:>4}"
    return Text.assemble(_bar(fraction, width - len(label), colour), label)


def _bar(fraction: float, width: int, colour: str) -> Text:
    whole, half = divmod(math.ceil(min(fraction, 1) * width * 2 - 0.01), 2)
    return Text.assemble(("━" * whole + "╸" * half, colour), ("━" * (width - whole - half), _TRACK))


def _sparkline(fractions: Iterable[float], width: int, colour: str) -> Text:
    marks = (" " if math.isnan(f) else "▁▂▃▄▅▆▇"[round(min(f, 1) * 6)] for f in fractions)
    return Text("".join(marks)[-width:].rjust(width), colour)


def _name_width(names: Iterable[str], width: int) -> int:
    return min(max(8, *map(len, names), 0), width // 4)


def _spare(columns: dict[str, int], width: int) -> int:
    """How wide one more column could be, inside a panel."""
    return width - 4 - sum(columns.values()) - 2 * len(columns)


def _table(columns: dict[str, int]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold dim")
    for heading, width in columns.items():
        table.add_column(heading.upper(), width=width, no_wrap=True)
    return table


def _row_style(view: View, cursor: Cursor, name: str) -> str:
    if name != cursor.name:
        return ""
    return "bright_white on grey19" if view.focus is cursor else "white on grey11"


def _panel(content: RenderableType, title: str, view: View, cursor: Cursor) -> Panel:
    return Panel(
        content,
        box.ROUNDED,
        title=Text(title, "bold"),
        title_align="left",
        subtitle=f"{cursor.index + 1}/{len(cursor.names)}" if cursor.names else None,
        subtitle_align="right",
        border_style="cyan" if view.focus is cursor else "grey42",
        height=cursor.height + _FRAME,
    )


def _line(*parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
