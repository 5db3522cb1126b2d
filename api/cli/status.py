"""`status`, `top` and `explain`: what is happening, and why each backend has its share."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from api.cli.options import (
    SOCKET,
    AnyService,
    AsJson,
    ServiceName,
    Socket,
    connect,
    service_argument,
)
from api.text import STATE_COLOURS, count, frontends, problems, readings, span, table
from dispatcher.model.text import printable


def status(service: AnyService = None, as_json: AsJson = False, socket: Socket = SOCKET) -> None:
    """Show the node, its peers, its Services and their backends."""
    client = connect(socket)
    node, peers = client.get("node"), client.get("peers")
    services = (
        [client.get("services", service)] if service else client.get("services", spec=as_json)
    )
    if as_json:
        print(json.dumps({"node": node, "peers": peers, "services": services}))
        return
    lines = list(_node(node))
    if len(peers) > 1:
        lines += ["", *_peers(peers)]
    for each in services:
        lines += ["", _heading(each), *_backends(each["backends"])]
    typer.echo("\n".join(lines if services else [*lines, "", "No Services."]))


def top(
    service: Annotated[str | None, service_argument("[SERVICE]", "Start at this Service.")] = None,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between readings.")] = 1,
    socket: Socket = SOCKET,
) -> None:
    """Watch each backend's load, share and sessions."""
    from api.top.terminal import show
    from api.top.view import View

    show(View(connect(socket), service), interval=interval)


def explain(service: ServiceName, as_json: AsJson = False, socket: Socket = SOCKET) -> None:
    """Say why each backend of a Service has its share."""
    found = connect(socket).get("services", service)
    if as_json:
        print(json.dumps(found))
        return
    policy = found["spec"]["policy"]
    lines = [_heading(found), *_facts(_policy(policy))]
    for backend in found["backends"]:
        state = typer.style(backend["state"], fg=STATE_COLOURS.get(backend["state"]))
        name = typer.style(backend["name"], bold=True)
        lines += ["", f"{name}  {state}, {backend['share']:.1%} of new sessions"]
        lines += _facts(_reasons(backend))
    typer.echo("\n".join(lines))


def _node(node: dict[str, Any]) -> Iterator[str]:
    state = (
        typer.style("ready", fg="green") if node["ready"] else typer.style("not ready", fg="red")
    )
    if node["draining"]:
        state += ", " + typer.style("draining", fg=STATE_COLOURS["draining"])
    yield f"{typer.style(node['name'], bold=True)}  {state}  Headroom {node['version']}"
    facts = [
        (each["interface"], f"{each['mode']}: {each['reason']}") for each in node["attachments"]
    ]
    if node["vips"]:
        facts.append(("owns", _some(node["vips"])))
    flows = f"{node['flows']:,} of {node['maxFlows']:,}, and {node['transientFlows']:,} transient"
    drops = ", ".join(f"{reason} {number:,}" for reason, number in node["drops"].items() if number)
    yield from _facts([*facts, ("flows", flows), ("drops", drops or "none")])
    for problem in problems(node["problems"]):
        yield typer.style(f"  problem     {printable(problem)}", fg="red")


def _peers(peers: list[dict[str, Any]]) -> Iterator[str]:
    header, *lines = table(
        ("NODE", "ADDRESS", "STATE", ">REPORTED", "HAND-OFF", "OWNS"),
        (
            (
                each["name"],
                each["address"],
                each["state"] + ", draining" * each["draining"],
                "-" if each["reportAge"] is None else f"{span(each['reportAge'])} ago",
                each["handoff"] or "-",
                _some(each["vips"]) or "-",
            )
            for each in peers
        ),
        indent="  ",
    )
    yield typer.style(header, dim=True)
    for line, each in zip(lines, peers, strict=True):
        yield typer.style(line, fg={"silent": "yellow", "dead": "red"}.get(each["state"]))


def _some(vips: list[str], most: int = 4) -> str:
    return ", ".join(vips[:most]) + (f" and {len(vips) - most:,} more" if vips[most:] else "")


def _heading(service: dict[str, Any]) -> str:
    name, sessions = typer.style(service["name"], bold=True), count(service["sessions"], "session")
    return f"{name}  {frontends(service['spec'])}  {sessions}  ({service['source']})"


def _backends(backends: list[dict[str, Any]]) -> Iterator[str]:
    if not backends:
        yield "  No backends."
        return
    header, *lines = table(
        ("BACKEND", "ADDRESS", "STATE", ">SHARE", ">SESSIONS", ">ROOM", "LOAD"),
        (
            (
                each["name"],
                each["addresses"][0],
                each["state"],
                f"{each['share']:.1%}",
                each["sessions"],
                "-" if each["room"] is None else f"{each['room']:.1f}",
                readings(each["load"]) or "unknown",
            )
            for each in backends
        ),
        indent="  ",
    )
    yield typer.style(header, dim=True)
    for line, each in zip(lines, backends, strict=True):
        state = each["state"]
        yield line if state == "ready" else typer.style(line, fg=STATE_COLOURS.get(state))


def _policy(policy: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "algorithm", f"{policy['algorithm']}; when full, {policy['whenFull']}"
    yield "limits", readings(policy["limits"])
    if policy["devices"]:
        yield "devices", ", then ".join(policy["devices"])
    for number, rule in enumerate(policy["rules"], 1):
        match = rule["match"]
        who = " ".join(match["sources"]) or "anyone"
        ports = f" on port {', '.join(map(str, match['ports']))}" if match["ports"] else ""
        labels = ", ".join(f"{key}={value}" for key, value in rule["backends"].items())
        yield f"rule {number}", f"{who}{ports} goes to {labels or 'any backend'}"


def _reasons(backend: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "why", backend["reason"]
    room = "" if backend["room"] is None else f", room for {backend['room']:.1f} more"
    binding = f"; {backend['binding']} binds" if backend["binding"] else ""
    yield "sessions", f"{backend['sessions']:,}{room}{binding}"
    age = "" if backend["loadAge"] is None else f" (read {span(backend['loadAge'])} ago)"
    yield "load", (readings(backend["load"]) or "unknown") + age
    for problem in backend["loadProblems"]:
        yield "problem", problem
    if backend["sessionCost"]:
        yield "one costs", readings(backend["sessionCost"], digits=1)
    yield "health", backend["health"]
    if backend["rules"]:
        yield "rules", ", ".join(map(str, backend["rules"]))
    yield "reached", f"{', '.join(backend['addresses'])} ({backend['delivery']})"
    yield "weight", f"{backend['weight']:g}"
    if override := backend["override"]:
        yield "override", json.dumps({k: v for k, v in override.items() if v is not None})


def _facts(facts: Iterator[tuple[str, str]] | list[tuple[str, str]]) -> list[str]:
    return [printable(f"  {label:10}  {text}") for label, text in facts]
