"""The FastAPI apps: the admin API, and the part of it that `--metrics` serves."""

import warnings
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from api.metrics import Metrics
from api.page.recent import Recent
from api.routes import headroom, history, node, page, probes, services, sessions
from dispatcher.model import errors
from dispatcher.model.base import Model
from dispatcher.model.faults import Fault, first_fault
from dispatcher.model.text import printable

if TYPE_CHECKING:
    from dispatcher.admin import Admin

# FastAPI silences this for its own body fields, but our models are built later, on first use.
warnings.filterwarnings("ignore", "The 'alias' attribute with value .* has no effect")

_STATUS = {errors.InvalidError: 422, errors.NotFoundError: 404, errors.ConflictError: 409}


class Problem(Model):
    detail: str
    """What was wrong, where, and what was expected."""


def admin_app(daemon: "Admin", metrics: Metrics, recent: Recent) -> FastAPI:
    app = _app(daemon, metrics, openapi_url="/openapi.json")
    app.state.recent = recent
    for module in (headroom, history, node, page, services, sessions):
        app.include_router(module.router)
    return app


def metrics_app(daemon: "Admin", metrics: Metrics) -> FastAPI:
    return _app(daemon, metrics, openapi_url=None)


def _app(daemon: "Admin", metrics: Metrics, *, openapi_url: str | None) -> FastAPI:
    problem: dict[str, Any] = {"model": Problem}
    app = FastAPI(
        title="Headroom",
        version=version("headroom-lb"),
        openapi_url=openapi_url,
        docs_url=None,  # Both of FastAPI's viewers load their code from the internet.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        responses={"4XX": problem, 503: problem},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={errors.HeadroomError: _refuse, RequestValidationError: _refuse_input},
    )
    app.state.daemon, app.state.metrics = daemon, metrics
    app.include_router(probes.router)
    return app


async def _refuse(request: Request, error: errors.HeadroomError) -> JSONResponse:
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 503)
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"detail": printable(str(error))}, status, headers)


async def _refuse_input(request: Request, error: RequestValidationError) -> JSONResponse:
    fault = first_fault(error.errors())
    # The path starts with where the value came from: the body, the query or the URL's path.
    if len(fault.path) > 1:
        fault = Fault(fault.path[1:], fault.message)
    elif error.body is None:
        fault = Fault((), "expected a JSON object as the body")
    return JSONResponse({"detail": str(fault)}, 422)
