"""`doctor`: whether this host is fit for Headroom, and how to mend it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from api.cli.options import PIN_DIR, SOCKET, STATE_DIR, AsJson, PinDir, Socket, StateDir, connect
from dispatcher.model.errors import HeadroomError
from dispatcher.model.text import printable

if TYPE_CHECKING:
    from dispatcher.doctor import Case, Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


def doctor(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Check for this file's uplinks and peers.")
    ] = None,
    as_json: AsJson = False,
    socket: Socket = SOCKET,
    state_dir: StateDir = STATE_DIR,
    pin_dir: PinDir = PIN_DIR,
) -> None:
    """Check this host, and say how to mend each finding.

    It changes nothing, and exits with 1 if Headroom cannot work here.
    """
    from dispatcher.datapath.build import require_root
    from dispatcher.doctor import Case, examine
    from dispatcher.model.config import NodeSettings
    from dispatcher.sources.file import FileSource

    require_root()
    case = Case(settings=NodeSettings(), pin_dir=pin_dir, state_dir=state_dir)
    if config:
        desired = FileSource(config).read()
        case.settings, case.services = desired.settings, list(desired.services.values())
    _ask_daemon(case, socket)
    findings = []
    for check, finding in examine(case):
        findings.append({"check": check, **finding._asdict()})
        if not as_json:
            _show(check, finding)
    if as_json:
        print(json.dumps(findings))
    raise typer.Exit(any(each["level"] == "failure" for each in findings))


def _ask_daemon(case: "Case", socket: Path) -> None:
    from dispatcher.model.status import NodeStatus, PeerStatus

    client = connect(socket)
    if client.is_answering():
        try:
            case.node = NodeStatus.model_validate(client.get("node"))
            case.peers = [PeerStatus.model_validate(each) for each in client.get("peers")]
        except (HeadroomError, ValueError) as error:  # the latter from another release
            case.silence = str(error).splitlines()[0]


def _show(check: str, finding: "Finding") -> None:
    level = typer.style(f"{finding.level:7}", fg=_COLOURS[finding.level])
    typer.echo(f"{level}  {check:10}  {printable(finding.text)}")
    if finding.remedy:
        typer.echo(f"{'':21}To mend it, {printable(finding.remedy)}.")
