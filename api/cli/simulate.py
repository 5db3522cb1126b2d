"""`headroom simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from dispatcher.model.errors import InvalidError


def simulate(
    scenario_file: Annotated[
        Path | None, typer.Argument(help="YAML or JSON. By default, the built-in scenarios.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run only this scenario. May be repeated.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Runs of each scenario.")] = 8,
    first_seed: Annotated[int, typer.Option(min=0, max=2**31, help="The rest follow.")] = 2000,
    plot: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to draw: a .png, .svg or .pdf.")
    ] = Path("simulation.png"),
) -> None:
    """Compare placement with other balancers' on simulated workloads.

    Runs the real placement code and the real C, so it needs root. It attaches nothing.
    """
    from dispatcher.simulation.scenario import BUILT_IN, ScenarioFile
    from dispatcher.sources.document import Document

    document = Document.read(scenario_file or BUILT_IN)
    scenarios = document.validate(ScenarioFile, document.parse()).named(only)
    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        raise InvalidError("--plot: expected a .png, .svg or .pdf file in a folder that exists")

    from rich.console import Console
    from rich.progress import track

    from dispatcher.simulation import report
    from dispatcher.simulation.compare import compare

    console = Console(highlight=False, markup=False)
    running = compare(scenarios, range(first_seed, first_seed + seeds))
    comparisons = list(
        track(
            running, "Simulating", len(scenarios), transient=True, disable=not console.is_terminal
        )
    )
    console.print(report.table(comparisons), *report.waiting(comparisons), sep="\n")
    report.plot(comparisons, plot)
    console.print(f"The plot is in {plot}.", soft_wrap=True)
