"""Comparisons as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from dispatcher.model.errors import InvalidError
from dispatcher.simulation.compare import HEADROOM, Comparison
from dispatcher.simulation.rivals import ORACLE

_MEASURE = "% of session time on an overloaded backend"
_COLOURS = {HEADROOM: "#0b7a75", ORACLE: "#d9b44a"}
_RIVAL_COLOUR = "#b4bac1"
_PANELS_ACROSS = 4


def table(comparisons: Sequence[Comparison]) -> Table:
    table = Table(
        "Scenario",
        title=f"{_MEASURE}, mean of {len(comparisons[0].scores[HEADROOM].overloaded)} seeds",
        caption="Excess: Headroom's over the oracle, as a part of the best rival's.",
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
    )
    for name in (*comparisons[0].scores, "Excess"):
        style = "bold" if name == HEADROOM else ""
        table.add_column(name.replace(" ", "\n"), justify="right", style=style)
    for each in comparisons:
        means = (f"{mean:.2f}" for mean in each.overloaded.values())
        table.add_row(
            each.scenario.name, *means, "" if each.excess is None else f"{each.excess:.2f}"
        )
    return table


def waiting(comparisons: Sequence[Comparison]) -> list[str]:
    """What overload does not show: a line for each scenario in which Headroom held clients back."""
    return [
        f"{each.scenario.name}: at worst, a client waited {score.longest_wait.max():.0f} s, "
        f"{score.unplaced.max():.0f} were left waiting, "
        f"and the fullest machine ended at {score.fullest.max():.0%}."
        for each in comparisons
        if (score := each.scores[HEADROOM]).longest_wait.any() or score.unplaced.any()
    ]


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    across = min(len(comparisons), _PANELS_ACROSS)
    down = -(-len(comparisons) // across)
    figure = Figure(figsize=(2 + 2.4 * across, 0.6 + 1.9 * down), layout="constrained")
    figure.suptitle(
        f"{_MEASURE}\n(less is better)" if across == 1 else f"{_MEASURE} (less is better)"
    )
    for index, each in enumerate(comparisons):
        axes, means = figure.add_subplot(down, across, index + 1), each.overloaded
        colours = [_COLOURS.get(name, _RIVAL_COLOUR) for name in means]
        bars = axes.barh(list(means), list(means.values()), color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
        axes.set_title(each.scenario.name, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.3 * max(*means.values(), 0.01)))
        axes.invert_yaxis()
        axes.tick_params(left=False, labelleft=index % across == 0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise InvalidError(f"cannot write {path}: {error.strerror}") from None
