"""What the daemon shows of itself."""

from enum import StrEnum

from dispatcher.model.base import Frozen
from dispatcher.model.plan import Delivery
from dispatcher.model.service import Override, Protocol, Service


class BackendState(StrEnum):
    READY = "ready"
    FULL = "full"
    DRAINING = "draining"
    DOWN = "down"


class Verdict(Frozen):
    """Why placement gives a backend its share."""

    state: BackendState
    share: float
    """Its part of the Service's next sessions."""
    room: float | None = None
    """How many more sessions fit; None when no load is known."""
    binding: str | None = None
    """The resource or cap that leaves the least room."""
    session_cost: dict[str, float] = {}
    """What one session is believed to cost, as a fraction of each resource."""
    reason: str


class BackendStatus(Verdict):
    name: str
    addresses: tuple[str, ...]
    delivery: Delivery
    weight: float
    override: Override | None
    sessions: int
    load: dict[str, float]
    """The readings that are known, by resource."""
    load_age: float | None
    """Seconds since the oldest of them."""
    load_problems: tuple[str, ...]
    health: str
    """What the last check found."""
    rules: tuple[int, ...]
    """The positions, from 1, of the rules that select this backend."""


class ServiceStatus(Frozen):
    name: str
    source: str
    spec: Service
    sessions: int
    backends: tuple[BackendStatus, ...]


class Attachment(Frozen):
    interface: str
    mode: str
    """`xdp`, `tc`, or `none` when attaching failed."""
    reason: str


class NodeStatus(Frozen):
    name: str
    version: str
    ready: bool
    attachments: tuple[Attachment, ...]
    draining: bool = False
    sessions: int = 0
    """Those that this node translates, and that would end with it."""
    vips: tuple[str, ...] = ()
    """Those that it answers ARP or NDP for."""
    flows: int
    """Confirmed and open."""
    transient_flows: int
    """Unconfirmed or closed: these make way when the table is full."""
    max_flows: int
    drops: dict[str, int]
    unrecorded: int = 0
    """Events that the history has left out since the daemon started."""
    problems: dict[str, str]
    """What needs an operator, by where it is."""


class Traffic(Frozen):
    """Running totals for one backend, both ways together."""

    service: str
    backend: str
    packets: int
    bytes: int


class Flow(Frozen):
    service: str | None
    backend: str | None
    """None once the backend has been removed, or if a peer chose it."""
    node: str | None = None
    """The peer that holds the flow."""
    protocol: Protocol
    client: str
    client_port: int
    vip: str
    port: int
    state: str
    idle: float
    """Seconds since the last packet, to within a few."""


class FlowPage(Frozen):
    flows: tuple[Flow, ...]
    next: int | None
    """The cursor of the next page."""


class Placement(Frozen):
    """A backend that was picked and debited for a caller."""

    backend: str
    address: str
    port: int
    protocol: Protocol


class PeerStatus(Frozen):
    name: str
    address: str
    state: str
    """`self`, `alive`, `silent` (its datapath answers but its daemon does not) or `dead`."""
    draining: bool
    report_age: float | None
    """Seconds since its last report."""
    handoff: str | None
    """`mac` or `tunnel`; None while there is no way to it."""
    vips: tuple[str, ...]
    """Those that it answers ARP or NDP for."""
