"""What passes between the datapath and those who steer it.

Every backend of every Service has a *row*: its number in the kernel, and its index in each array
here and in `Loads`. A row is stable while its backend is configured, and may be reused afterwards.
Arrays are as long as the highest row ever used, so some entries belong to no backend.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.service import Backend, Service

UNLIMITED = 2**31 - 1


class Delivery(StrEnum):
    """How packets reach a backend."""

    LOCAL = "local"
    NAT = "nat"
    PEER = "peer"


@dataclass(frozen=True, slots=True)
class Member:
    row: int
    backend: Backend
    delivery: Delivery
    identity: int = 0
    """A digest of its name and its Service's: the same on every node."""


@dataclass(frozen=True, slots=True)
class Roster:
    """A Service as the kernel knows it."""

    service: Service
    members: tuple[Member, ...]
    groups: Mapping[int, tuple[int, ...]]
    """The rows that a session may choose from, by group number, which is unique on the node.

    Rules, address families and named ports make groups; most Services have one.
    """


@dataclass(frozen=True, slots=True)
class Counts:
    """The kernel's counters, by row. The running totals never fall while a row is in use."""

    sessions: NDArray[np.int64]
    """Confirmed and active now."""
    pending: NDArray[np.int64]
    """Placed, but not yet confirmed by the client. A flood inflates this: never learn from it."""
    reserved: NDArray[np.int64]
    """Handed out over REST, and too recent to show in a reading."""
    started: NDArray[np.int64]
    """Running total of sessions."""
    attempts: NDArray[np.int64]
    """Running total of flows sent to the backend."""
    accepted: NDArray[np.int64]
    """Running total of flows that it answered: a SYN-ACK, or a first datagram."""
    refused: NDArray[np.int64]
    """Running total of flows that it refused: a reset to a SYN, or port-unreachable."""
    sockets: NDArray[np.int64] | None = None
    """Those of `sessions` that were placed at connect(), which a peer's own node never sees."""


class Rung(NamedTuple):
    """While a zone holds `n < until` sessions, its next has the priority `base + step * n`."""

    until: int
    base: float
    step: float


@dataclass(frozen=True, slots=True)
class Zones:
    """How a policy divides sessions between parts of a Service, which the kernel calls zones.

    Among backends that stand alike (with room, or without), the lowest priority wins, before tiers
    and scores are compared. A zone's `n` counts its backends' sessions on every node of the pool.
    Between ticks, a session that ends still counts towards `step * n`, so that short ones take
    turns too. One that is past its last rung is capped, as a backend is at `maxSessions`.
    """

    of_row: NDArray[np.uint16]
    """0 for none. A zone is numbered by the row of any one of its backends."""
    ladders: Mapping[int, tuple[Rung, ...]]
    """Those that have changed: at most four rungs each, kept to 1/65536 and within 2**46."""
    handicap: NDArray[np.float64]
    """Added to a zone's priority, by its number."""


@dataclass(frozen=True, slots=True)
class Plan:
    """One tick's decisions, by row. `bpf/select.h` acts on them for each new session.

    With `taken = sessions + reserved + pending`, a usable backend *has room* while
    `taken < capacity`. Of those with room the lowest `tier` wins, and within it the highest
    `merit - step * taken`. If none has room, the policy's `whenFull` applies, and `Spread` takes
    the highest such score of any tier. The kernel enforces `maxSessions` by itself.

    `Balance`, `Squeeze` and `LeastSessions` compare every member of a group, or 128 of a larger
    one; but `Balance` first tries eight draws from the table when a group has over 16 members.
    `Hash`, `Random` and `RoundRobin` take the first backend with room that the table gives them
    (by the flow's hash, by chance and in turn), and compare members only after eight misses.
    """

    usable: NDArray[np.bool_]
    """May take new sessions."""
    failed: NDArray[np.bool_]
    """Is down, so its UDP flows and its clients' affinity should move."""
    capacity: NDArray[np.int32]
    tier: NDArray[np.uint16]
    merit: NDArray[np.float64]
    """Kept to 1/65536, and within 2**30 either way."""
    step: NDArray[np.float64]
    """Kept to 1/65536, and below 2**15."""
    tables: Mapping[int, NDArray[np.uint16]]
    """The rows in each slot of each table that has changed, by group number. May be empty."""
    zones: Zones | None = None
    elsewhere: NDArray[np.int64] | None = None
    """What to add to this kernel's count of sessions, to make the whole pool's."""
