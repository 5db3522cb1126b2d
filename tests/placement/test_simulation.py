"""`headroom simulate`, which runs the real C."""

import asyncio
import subprocess
import sys
from ipaddress import ip_address

import pytest

from dispatcher.datapath.sandbox import ACK, SYN, Sandbox
from dispatcher.simulation.compare import HEADROOM, compare
from dispatcher.simulation.scenario import BUILT_IN, ScenarioFile
from dispatcher.sources.document import Document
from tests.placement.bench import Bench, roster

SMALL = """
scenarios:
  - name: mine
    machines: [{capacity: 4}, {capacity: 12, pods: 2}]
    sessions: {load: 0.7, lasting: 10s}
    duration: 40s
    warmUp: 10s
"""


def simulate(folder, text, *options):
    (folder / "scenarios.yaml").write_text(text)
    command = [sys.executable, "-c", "from api.cli import main; main()", "simulate"]
    arguments = [folder / "scenarios.yaml", "--plot", folder / "plot.svg", *options]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def comparisons():
    document = Document.read(BUILT_IN)
    file = document.validate(ScenarioFile, document.parse())
    scenarios = file.named(["unequal-backends", "power-returns"])
    return {each.scenario.name: each for each in compare(scenarios, range(500, 504))}


def test_headroom_halves_the_best_rivals_excess_with_no_capacities_told(comparisons):
    assert comparisons["unequal-backends"].excess <= 0.5


def test_when_power_returns_all_are_placed_and_no_backend_ends_over_its_limit(comparisons):
    score = comparisons["power-returns"].scores[HEADROOM]
    assert not score.unplaced.any()
    assert not score.overloaded.any()
    assert score.fullest.max() <= 0.9 + 1e-6


def test_the_command_prints_a_table_and_draws_a_plot(tmp_path):
    result = simulate(tmp_path, SMALL, "--seeds", "2")
    assert result.returncode == 0, result.stderr
    (row,) = (line.split() for line in result.stdout.splitlines() if "mine" in line)
    assert float(row[1]) > float(row[5]), "random placement overloads more than Headroom"
    assert "Headroom" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SMALL.replace("capacity: 4", "capacity: -4"), [], "scenarios.yaml:4: "),
        (SMALL.replace("40s", "6d"), [], "expected at most 200,000 sessions"),
        (SMALL.replace("40s", "5s"), [], "longer than warmUp"),
        (SMALL, ["--only", "yours"], "expected one of mine"),
        (SMALL, ["--plot", "plot.doc"], "expected a .png"),
    ],
    ids=["value", "size", "warm-up", "name", "plot"],
)
def test_a_mistake_gets_one_line(tmp_path, text, options, message):
    result = simulate(tmp_path, text, *options)
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_simulated_session_is_answered_and_so_outlasts_its_silence():
    sandbox, vip = asyncio.run(Sandbox.create()), ip_address("192.0.2.1")
    bench = Bench(sandbox.put(roster(1).service))
    sandbox.catalog.publish(bench.run().plan)
    for flags in (SYN, ACK):
        row = sandbox.send(int(ip_address("100.64.0.1")), 40000, vip, 80, flags)
    sandbox.now = 60
    sandbox.sweep()
    assert sandbox.catalog.rows.counts().sessions[row] == 1
