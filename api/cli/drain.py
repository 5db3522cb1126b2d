"""`drain` and `undrain`: stopping and resuming a backend's new sessions."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.options import SOCKET, BackendName, ServiceName, Socket, connect
from api.text import count
from dispatcher.model.errors import ConflictError, NotFoundError

_POLL = 0.25


def drain(
    service: ServiceName,
    backend: BackendName,
    wait: Annotated[bool, typer.Option("--wait", help="Return when no session is left.")] = False,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="End the sessions that are left after this long."),
    ] = None,
    socket: Socket = SOCKET,
) -> None:
    """Send a backend no new sessions."""
    target = _Backend(socket, service, backend)
    target.override(drain=True, deadline=deadline)
    left = target.status()["sessions"]
    print(f"Draining {backend}: {count(left, 'session')} left.", flush=True)
    while wait and left:
        time.sleep(_POLL)
        status = target.status()
        if not (status["override"] or {}).get("drain"):
            raise ConflictError(f"{backend} was undrained meanwhile")
        if status["sessions"] != left:
            left = status["sessions"]
            print(f"{count(left, 'session')} left.", flush=True)


def undrain(service: ServiceName, backend: BackendName, socket: Socket = SOCKET) -> None:
    """Let a drained backend take new sessions again."""
    target = _Backend(socket, service, backend)
    target.override()
    found = connect(socket).get("services", service)
    if any(each["name"] == backend and each["drain"] for each in found["spec"]["backends"]):
        raise ConflictError(f"{backend} is still drained, by its source ({found['source']})")
    print(f"{backend} is no longer drained.")


class _Backend:
    def __init__(self, socket: Path, service: str, name: str) -> None:
        self._client = connect(socket)
        self._service = service
        self._name = name

    def status(self) -> Any:
        for backend in self._client.get("services", self._service)["backends"]:
            if backend["name"] == self._name:
                return backend
        raise NotFoundError(f"Service {self._service} has no backend named {self._name}")

    def override(self, **change: object) -> None:
        """Replace what the override says of draining, and keep its weight."""
        if (weight := (self.status()["override"] or {}).get("weight")) is not None:
            change["weight"] = weight
        path = ("services", self._service, "backends", self._name, "override")
        self._client.call("PUT" if change else "DELETE", *path, body=change or None)
