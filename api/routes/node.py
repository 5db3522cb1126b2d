"""The node, and the flows that it holds."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import IPvAnyAddress

from api.routes import daemon_of, log_change
from dispatcher.model.status import FlowPage, NodeStatus, PeerStatus

router = APIRouter(prefix="/v1", tags=["node"])


@router.get("/node")
async def get_node(request: Request) -> NodeStatus:
    """Attachments and why, table use, drops by reason, and what needs an operator."""
    return daemon_of(request).node()


@router.put("/node/drain", status_code=204)
async def drain_node(request: Request) -> None:
    """Hand over this node's VIPs, and send its backends no new sessions."""
    await daemon_of(request).drain_node(True)
    log_change(request, "the node was drained")


@router.delete("/node/drain", status_code=204)
async def undrain_node(request: Request) -> None:
    await daemon_of(request).drain_node(False)
    log_change(request, "the node was undrained")


@router.get("/peers")
async def list_peers(request: Request) -> list[PeerStatus]:
    """Every node of the pool, this one too: its state, its VIPs and the age of its report."""
    return daemon_of(request).peers()


@router.get("/service-names")
async def list_service_names(request: Request) -> list[str]:
    """The Services' names alone, which is quick however many backends they have."""
    return sorted(daemon_of(request).service_names())


@router.get("/flows")
async def list_flows(
    request: Request,
    service: str | None = None,
    client: IPvAnyAddress | None = None,
    cursor: Annotated[int, Query(ge=0, lt=2**53)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> FlowPage:
    """A page of flows. Pass its `next` as `cursor` until that is null."""
    return daemon_of(request).flows(service=service, client=client, cursor=cursor, limit=limit)
