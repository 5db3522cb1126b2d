import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.model.load import Gauge
from tests.placement.bench import Bench, roster


def gpu_costs(bench):
    return [each.session_cost.get("gpu") for each in bench.verdicts()]


@pytest.fixture(scope="module")
def learned():
    bench = Bench(roster(2), lag=1).set(Gauge.GPU, 0.1, cost=[0.04, 0.16]).teach(12)
    return json.loads(json.dumps(bench.placer.learned(), allow_nan=False))


def test_costs_are_learned_apart_from_other_load_and_despite_a_wrong_guess():
    bench = Bench(roster(2, sessionCost={"gpu": 0.5}), lag=1, noise=0.003)
    bench.set(Gauge.GPU, [0.5, 0], cost=[0.05, 0.1]).set(Gauge.GPU_MEMORY, 0.8).teach(16)
    assert gpu_costs(bench) == pytest.approx([0.05, 0.1], rel=0.2)
    assert [each.room for each in bench.verdicts()] == pytest.approx([8, 9], rel=0.2)


@pytest.mark.parametrize("lag", [0.2, 1, 10])
def test_a_debit_lasts_until_the_reading_shows_the_session(lag):
    bench = Bench(roster(3, whenFull="Reject"), lag=lag).set(Gauge.GPU, 0.15, cost=0.1)
    bench.teach(4, seconds=lag + 2).open(12)
    admitted = [sum(bench.run().open(5)) for _ in range(200)]
    assert bench.sessions.tolist() == [7, 7, 7]
    assert admitted[0] == 5
    assert bench.placer.learned()["services"]["app"]["startLag"] == pytest.approx(lag, abs=0.5)


@pytest.mark.parametrize(
    ("base", "cost", "fit"), [(0.05, 0.25, 3), (0.05, 0.06, 14), (0.805, 0.01, 9), (0, 0.0021, 428)]
)
def test_wait_fills_an_unknown_backend_to_its_limit_and_no_further(base, cost, fit):
    bench = Bench(roster(1, whenFull="Wait"), lag=10).set(Gauge.GPU, base, cost=cost)
    for _ in range(180):
        bench.run(1).open(50)
    assert bench.sessions[0] == fit


def test_a_backend_whose_first_sessions_were_heavy_is_tried_again_before_its_peers_are_half_full():
    bench = Bench(roster(4), lag=1).set(Gauge.GPU, 0, cost=[0.2, 0.05, 0.05, 0.05]).teach(3)
    bench.set(Gauge.GPU, 0, cost=0.05)
    while not bench.sessions[0]:
        bench.run(2).open()
    assert bench.usage()[1:, Gauge.GPU].max() < 0.5


def test_costs_outlive_a_reboot_by_name(learned):
    bench = Bench(roster(2, rows=[1, 0]), learned=learned).set(Gauge.GPU, 0.1).run()
    assert gpu_costs(bench) == pytest.approx([0.04, 0.16], rel=0.3)


def test_a_services_experience_seeds_new_pods(learned):
    bench = Bench(roster([{"name": "fresh"}]), learned=learned).set(Gauge.GPU, 0.1).run()
    assert gpu_costs(bench) == pytest.approx([0.1], rel=0.1)


def test_experience_scales_to_a_new_backends_stated_size():
    bench = Bench(roster(1), rows=2).set(Gauge.CPU, 0, cost=0.1)
    bench.loads.size[:, Gauge.CPU] = [2, 8]
    bench.teach().watch(roster(2))
    costs = [each.session_cost["cpu"] for each in bench.run().verdicts()]
    assert costs == pytest.approx([0.1, 0.025], rel=0.1)


def test_memory_waits_for_its_service_and_goes_with_it(learned):
    bench = Bench(roster(1, name="other"), learned=learned).run()
    assert bench.placer.learned()["services"]["app"] == learned["services"]["app"]
    bench.placer.forget("app")
    assert list(bench.run().placer.learned()["services"]) == ["other"]


def test_a_change_keeps_what_is_known_and_a_reused_row_starts_afresh(learned):
    bench = Bench(roster(2), learned=learned).set(Gauge.GPU, 0.1).run()
    first = gpu_costs(bench)[0]
    bench.watch(roster(1, name="other", rows=[1]))
    bench.watch(roster([{"weight": 2}]))
    assert gpu_costs(bench.run())[0] == pytest.approx(first, rel=0.3)
    assert bench.verdicts("other")[0].session_cost == {}


def test_sessions_from_before_a_restart_are_not_debited_again(learned):
    bench = Bench(roster(2, whenFull="Reject"), learned=learned)
    bench.set(Gauge.GPU, 0.1, cost=[0.04, 0.16]).start([0, 1], [10, 3])
    assert bench.run().open(50) == pytest.approx([10, 2], abs=2)


def test_a_flood_of_pending_flows_teaches_nothing_and_closes_nothing(learned):
    bench = Bench(roster(2, whenFull="Reject"), learned=learned).set(Gauge.GPU, 0.1).run()
    before = bench.plan.capacity.tolist()
    bench.counts.pending[:] = bench.counts.attempts[:] = 10**6
    assert bench.run(5).plan.capacity.tolist() == before


keys = st.sampled_from(["gpu", "names", "cost", "evidence", "backends", "typical", "startLag"])
junk = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["pod-0", "app", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(junk, st.integers(0, 3))
def test_junk_in_the_stored_state_is_ignored(value, depth):
    for wrapper in [{"backends": 0}, {"app": 0}, {"services": 0}][3 - depth :]:
        value = dict.fromkeys(wrapper, value) | ({"version": 1} if "services" in wrapper else {})
    bench = Bench(roster(2), learned=value).set(Gauge.GPU, 0.1).run()
    assert np.isfinite(bench.plan.merit).all()
    assert bench.open(4) == [2, 2]


@pytest.mark.parametrize("lag", [0, 10])
@pytest.mark.parametrize("policy", [{"whenFull": "Reject"}, {"algorithm": "Squeeze"}])
def test_before_the_lag_is_known_a_session_that_shows_is_not_counted_twice(policy, lag):
    bench = Bench(roster(2, sessionCost={"gpu": 0.1}, **policy), lag=lag)
    bench.set(Gauge.GPU, [0.15, 0.75], cost=0.1).run(1)
    for _ in range(8):
        assert sum(bench.run(1).open()) == 1
    assert bench.sessions.tolist() == [7, 1]
