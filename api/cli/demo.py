"""`headroom demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    seconds: Annotated[int, typer.Option(min=5, max=3600, help="How long sessions arrive.")] = 50,
    seed: Annotated[int, typer.Option(help="Picks the arrivals.")] = 1,
    picture: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save the last screen as SVG.")
    ] = None,
) -> None:
    """Watch real sessions placed by real load, beside random placement.

    Builds its hosts in network namespaces, and removes them when it ends.
    """
    from rich.console import Console

    from dispatcher.lab.demo import show

    show(Console(highlight=False), seconds=seconds, seed=seed, picture=picture)
