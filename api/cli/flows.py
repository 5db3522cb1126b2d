"""`flows` and `evict`: seeing sessions, and ending one."""

import json
import sys
from typing import Annotated, Any

import typer

from api.cli.options import SOCKET, AnyService, AsJson, ServiceName, Socket, connect
from api.text import count, endpoint, span, table
from dispatcher.model.errors import NotFoundError

_PAGE = 1000


def flows(
    service: AnyService = None,
    client: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Only this client.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="At most this many; 0 for all.")] = 1000,
    as_json: AsJson = False,
    socket: Socket = SOCKET,
) -> None:
    """List the flows that this node holds, and its peers'."""
    daemon, cursor, wanted = connect(socket), 0, limit or sys.maxsize
    found: list[dict[str, Any]] = []
    while cursor is not None and len(found) <= wanted:
        page = daemon.get("flows", service=service, client=client, cursor=cursor, limit=_PAGE)
        found += page["flows"]
        cursor = page["next"]
    if as_json:
        print(json.dumps(found[:wanted]))
    elif found:
        header = ("CLIENT", "VIP", "PROTOCOL", "SERVICE", "BACKEND", "STATE", ">IDLE")
        print("\n".join(table(header, map(_row, found[:wanted]))))
    else:
        print("No flows.")
    if len(found) > wanted:
        print(f"There are more than these {limit:,}; --limit 0 lists all.", file=sys.stderr)


def evict(
    service: ServiceName,
    client: Annotated[str, typer.Option(metavar="ADDRESS", help="Whose session to end.")],
    socket: Socket = SOCKET,
) -> None:
    """End a session, so that its client is placed afresh."""
    reply = connect(socket).call("POST", "services", service, "evictions", body={"client": client})
    if not reply["flows"]:
        raise NotFoundError(f"{client} has no flows to {service}")
    print(f"Ended {count(reply['flows'], 'flow')} of {client}.")


def _row(flow: dict[str, Any]) -> tuple[str, ...]:
    return (
        endpoint(flow["client"], flow["clientPort"]),
        endpoint(flow["vip"], flow["port"]),
        flow["protocol"],
        flow["service"] or "-",
        flow["backend"] or (f"on {flow['node']}" if flow["node"] else "-"),
        flow["state"],
        span(flow["idle"]),
    )
