"""What another site asks before it sends sessions here."""

from fastapi import APIRouter, Request

from api.routes import daemon_of
from dispatcher.model.sites import PoolHeadroom
from dispatcher.placement.demand import pool_headroom

router = APIRouter(prefix="/v1/services/{name}", tags=["services"])


@router.get("/headroom")
async def get_headroom(request: Request, name: str) -> PoolHeadroom:
    """How many more sessions this pool's own backends can take."""
    return pool_headroom(daemon_of(request).service(name))
