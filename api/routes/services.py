"""Services, and what an operator or a backend may say about one of their backends."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from api.routes import JsonRoute, daemon_of, each_service, log_change
from dispatcher.model.base import Name
from dispatcher.model.errors import ConflictError, InvalidError, NoRoomError
from dispatcher.model.faults import validate
from dispatcher.model.load import Report
from dispatcher.model.service import Override, Service
from dispatcher.model.status import ServiceStatus

router = APIRouter(prefix="/v1/services", tags=["services"], route_class=JsonRoute)


class ServiceBody(Service):
    name: Name = ""
    """By default, the name in the path."""

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        self.check_port_names()


@router.get("", response_model=list[ServiceStatus])
async def list_services(request: Request, spec: bool = True) -> Response:
    """Every Service, by name. `spec=false` leaves out each one's backends and policy as written."""
    exclude = None if spec else {"spec": {"backends", "policy"}}

    async def pieces() -> AsyncIterator[str]:
        yield "["
        separator = ""
        async for status in each_service(daemon_of(request)):
            yield separator + status.model_dump_json(exclude=exclude)
            separator = ","
        yield "]"

    return StreamingResponse(pieces(), media_type="application/json")


@router.get("/{name}")
async def get_service(request: Request, name: str) -> ServiceStatus:
    """A Service, with each backend's share and the reason for it."""
    return daemon_of(request).service(name)


@router.put("/{name}")
async def put_service(request: Request, name: Name, body: ServiceBody) -> ServiceStatus:
    """Create or replace a Service. It is on disk and in the kernel when this returns."""
    if body.name not in ("", name):
        raise InvalidError(f"name: expected {name}, as in the path, not {body.name}")
    if body.has_sites and not request.state.is_root:
        raise InvalidError("load.site sends a file of this node to a host: it needs the socket")
    daemon = daemon_of(request)
    try:
        await daemon.put_service(validate(Service, dict(body) | {"name": name}))
    except NoRoomError as error:
        raise ConflictError(str(error)) from None  # Trying again would not help.
    log_change(request, f"Service {name} was written")
    return daemon.service(name)


@router.delete("/{name}", status_code=204)
async def delete_service(request: Request, name: str) -> None:
    """Remove a Service that was written over REST."""
    await daemon_of(request).delete_service(name)
    log_change(request, f"Service {name} was deleted")


@router.put("/{name}/backends/{backend}/load", status_code=204)
async def push_load(request: Request, name: str, backend: str, report: Report) -> None:
    """Push a reading, as fractions."""
    daemon_of(request).push_load(name, backend, report)


@router.put("/{name}/backends/{backend}/override", status_code=204)
async def put_override(request: Request, name: str, backend: str, override: Override) -> None:
    """Drain a backend or change its weight, whichever source defines it."""
    await daemon_of(request).set_override(name, backend, override)
    change = override.model_dump_json(exclude_none=True)
    log_change(request, f"backend {backend} of {name} was overridden with {change}")


@router.delete("/{name}/backends/{backend}/override", status_code=204)
async def delete_override(request: Request, name: str, backend: str) -> None:
    """Go back to what the backend's source says."""
    await daemon_of(request).set_override(name, backend, None)
    log_change(request, f"the override of backend {backend} of {name} was removed")
