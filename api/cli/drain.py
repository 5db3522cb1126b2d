"""`drain` and `undrain`: stopping and resuming the new sessions of a backend, or of a node."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.options import SOCKET, Socket, complete_backend, connect, service_argument
from api.text import count
from dispatcher.model.errors import ConflictError, InvalidError, NotFoundError

_POLL = 0.25

ServiceName = Annotated[str | None, service_argument("[SERVICE]")]
BackendName = Annotated[
    str | None, typer.Argument(metavar="[BACKEND]", autocompletion=complete_backend)
]
# HEADROOM_NODE is the node's name, for `run`.
WholeNode = Annotated[
    bool,
    typer.Option(
        "--node", envvar="HEADROOM_WHOLE_NODE", show_envvar=False, help="This whole node instead."
    ),
]


def drain(
    service: ServiceName = None,
    backend: BackendName = None,
    node: WholeNode = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return when no session is left.")] = False,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="End the sessions that are left after this long."),
    ] = None,
    socket: Socket = SOCKET,
) -> None:
    """Send a backend, or this node, no new sessions.

    A node also hands its VIPs to its peers, and the command waits for its sessions to end.
    """
    if node and not service:
        if deadline:
            raise InvalidError("--deadline is for a backend: drain each that has sessions left")
        _drain_node(socket)
        return
    target = _Backend(socket, service, backend, node)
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


def undrain(
    service: ServiceName = None,
    backend: BackendName = None,
    node: WholeNode = False,
    socket: Socket = SOCKET,
) -> None:
    """Let a drained backend, or this node, take new sessions again."""
    if node and not service:
        connect(socket).call("DELETE", "node", "drain")
        print("This node is no longer drained.")
        return
    target = _Backend(socket, service, backend, node)
    target.override()
    found = target.service()
    if any(each["name"] == backend and each["drain"] for each in found["spec"]["backends"]):
        raise ConflictError(f"{backend} is still drained, by its source ({found['source']})")
    but = "" if target.status()["weight"] else ", but its weight is 0"
    print(f"{backend} is no longer drained{but}.")


def _drain_node(socket: Path) -> None:
    client, said = connect(socket), ""
    client.call("PUT", "node", "drain")
    while True:
        node = client.get("node")
        if not node["draining"]:
            raise ConflictError(f"{node['name']} was undrained meanwhile")
        left = f"{count(len(node['vips']), 'VIP')} and {count(node['sessions'], 'session')} left."
        if left != said:
            print(left if said else f"Draining {node['name']}: {left}", flush=True)
            said = left
        has_heir = any(p["state"] != "dead" and not p["draining"] for p in client.get("peers"))
        if not node["sessions"] and not (node["vips"] and has_heir):
            break
        time.sleep(_POLL)
    if node["vips"]:
        print(f"No peer can take {', '.join(node['vips'])}, so this node still answers there.")


class _Backend:
    def __init__(self, socket: Path, service: str | None, name: str | None, node: bool) -> None:
        if node or not (service and name):
            raise InvalidError("give either a Service and one of its backends, or --node")
        self._client = connect(socket)
        self._service = service
        self._name = name

    def service(self) -> Any:
        return self._client.get("services", self._service)

    def status(self) -> Any:
        for backend in self.service()["backends"]:
            if backend["name"] == self._name:
                return backend
        raise NotFoundError(f"Service {self._service} has no backend named {self._name}")

    def override(self, **change: object) -> None:
        """Replace what the override says of draining, and keep its weight."""
        if (weight := (self.status()["override"] or {}).get("weight")) is not None:
            change["weight"] = weight
        path = ("services", self._service, "backends", self._name, "override")
        self._client.call("PUT" if change else "DELETE", *path, body=change or None)
