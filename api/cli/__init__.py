"""The `headroom` command. Each module imports what is heavy only when its command runs."""

import os
import sys
from typing import Annotated

import typer
from typer.core import TyperGroup, TyperOption

from api.cli import (
    check,
    controller,
    demo,
    doctor,
    drain,
    flows,
    history,
    run,
    scaler,
    simulate,
    status,
)
from api.cli.options import PIN_DIR, SOCKET, STATE_DIR, PinDir, Socket, StateDir
from dispatcher.model.errors import HeadroomError
from dispatcher.model.text import printable

# Plain help: importing Rich to draw boxes would double the time that it takes.
app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)

app.command()(run.run)
app.command()(check.check)
app.command()(status.status)
app.command()(status.top)
app.command()(status.explain)
app.command()(flows.flows)
app.command()(history.history)
app.command()(drain.drain)
app.command()(drain.undrain)
app.command()(flows.evict)
app.command()(doctor.doctor)
app.command()(run.detach)
app.command()(controller.controller)
app.command()(scaler.scaler)
app.command(hidden=True)(controller.retire)
app.command()(demo.demo)
app.command()(simulate.simulate)
app.command()(check.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"headroom {version('headroom-lb')}")
        raise typer.Exit


@app.callback()
def headroom(
    socket: Socket = SOCKET,
    state_dir: StateDir = STATE_DIR,
    pin_dir: PinDir = PIN_DIR,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A load balancer that places long, heavy sessions where there is room.

    Each option of a command is also read from HEADROOM_<NAME>: --state-dir from HEADROOM_STATE_DIR.
    """
    # These may come before the command's name as well as after it.
    os.environ.update(
        HEADROOM_SOCKET=str(socket),
        HEADROOM_STATE_DIR=str(state_dir),
        HEADROOM_PIN_DIR=str(pin_dir),
    )


def main() -> None:
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    for command in group.commands.values():
        for option in command.params:
            if isinstance(option, TyperOption) and not option.envvar:
                option.envvar = f"HEADROOM_{option.opts[0][2:].upper().replace('-', '_')}"
                option.show_envvar = False
    try:
        group(prog_name="headroom", help_option_names=["-h", "--help"])
    except HeadroomError as error:
        sys.exit(f"headroom: {printable(str(error))}")
