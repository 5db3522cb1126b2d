import numpy as np
import pytest

from dispatcher.model.load import Gauge
from dispatcher.model.plan import UNLIMITED
from dispatcher.model.policy import Target
from tests.placement.bench import Bench, roster


@pytest.mark.parametrize("algorithm", ["Balance", "Squeeze", "RoundRobin", "LeastSessions"])
@pytest.mark.parametrize("gauge", list(Gauge)[:-1])
def test_one_reading_over_a_limit_stops_sessions_at_the_next_tick(algorithm, gauge):
    bench = Bench(roster(2, algorithm=algorithm)).set(gauge, [0.1, 0.3]).run(1)
    assert bench.set(gauge, [0.91, 0.3]).run().open(8) == [0, 8]
    assert bench.set(gauge, [0.1, 0.3]).run().open()[0] == 1


@pytest.mark.parametrize("algorithm", ["Hash", "Random"])
def test_hash_and_random_go_by_weight_alone(algorithm):
    bench = Bench(roster([{"weight": 1}, {"weight": 3}], algorithm=algorithm))
    bench.set(Gauge.CPU, [0.1, 0.99]).run(1)
    assert bench.shares() == pytest.approx([0.25, 0.75], abs=0.01)
    assert [each.share for each in bench.verdicts()] == pytest.approx([0.25, 0.75])
    assert bench.plan.capacity.tolist() == [UNLIMITED] * 2


@pytest.mark.parametrize("algorithm", ["Balance", "LeastSessions"])
def test_with_no_load_sessions_follow_weights(algorithm):
    bench = Bench(roster([{"weight": 1}, {"weight": 2}, {"weight": 7}], algorithm=algorithm))
    for _ in range(20):
        bench.run().open(50)
    assert bench.sessions.tolist() == pytest.approx([100, 200, 700], abs=1)
    assert [each.room for each in bench.verdicts()] == [None] * 3


def test_a_light_weight_means_fewer_sessions_on_an_equal_backend():
    bench = Bench(roster([{"weight": 1}, {"weight": 4}])).set(Gauge.CPU, 0, cost=0.02).teach()
    assert bench.open(30) == pytest.approx([6, 24], abs=2)


def test_limits_are_the_policys():
    bench = Bench(roster(2, limits={"cpu": 0.4})).set(Gauge.CPU, [0.45, 0.35]).run()
    assert [each.state for each in bench.verdicts()] == ["full", "ready"]
    assert "cpu is at 45%, over its limit of 40%" in bench.verdicts()[0].reason


def test_squeeze_fills_one_backend_before_the_next_and_then_spreads():
    bench = Bench(roster(3, algorithm="Squeeze", sessionCost={"gpu": 0.1}))
    assert bench.set(Gauge.GPU, 0.1, cost=0.1).run().open(10) == [8, 2, 0]
    assert [each.share for each in bench.verdicts()] == [1, 0, 0]
    bench.open(20)
    assert bench.sessions.tolist() == [10, 10, 10]


def test_devices_fill_in_order_of_preference():
    bench = Bench(roster(3, devices=["gpu", "vpu", "cpu"], sessionCost={"gpu": 0.2, "vpu": 0.2}))
    bench.set(Gauge.CPU, 0.05).set(Gauge.VPU, [np.nan, 0.1, np.nan])
    bench.set(Gauge.GPU, [np.nan, np.nan, 0.5]).run()
    assert "preferred device" in bench.verdicts()[0].reason
    assert [bench.open(2), bench.open(4), bench.open(3)] == [[0, 0, 2], [0, 4, 0], [3, 0, 0]]


@pytest.mark.parametrize(
    ("target", "readings"), [({"atLeast": 25}, [20, 30, 0]), ({"atMost": 25}, [30, 20, 99])]
)
def test_a_backend_that_misses_its_target_is_full_unless_it_is_unused(target, readings):
    bench = Bench(roster(3, target={"metric": "fps"} | target)).set(Gauge.TARGET, readings)
    bench.start([0, 1], 2)
    assert bench.run().open(10)[0] == 0
    assert [each.state for each in bench.verdicts()] == ["full", "ready", "ready"]
    assert bench.verdicts()[0].binding == "fps"


def test_max_sessions_caps_each_backend():
    bench = Bench(roster(2, maxSessions=3, whenFull="Reject")).run()
    assert bench.open(10) == [3, 3]
    assert {(each.state, each.binding) for each in bench.run().verdicts()} == {
        ("full", "maxSessions")
    }


def test_reservations_take_room():
    bench = Bench(roster(1, whenFull="Reject", sessionCost={"gpu": 0.1})).set(Gauge.GPU, 0.1)
    bench.counts.reserved[0] = 5
    assert bench.run().open(10) == [3]


def test_reject_never_refuses_on_a_guess():
    bench = Bench(roster(2, whenFull="Reject")).set(Gauge.CPU, 0.7).run()
    assert bench.open(1000) == [500, 500]


@pytest.mark.parametrize("when_full", ["Spread", "Reject", "Wait"])
def test_many_tiny_short_sessions_are_neither_refused_nor_skewed(when_full):
    bench = Bench(roster(3, whenFull=when_full), noise=0.01)
    bench.set(Gauge.CPU, [0.5, 0.52, 0.54], cost=1e-5).set(Gauge.MEMORY, [0.6, 0.5, 0.4]).run()
    placed = []
    for _ in range(900):
        offered = bench.random.poisson(12)
        placed.append((offered, *bench.open(offered)))
        bench.sessions[:] = bench.random.binomial(bench.sessions, 0.3)
        bench.run()
    offered, *each = np.sum(placed[10 if when_full == "Wait" else 0 :], axis=0)
    assert sum(each) == offered
    assert np.divide(each, offered) == pytest.approx([1 / 3] * 3, abs=0.06)


@pytest.mark.parametrize("algorithm", ["Balance", "Hash", "RoundRobin"])
def test_draining_and_weightless_backends_get_nothing(algorithm):
    bench = Bench(roster([{"drain": True}, {"weight": 0}, {}], algorithm=algorithm)).run()
    assert bench.plan.usable.tolist() == [False, False, True]
    assert not bench.plan.failed.any()
    assert bench.shares().tolist() == [0, 0, 1]
    assert [each.state for each in bench.verdicts()] == ["draining", "draining", "ready"]


def test_if_every_backend_fails_its_check_all_keep_getting_sessions():
    bench = Bench(roster([{}, {}, {"drain": True}]))
    bench.up[0] = False
    assert bench.run().plan.failed.tolist() == [True, False, False]
    assert bench.open(2) == [0, 2, 0]
    bench.up[1] = False
    assert bench.run().open(4) == [2, 2, 0]
    assert not bench.plan.failed.any()
    assert "every backend fails" in bench.verdicts()[0].reason


def test_a_last_resort_of_one_group_is_shunned_in_another():
    bench = Bench(roster(2, groups={0: (0, 1), 1: (0,)}, algorithm="Hash"))
    bench.up[0] = False
    assert bench.run().shares(0).tolist() == [0, 1]
    assert bench.shares(1).tolist() == [1, 0]
    assert bench.open(5) == [0, 5]


def test_round_robin_warms_a_backend_that_returns():
    bench = Bench(roster(2, algorithm="RoundRobin"))
    bench.up[1] = False
    bench.run().start(0, 10)
    bench.up[1] = True
    assert bench.run().shares()[1] == pytest.approx(0.2, abs=0.01)
    assert bench.run(31).tables[0][:6].tolist() == [0, 1] * 3
    assert bench.shares().tolist() == [0.5, 0.5]


def evictions(bench, seconds):
    return [row for _ in range(seconds) for row in bench.run(1).placer.evictions(bench.now)]


def test_rebalance_evicts_at_its_rate_from_a_backend_that_stays_over():
    bench = Bench(roster(2, rebalance={"after": "10s", "perMinute": 3})).set(Gauge.CPU, [0.95, 0.1])
    bench.start(0, 8)
    assert evictions(bench, 10) == []
    assert evictions(bench, 35) == [0, 0]
    assert evictions(bench.set(Gauge.CPU, [0.5, 0.1]), 25) == []


@pytest.mark.parametrize(
    ("policy", "cpu", "sessions"),
    [({}, 0.1, 8), ({"rebalance": {"after": 1}}, 0.95, 8), ({"rebalance": {"after": 1}}, 0.1, 1)],
    ids=["by default", "with no room elsewhere", "of a lone session"],
)
def test_no_eviction(policy, cpu, sessions):
    bench = Bench(roster(2, **policy)).set(Gauge.CPU, [0.95, cpu])
    bench.start(0, sessions)
    assert evictions(bench, 5) == []


def test_weights_divide_a_shared_gpu_between_its_pods():
    bench = Bench(roster([{"weight": 1}, {"weight": 3}])).set(Gauge.GPU, 0, cost=0.03, device=1)
    for _ in range(24):
        bench.run(1).open()
    assert bench.sessions.tolist() == pytest.approx([6, 18], abs=1)


def test_weights_hold_when_only_the_node_is_measured():
    bench = Bench(roster([{"weight": 1}, {"weight": 3}])).set(Gauge.NODE_CPU, 0.6, device=1)
    assert bench.run().open(40) == [10, 30]


@pytest.mark.parametrize("bounds", [{}, {"atLeast": 30, "atMost": 20}])
def test_a_target_that_says_nothing_or_cannot_be_met_is_refused(bounds):
    with pytest.raises(ValueError, match="atLeast"):
        Target.model_validate({"metric": "fps"} | bounds)
