"""Placing a session for a caller, and ending one."""

from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import AfterValidator

from api.routes import JsonRoute, daemon_of, log_change
from dispatcher.model.base import Model, PortNumber
from dispatcher.model.service import Address, HostAddress, refuse_unroutable
from dispatcher.model.status import Placement

router = APIRouter(prefix="/v1/services/{name}", tags=["sessions"], route_class=JsonRoute)


def _as_on_the_wire(address: Address) -> Address:
    """A dual-stack matchmaker knows its IPv4 clients as ::ffff:a.b.c.d."""
    address = getattr(address, "ipv4_mapped", None) or address
    refuse_unroutable(address)
    return address


Client = Annotated[HostAddress, AfterValidator(_as_on_the_wire)]


class PlacementRequest(Model):
    client: Client | None = None
    """Whom the session is for, if rules should apply."""
    port: PortNumber | None = None
    """One of the Service's ports; by default its first."""


class EvictionRequest(Model):
    client: Client


class Eviction(Model):
    flows: int
    """How many were ended."""


@router.post("/placements")
async def place(request: Request, name: str, body: PlacementRequest | None = None) -> Placement:
    """Pick and debit a backend, and return its address."""
    body = body or PlacementRequest()
    return daemon_of(request).place(name, client=body.client, port=body.port)


@router.post("/evictions")
async def evict(request: Request, name: str, body: EvictionRequest) -> Eviction:
    """End a client's flows cleanly, so that it reconnects and is placed afresh."""
    flows = daemon_of(request).evict(name, client=body.client)
    log_change(request, f"{flows} flows of {body.client} were evicted from {name}")
    return Eviction(flows=flows)
