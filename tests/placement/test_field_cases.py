"""What goes wrong in other balancers, as far as placement decides it."""

import numpy as np
import pytest

from dispatcher.model.load import Gauge
from tests.placement.bench import Bench, roster


def test_weights_of_one_to_ten_hold_within_a_point():
    bench = Bench(roster([{"weight": 1}, {"weight": 10}], algorithm="Hash")).run()
    assert bench.shares() == pytest.approx([1 / 11, 10 / 11], abs=0.01)


def test_a_pod_near_its_limit_on_an_idle_host_loses_share():
    bench = Bench(roster(2)).set(Gauge.CPU, [0.8, 0.2]).set(Gauge.NODE_CPU, 0.05, device=1).run()
    assert bench.verdicts()[0].share < 0.15
    assert bench.open(6) == [0, 6]


def test_a_busy_host_does_not_hide_which_pod_is_busy():
    bench = Bench(roster(2)).set(Gauge.CPU, [0.5, 0.1]).set(Gauge.NODE_CPU, 0.7, device=1).run()
    assert bench.open(2) == [0, 2]


def test_a_full_encoder_fills_a_gpu_that_reads_a_quarter():
    bench = Bench(roster(2)).set(Gauge.GPU, [0.25, 0.6]).set(Gauge.ENCODER, [0.97, 0.1]).run()
    full = bench.verdicts()[0]
    assert (full.state, full.binding, full.share) == ("full", "encoder", 0)
    assert bench.open(20) == [0, 20]


def test_a_gpu_with_no_utilisation_is_not_idle():
    bench = Bench(roster(3)).set(Gauge.GPU, [np.nan, 0.3, 0.3], cost=0.05)
    bench.loads.expected[:, Gauge.GPU] = True
    for _ in range(18):
        bench.run(2).open()
    assert 0 < bench.sessions[0] <= min(bench.sessions[1:])
    assert "no reading of gpu" in bench.verdicts()[0].reason


def test_a_backend_with_no_source_gets_a_fair_share():
    bench = Bench(roster(3)).set(Gauge.CPU, [np.nan, 0.3, 0.3], cost=0.04)
    for _ in range(24):
        bench.run(2).open()
    assert np.ptp(bench.sessions) <= 2


def test_a_source_that_fails_leaves_its_backend_no_emptier():
    bench = Bench(roster(2)).set(Gauge.GPU, [0.95, 0.5]).run(1)
    bench.set(Gauge.GPU, [np.nan, 0.5]).run(5)
    assert bench.open(5) == [0, 5]
    assert bench.run(40).plan.capacity[0] > 0, "a dead source must not close a backend for ever"


def test_three_pods_on_one_gpu_count_its_headroom_once():
    bench = Bench(roster(4, whenFull="Reject", sessionCost={"gpu": 0.1}))
    bench.set(Gauge.GPU, 0.1, cost=0.1, device=[1, 1, 1, 2]).run()
    assert sum(each.share for each in bench.verdicts()[:3]) == pytest.approx(0.5, abs=0.05)
    assert bench.open(4)[3] == 2
    bench.open(50)
    assert sorted(bench.sessions) == [2, 3, 3, 8]


def test_one_service_debits_a_gpu_for_another():
    policy = {"whenFull": "Reject", "sessionCost": {"gpu": 0.1}}
    bench = Bench(roster(1, **policy), roster(1, name="other", rows=[1], **policy), lag=5)
    bench.set(Gauge.GPU, 0.1, cost=0.1, device=1).run().open(6)
    assert bench.run().open(10, "other") == [0, 2]


def test_a_burst_between_two_samples_is_spread_within_capacity():
    bench = Bench(roster(3), lag=1).set(Gauge.GPU, [0.1, 0.1, 0.4], cost=[0.2, 0.04, 0.05]).teach()
    assert sum(bench.open(32)) == 32
    assert bench.usage()[:, Gauge.GPU].max() <= 0.9 + 1e-6


@pytest.mark.parametrize("algorithm", ["Balance", "LeastSessions"])
def test_a_replica_that_joins_is_favoured_but_not_flooded(algorithm):
    bench = Bench(roster(3, algorithm=algorithm), rows=4).set(Gauge.CPU, 0, cost=0.01).run()
    bench.open(150)
    bench.run(20).watch(roster(4, algorithm=algorithm))
    assert 0.3 < bench.run().open(40)[3] / 40 < 0.6
    assert "starting slowly" in bench.verdicts()[3].reason
    assert bench.run(31).open(20)[3] == 20


@pytest.mark.parametrize("node", [0.7, 1])
def test_a_busy_host_does_not_change_how_its_pods_divide_sessions(node):
    def placed(node):
        bench = Bench(roster(3)).set(Gauge.CPU, 0.05).set(Gauge.NODE_CPU, node, device=1)
        bench.loads.size[:, Gauge.CPU] = [1, 2, 4]
        return bench.run().open(30)

    assert placed(node) == placed(0.05)
