import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.model.load import Gauge
from dispatcher.model.policy import Algorithm, WhenFull
from tests.placement.bench import Bench, roster


def test_hash_agrees_across_nodes_whatever_the_rows_and_order():
    specs = [{"name": f"gpu-{index}", "weight": 1 + index % 3} for index in range(10)]
    here = roster(specs, algorithm="Hash")
    there = roster(specs[::-1], rows=[3, 9, 20, 1, 7, 5, 6, 0, 12, 4], algorithm="Hash")

    def names(roster):
        by_row = {member.row: member.backend.name for member in roster.members}
        (table,) = Bench(roster).run().tables.values()
        return [by_row[row] for row in table]

    assert names(here) == names(there)


def many(algorithm):
    return [
        roster(20, name=f"app-{each}", rows=range(20 * each, 20 * each + 20), algorithm=algorithm)
        for each in range(12)
    ]


def test_tables_are_built_a_few_a_tick_but_those_of_hash_at_once():
    assert len(Bench(*many("Hash")).run().tables) == 12
    bench = Bench(*many("Balance")).run()
    assert 0 < len(bench.tables) < 4
    assert len(bench.run(1).tables) == 12


def test_a_table_is_rebuilt_only_when_weights_have_really_moved():
    bench = Bench(roster(20), noise=0.02).set(Gauge.CPU, 0.4).run()
    assert not any(bench.run().plan.tables for _ in range(50))
    bench.set(Gauge.CPU, [0.4] * 10 + [0.95] * 10).run()
    assert bench.shares()[10:].sum() == 0


def test_a_forgotten_service_leaves_nothing_usable():
    bench = Bench(roster(2), roster(1, name="other", rows=[2])).run()
    bench.placer.forget("app")
    assert bench.run().plan.usable.tolist() == [False, False, True]
    assert bench.verdicts() == []


def test_a_backend_has_a_verdict_before_its_first_tick():
    assert [each.reason for each in Bench(roster(2)).verdicts()] == ["just added"] * 2


def test_a_long_pause_ends_every_debit():
    bench = Bench(roster(1, whenFull="Reject", sessionCost={"gpu": 0.1})).set(Gauge.GPU, 0, 0.1)
    bench.run().open(4)
    bench.run(1).now += 86400
    assert bench.run().open(20) == [5]


policies = st.fixed_dictionaries(
    {"algorithm": st.sampled_from(Algorithm), "whenFull": st.sampled_from(WhenFull)},
    optional={
        "devices": st.sampled_from([["gpu"], ["cpu", "vpu", "gpu"]]),
        "limits": st.sampled_from([{"cpu": 0}, {"gpu": 1}]),
        "sessionCost": st.sampled_from([{"cpu": 0}, {"gpu": 1}]),
        "maxSessions": st.sampled_from([1, 10**9]),
        "target": st.just({"metric": "fps", "atLeast": 0.5}),
        "rebalance": st.just({"after": 0}),
    },
)
backends = st.lists(
    st.fixed_dictionaries(
        {"weight": st.sampled_from([0, 1e-9, 1, 1, 1e6])}, optional={"drain": st.booleans()}
    ),
    max_size=6,
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(backends, policies), min_size=1, max_size=3), st.integers(0, 2**32))
def test_any_input_gives_a_plan_that_the_kernel_can_hold(versions, seed):
    bench, random = Bench(rows=7), np.random.default_rng(seed)
    for specs, policy in versions:
        rows = random.permutation(7)[: len(specs)].tolist()
        bench.watch(roster(specs, rows=rows, groups={0: tuple(rows)}, **policy))
        for _ in range(12):
            shape = bench.base.shape
            bench.base[:] = random.choice([np.nan, np.nan, 0, 0.3, 0.8, 2, np.inf], shape)
            bench.loads.size[:] = random.choice([np.nan, 0, 0.1, 1e12], shape)
            bench.loads.device[:] = random.integers(0, 3, shape)
            bench.loads.expected[:] = random.random(shape) < 0.5
            bench.up[:] = random.random(7) < 0.7
            bench.start(slice(None), random.choice([0, 0, 1, 10**6], 7))
            bench.sessions[:] //= random.choice([1, 2, 10**7], 7)
            bench.now += random.choice([0, 1, 20])
            plan = bench.run().plan

            assert (abs(plan.merit) <= 2**30).all()
            assert ((plan.step >= 0) & (plan.step < 2**15)).all()
            assert (plan.capacity >= 0).all()
            assert set(np.flatnonzero(plan.usable)) <= set(rows)
            assert all(set(table.tolist()) <= set(rows) for table in plan.tables.values())
            willing = any(spec["weight"] and not spec.get("drain") for spec in specs)
            assert plan.usable.any() == willing
            assert sum(each.share for each in bench.verdicts()) == pytest.approx(int(willing))
            assert set(bench.placer.evictions(bench.now)) <= set(rows)
    json.dumps(bench.placer.learned(), allow_nan=False)


@pytest.mark.parametrize("gauge", [Gauge.GPU, Gauge.NODE_CPU])
def test_merit_is_comparable_between_nodes_that_each_see_one_backend(gauge):
    def merit(row, base, cost):
        bench = Bench(roster(2)).set(gauge, np.where(np.arange(2) == row, base, np.nan), cost)
        return bench.teach().plan.merit[row]

    large, small, busy = merit(0, 0.3, 0.03), merit(1, 0.3, 0.12), merit(1, 0.6, 0.03)
    assert large > small
    assert large > busy
    assert small > merit(0, np.nan, 0), "unknown is never idle"
