"""Paints a View."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from api.text import STATE_COLOURS, busiest, count, frontends, problems, readings, span
from api.top.gauges import bar, gauge, graph, meter
from api.top.view import Cursor, Trend, View
from dispatcher.model.text import printable

_FRAME = 3  # A panel's two borders, and its table's heading.
_DETAIL = 2
_LOAD, _SESSIONS = "dodger_blue1", "medium_purple1"
_KEYS = {"↑↓": "move", "tab": "switch", "s": "sort", "/": "filter", "q": "quit"}


def draw(view: View, width: int, height: int) -> RenderableType:
    top = [_headline(view), *_alerts(view)]
    rows = height - len(top) - 2 * _FRAME - _DETAIL - 1
    view.service.height = max(1, min(len(view.service.names), rows // 3))
    view.fetch_missing()
    rows -= view.service.height
    # Rows that the backends do not need go to a graph of the selected one.
    spare = rows - len(view.backends)
    graph_height = min(spare, 14) if view.backends and spare >= 5 else 0
    view.backend.height = max(1, rows - graph_height)
    panels: list[RenderableType] = [_services(view, width), _backends(view, width)]
    if graph_height:
        panels.append(_history(view, width, graph_height))
    return Group(*top, *panels, *_detail(view), _keys(view))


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
        bar(node["flows"] / node["maxFlows"], 8, "cyan"),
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
    states = {name: _states(view.services[name]["backends"]) for name in names}
    states_width = max([8, *map(len, states.values())])
    columns = {"SERVICE": name_width, "BACKENDS": states_width, "BUSIEST": 16, "SESSIONS": 8}
    spare = _spare(columns, width)
    if spare > 60:
        columns["TREND"] = min(40, spare - 48)
    columns["SERVES"] = max(1, _spare(columns, width))
    table = _table(columns)
    for name in names:
        service = view.services[name]
        trend = _trend(view, name, "").sessions
        loads = (busiest(backend["load"]) for backend in service["backends"])
        resource, load = max(loads, key=lambda each: max(0, each[1]), default=busiest({}))
        cells = {
            "SERVICE": Text(name, "bold"),
            "BACKENDS": states[name],
            "BUSIEST": gauge(load, _limit(service, resource), columns["BUSIEST"]),
            "SESSIONS": Text(f"{service['sessions']:,}", justify="right"),
            "TREND": graph(_scaled(trend), columns.get("TREND", 0), _SESSIONS),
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
            "SHARE": meter(share / most_share, f"{share:.0%}", columns["SHARE"], "cyan"),
            "SESSIONS": meter(sessions / most_sessions, sessions, columns["SESSIONS"], _SESSIONS),
            "ROOM": Text("-" if room is None else f"{room:.0f}"),
            "TREND": graph(_trend(view, name, each["name"]).load, columns.get("TREND", 0), _LOAD),
        }
        for resource in columns.keys() - cells.keys():
            kind, load = (resource, each["load"].get(resource, math.nan))
            if resource == "LOAD":
                kind, load = busiest(each["load"])
            cells[resource] = gauge(load, _limit(service, kind), columns[resource])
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
    each = max(5, min(22, spare // (len(bars) + (spare > 15 * (len(bars) + 1))) - 2))
    columns = {"BACKEND": 0, "STATE": 0} | dict.fromkeys(bars, each) | fixed
    if (trend := _spare(columns, width)) >= 8:
        columns["TREND"] = trend
    return columns


def _history(view: View, width: int, height: int) -> Table:
    backend = view.backends[view.backend.name or ""]
    trend = _trend(view, view.service.name or "", backend["name"])
    graphs = [
        (f"{backend['name']} · busiest resource", trend.load, _LOAD, width // 2),
        (
            f"sessions · peak {max(trend.sessions, default=0):,}",
            _scaled(trend.sessions),
            _SESSIONS,
            width - width // 2,
        ),
    ]
    grid = Table.grid()
    grid.add_row(
        *(
            Panel(
                graph(values, wide - 4, colour, height=height - 2),
                title=Text(title),
                title_align="left",
                border_style="grey42",
                width=wide,
            )
            for title, values, colour, wide in graphs
        )
    )
    return grid


def _trend(view: View, service: str, backend: str) -> Trend:
    return view.trends.get((service, backend)) or Trend()


def _scaled(values: Collection[int]) -> list[float]:
    most = max(values, default=0) or 1
    return [value / most for value in values]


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


def _name_width(names: Iterable[str], width: int) -> int:
    return min(max(8, *map(len, names), 0), width // 4)


def _spare(columns: dict[str, int], width: int) -> int:
    """How wide one more column could be, inside a panel."""
    return width - 4 - sum(columns.values()) - 2 * len(columns)


def _table(columns: dict[str, int]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold dim")
    for heading, width in columns.items():
        table.add_column(
            heading.upper(),
            justify="right" if heading == "ROOM" else "left",
            width=width,
            no_wrap=True,
        )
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
