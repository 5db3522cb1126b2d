"""The record of where sessions went."""

from datetime import datetime

from dispatcher.model.base import Frozen
from dispatcher.model.service import Protocol


class Event(Frozen):
    """A flow began or ended on this node."""

    time: datetime
    service: str | None = None
    backend: str | None = None
    """None if it was removed before the daemon last started."""
    protocol: Protocol
    client: str
    client_port: int
    vip: str
    port: int
    event: str
    """`began`, `closed`, `reset by the client`, `reset by the backend`, `evicted`, `timed out`
    or `moved`."""
    reason: str | None = None
    """For `began`: how the backend stood at that time."""


class HistoryPage(Frozen):
    events: tuple[Event, ...]
    """Newest first."""
    next: int | None
    """The cursor of the next page."""
    gaps: tuple[str, ...]
    """Why events may be missing."""
