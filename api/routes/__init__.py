"""The REST paths, one module for each family, and what they share."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any, cast

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from dispatcher.model.errors import NotFoundError
from dispatcher.model.status import ServiceStatus

if TYPE_CHECKING:
    from dispatcher.admin import Admin

log = logging.getLogger("api.changes")

MAX_BODY = 4 << 20


def daemon_of(request: Request) -> "Admin":
    return cast("Admin", request.app.state.daemon)


def log_change(request: Request, change: str) -> None:
    who = request.state.who
    log.info("%s, by %s", change, who, extra={"who": who})


async def each_service(daemon: "Admin") -> AsyncIterator[ServiceStatus]:
    """Every Service in turn, letting the daemon tick in between."""
    for name in sorted(daemon.service_names()):
        try:
            status = daemon.service(name)
        except NotFoundError:
            continue
        yield status
        await asyncio.sleep(0)


class _JsonRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in super().stream():
            if (size := size + len(chunk)) > MAX_BODY:
                raise HTTPException(413, f"expected a body of at most {MAX_BODY >> 20} MiB")
            yield chunk

    async def json(self) -> Any:
        # Unlike the standard parser, this one bounds nesting and refuses lone surrogates.
        try:
            return from_json((await self.body()).removeprefix(b"\xef\xbb\xbf"))
        except ValueError as error:
            raise HTTPException(422, f"expected JSON: {error}") from None


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its Content-Type says: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            headers = [(b"content-type", b"application/json"), *request.scope["headers"]]
            request.scope["headers"] = headers
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_as_json
