"""`headroom demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    seconds: Annotated[int, typer.Option(min=5, max=3600, help="How long sessions arrive.")] = 50,
    nodes: Annotated[
        int, typer.Option(min=1, max=5, help="With more than one, watch a node die instead.")
    ] = 1,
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

    console = Console(highlight=False)
    if nodes == 1:
        show(console, seconds=seconds, seed=seed, picture=picture)
    else:
        from dispatcher.lab.demo.failover import show_failover

        show_failover(console, nodes=nodes, seconds=seconds, seed=seed, picture=picture)
