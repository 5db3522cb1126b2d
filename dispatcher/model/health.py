"""How backends are checked, and what a node does about one that stays down."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, HttpUrl, model_validator

from dispatcher.model.base import Choice, Duration, Model, Name, PortOrName, UrlPath

Streak = Annotated[int, Field(ge=1, le=100)]
Payload = Annotated[str, Field(max_length=1024)]


class CheckType(Choice):
    TCP = "TCP"
    HTTP = "HTTP"
    HTTPS = "HTTPS"
    GRPC = "GRPC"
    UDP = "UDP"
    NONE = "None"


class TlsFiles(Model):
    """PEM files on the node, read again when they change. Not for tenants to name."""

    ca: Path | None = None
    """The authorities that may sign a backend's certificate."""
    cert: Path | None = None
    """The client certificate."""
    key: Path | None = None
    """Its key, unless `cert` holds that too."""

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("key needs cert")
        return self


_ONLY_FOR = {
    "path": (CheckType.HTTP, CheckType.HTTPS),
    "serverName": (CheckType.HTTP, CheckType.HTTPS, CheckType.GRPC),
    "grpcService": (CheckType.GRPC,),
    "tls": (CheckType.HTTPS, CheckType.GRPC),
    "tlsFiles": (CheckType.HTTPS, CheckType.GRPC),
    "send": (CheckType.UDP,),
    "expect": (CheckType.UDP,),
}


class HealthCheck(Model):
    type: CheckType | None = None
    """By default TCP, where the Service has a TCP port. `None` turns passive checks off too."""
    port: PortOrName | None = None
    """A number, or a name in each backend's `ports`. By default, the first target port."""
    interval: Annotated[Duration, Field(ge=0.1, le=3600)] = 2
    timeout: Annotated[Duration, Field(ge=0.01, le=60)] = 1
    rise: Streak = 2
    """Passes in a row that bring a backend back."""
    fall: Streak = 3
    """Failures in a row that take it out."""
    path: UrlPath | None = None
    """HTTP and HTTPS: what to get. By default `/`."""
    server_name: Name | None = None
    """The Host header, and the name on the certificate. It is never resolved."""
    grpc_service: Name | None = None
    """GRPC: the service to ask about. By default, the whole server."""
    tls: bool = False
    """GRPC: use TLS. `tlsFiles` implies it."""
    tls_files: TlsFiles | None = None
    send: Payload | None = None
    """UDP: the text to send. By default, an empty datagram."""
    expect: Payload | None = None
    """UDP: text that the reply must contain. Without it, silence passes."""

    @model_validator(mode="after")
    def _keys_suit_the_type(self) -> Self:
        for key, value in self.model_dump(exclude_defaults=True).items():
            if key in _ONLY_FOR and value is not None and self.type not in _ONLY_FOR[key]:
                raise ValueError(f"{key} needs type {' or '.join(_ONLY_FOR[key])}")
        return self


class Fencing(Model):
    """What the node does about a backend that stays down."""

    command: Annotated[tuple[str, ...], Field(max_length=64, repr=False)] = ()
    """A program and its arguments, run without a shell."""
    webhook: HttpUrl | None = Field(None, repr=False)
    """Gets a POST that names the backend."""
    after: Annotated[Duration, Field(ge=0.1)] = 60
    """How long a backend must stay down, and the least time between two fencings."""
    timeout: Annotated[Duration, Field(ge=0.1, le=3600)] = 30

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if bool(self.command) == bool(self.webhook):
            raise ValueError("expected either command or webhook")
        return self
