"""The options and arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dispatcher.model.errors import HeadroomError

if TYPE_CHECKING:
    from api.client import Client

SOCKET = Path("/run/headroom/admin.sock")
STATE_DIR = Path("/var/lib/headroom")
PIN_DIR = Path("/sys/fs/bpf/headroom")


def connect(socket: Path) -> "Client":
    from api.client import Client

    return Client(socket)


def _complete_service(context: typer.Context, incomplete: str) -> list[str]:
    try:
        names = connect(context.params.get("socket") or SOCKET).get("service-names")
    except HeadroomError:
        return []
    return [name for name in names if name.startswith(incomplete)]


def complete_backend(context: typer.Context, incomplete: str) -> list[str]:
    try:
        client = connect(context.params.get("socket") or SOCKET)
        backends = client.get("services", context.params["service"])["backends"]
    except HeadroomError:
        return []
    return [each["name"] for each in backends if each["name"].startswith(incomplete)]


def service_argument(metavar: str, meaning: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=meaning, autocompletion=_complete_service)


def _path(name: str, meaning: str) -> Any:
    # Not `readable`: that check would hide our own advice to use sudo.
    return typer.Option(envvar=f"HEADROOM_{name}", help=meaning, readable=False)


Socket = Annotated[Path, _path("SOCKET", "The daemon's admin socket.")]
StateDir = Annotated[Path, _path("STATE_DIR", "Where what must survive a reboot is kept.")]
PinDir = Annotated[Path, _path("PIN_DIR", "Where programs and maps are pinned, on bpffs.")]
LogFormat = Annotated[Literal["text", "json"], typer.Option(case_sensitive=False)]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], typer.Option(case_sensitive=False)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ServiceName = Annotated[str, service_argument("SERVICE")]
AnyService = Annotated[str | None, service_argument("[SERVICE]", "Only this Service.")]
