"""Where sessions went, why, and how they ended."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request
from pydantic import AfterValidator, AwareDatetime, IPvAnyAddress

from api.routes import daemon_of
from dispatcher.history import Search
from dispatcher.model.history import HistoryPage

router = APIRouter(prefix="/v1", tags=["sessions"])


def _in_utc(time: datetime) -> datetime:
    try:
        return time.astimezone(UTC)
    except OverflowError:
        raise ValueError("expected a year from 1 to 9999") from None


Time = Annotated[AwareDatetime, AfterValidator(_in_utc)]


@router.get("/history")
async def list_history(
    request: Request,
    service: str | None = None,
    client: IPvAnyAddress | None = None,
    since: Time | None = None,
    until: Time | None = None,
    cursor: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> HistoryPage:
    """A page of the flows that began or ended on this node. Pass its `next` as `cursor`."""
    client = getattr(client, "ipv4_mapped", None) or client
    return await daemon_of(request).history(Search(service, client, since, until, cursor, limit))
