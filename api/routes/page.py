"""The status page's path."""

from collections.abc import Sequence
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse

from api.routes import daemon_of
from dispatcher.model.status import BackendStatus, ServiceStatus

router = APIRouter(include_in_schema=False)

_ROWS = 100
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"


@router.get("/")
async def status_page(
    request: Request,
    service: str | None = None,
    start: str = "",
    skip: Annotated[int, Query(ge=0)] = 0,
) -> HTMLResponse:
    """One Service, or all from the one named `start`; a screenful of backends at a time."""
    from api.page.render import render  # Most nodes never show the page, nor pay for Jinja.

    daemon = daemon_of(request)
    names = sorted(daemon.service_names())
    shown: list[tuple[ServiceStatus, Sequence[BackendStatus]]] = []
    room, more = _ROWS, None
    for name in [service] if service else [name for name in names if name >= start]:
        status = daemon.service(name)
        backends = status.backends[skip : skip + room]
        if room:
            shown.append((status, backends))
        if not room or skip + room < len(status.backends):
            more = "?" + urlencode({"service" if service else "start": name, "skip": skip + room})
            break
        room, skip = room - max(len(backends), 1), 0
    page = render(
        daemon.node(), names, shown, request.app.state.recent, selected=service, more=more
    )
    return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})
