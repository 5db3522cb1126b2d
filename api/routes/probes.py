"""Health, readiness and metrics: all that `--metrics` serves."""

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse

from api import metrics
from api.routes import daemon_of

router = APIRouter(tags=["probes"], default_response_class=PlainTextResponse)


@router.get("/healthz")
async def health(request: Request) -> str:
    """Whether the daemon's loop is ticking."""
    if not daemon_of(request).healthy:
        raise HTTPException(503, "the daemon's loop is not ticking")
    return "ok\n"


@router.get("/readyz")
async def readiness(request: Request) -> str:
    """Whether the configured Services are forwarding."""
    if not daemon_of(request).ready:
        raise HTTPException(503, "not forwarding")
    return "ok\n"


@router.get("/metrics")
async def scrape(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(await request.app.state.metrics.scrape(), media_type=metrics.CONTENT_TYPE)
