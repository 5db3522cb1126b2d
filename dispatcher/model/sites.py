"""Another pool or cluster, as a backend: how to ask what room it has, and what it answers."""

import contextlib
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, IPvAnyNetwork

from dispatcher.model.base import Frozen, Model, Name


def _is_origin(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isprintable() and "@" not in url and parts.port != 0
        if is_plain and parts.hostname and url.removesuffix("/") == f"https://{parts.netloc}":
            return url.removesuffix("/")
    raise ValueError("expected https://HOST:PORT, with no path")


Origin = Annotated[str, Field(max_length=300), AfterValidator(_is_origin)]


class RemoteSite(Model):
    """The backend is another site's VIP. It gets sessions while that site reports room."""

    urls: Annotated[tuple[Origin, ...], Field(min_length=1, max_length=64)]
    """The APIs of its nodes. When one fails, the next is asked."""
    token_file: Path
    ca_file: Path | None = None
    """By default, the system's authorities."""
    service: Name | None = None
    """This Service's name there, if it differs."""
    sources: Annotated[tuple[IPvAnyNetwork, ...], Field(max_length=256)] = ()
    """Where its own overflow comes from, which is never passed on. By default, as in `urls`."""

    @property
    def senders(self) -> list[IPv4Network | IPv6Network]:
        networks = list(self.sources)
        for url in () if networks else self.urls:
            with contextlib.suppress(ValueError):  # a host name
                networks.append(ip_network(urlsplit(url).hostname or ""))
        return networks


class PoolHeadroom(Frozen):
    """What a pool's own backends can still take. Other sites are never counted."""

    model_config = ConfigDict(extra="ignore")  # The reader may be of an older release.

    room: Annotated[int, Field(ge=0)] | None
    """How many more sessions fit. None if there is room, and nothing says how much."""
    sessions: int = 0
    demand: float | None = None
    """How many backends those fill."""


class SiteReport(NamedTuple):
    """The latest word from a site."""

    room: int | None = 0
    received: float = 0
    problem: str | None = "no report yet"
