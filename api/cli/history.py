"""`history`: where sessions went, why, and how they ended."""

import json
import sys
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Annotated, Any

import typer

from api.cli.options import SOCKET, AnyService, AsJson, Socket, connect
from api.text import endpoint, table

_PAGE = 1000


def moment(text: str) -> datetime:
    """A time of day means the last time that it came round. With no zone, it is this host's."""
    if ":" in text:
        with suppress(ValueError):
            now = datetime.now()
            today = datetime.combine(now, time.fromisoformat(text.zfill(5)))
            is_ahead = today.astimezone() > now.astimezone()
            return (today - timedelta(days=is_ahead)).astimezone()
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter("expected a time such as 03:00 or 2027-01-31T03:00") from None


def _time(meaning: str) -> Any:
    return typer.Option(metavar="TIME", parser=moment, help=meaning)


def history(
    service: AnyService = None,
    client: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Only this client.")] = None,
    since: Annotated[datetime | None, _time("From 03:00, say, or 2027-01-31T03:00.")] = None,
    until: Annotated[datetime | None, _time("Up to this time.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="The latest so many; 0 for all.")] = 100,
    as_json: AsJson = False,
    socket: Socket = SOCKET,
) -> None:
    """Show where recent sessions went, why, and how they ended."""
    daemon, wanted = connect(socket), limit or sys.maxsize
    query = {"service": service, "client": client, "since": since, "until": until}
    events: list[dict[str, Any]] = []
    gaps: dict[str, None] = {}
    cursor = None
    while len(events) < wanted:
        page = daemon.get("history", **query, cursor=cursor, limit=min(_PAGE, wanted - len(events)))
        events += page["events"]
        gaps |= dict.fromkeys(page["gaps"])
        if (cursor := page["next"]) is None:
            break
    events.reverse()
    if as_json:
        print(json.dumps(events))
    elif events:
        header = ("TIME", "CLIENT", "SERVICE", "PORT", "BACKEND", "EVENT")
        print("\n".join(table(header, map(_row, events))))
    else:
        print("No sessions.")
    if cursor is not None:
        print(f"There are more before these {limit:,}; --limit 0 lists all.", file=sys.stderr)
    for gap in gaps:
        print(f"headroom: {gap}", file=sys.stderr)


def _row(event: dict[str, Any]) -> tuple[str, ...]:
    return (
        f"{datetime.fromisoformat(event['time']).astimezone():%Y-%m-%d %H:%M:%S}",
        endpoint(event["client"], event["clientPort"]),
        event["service"] or "-",
        f"{event['port']}/{event['protocol']}",
        event["backend"] or "-",
        event["event"] + (f": {event['reason']}" if event["reason"] else ""),
    )
