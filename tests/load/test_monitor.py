import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dispatcher.lab import wait_for
from dispatcher.load import LoadMonitor, lanes, pushed
from dispatcher.load.meter import Reading
from dispatcher.load.rate import Rates
from dispatcher.model.load import Gauge, LoadSpec, Report
from dispatcher.model.plan import Delivery
from tests.load.rig import roster


def sample(monitor, later=0.0, rows=8):
    return monitor.sample(rows, time.monotonic() + later)


@pytest.fixture
def monitor():
    monitor = LoadMonitor()
    monitor.watch(roster(None, None, delivery=Delivery.NAT))
    return monitor


@pytest.mark.parametrize("rows", [0, 1, 2, 1000])
def test_nothing_is_known_or_expected_without_a_source(monitor, rows):
    loads = sample(monitor, rows=rows)
    for array in (loads.usage, loads.size, loads.taken, loads.device, loads.expected):
        assert array.shape == (rows, len(Gauge))
    assert np.isnan(loads.usage).all()
    assert not loads.expected.any()


def test_a_push_is_known_then_stale_then_forgotten(monitor):
    monitor.push(1, Report(cpu=0.4, gpu_memory=0.9))
    assert sample(monitor).known(1) == {"cpu": 0.4, "gpuMemory": 0.9}
    assert sample(monitor).known(0) == {}

    stale = sample(monitor, pushed.LASTS + 1)
    assert stale.known(1) == {}
    assert stale.expected[1, Gauge.CPU]
    assert monitor.problems(1) == ("pushed load: the last reading of cpu, gpuMemory is stale",)

    assert not sample(monitor, pushed.FORGOTTEN_AFTER + 1).expected.any()
    assert monitor.problems(1) == ()


def test_pushes_of_different_resources_add_up(monitor):
    monitor.push(0, Report(cpu=0.4))
    monitor.push(0, Report(gpu=0.7))
    assert sample(monitor).known(0) == {"cpu": 0.4, "gpu": 0.7}


def test_the_target_is_the_metric_that_the_policy_names(monitor):
    policy = {"target": {"metric": "fps", "atLeast": 25}}
    monitor.watch(roster(None, delivery=Delivery.NAT, policy=policy))
    assert sample(monitor).expected[0, Gauge.TARGET]
    assert monitor.problems(0) == ("nothing reports the target metric fps",)
    monitor.push(0, Report(metrics={"fps": 29.5, "queue": 3}))
    assert sample(monitor).known(0) == {"target": 29.5}
    monitor.push(0, Report(metrics={"fps": 1e300}))
    assert sample(monitor).known(0) == {}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5), st.integers(-1, 3))))
def test_a_row_keeps_its_reading_for_as_long_as_it_keeps_its_backend(steps):
    monitor, owners, pushes = LoadMonitor(), {}, {}
    for number, (name, first, count) in enumerate(steps):
        before, owners = owners, {row: who for row, who in owners.items() if who[0] != name}
        if count < 0:
            monitor.forget(name)
        else:
            monitor.watch(roster(*[None] * count, name=name, first=first, delivery=Delivery.NAT))
            owners |= {first + index: (name, index) for index in range(count)}
        pushes = {row: known for row, known in pushes.items() if owners.get(row) == before[row]}
        loads = sample(monitor)
        assert [loads.known(row) for row in range(8)] == [pushes.get(row, {}) for row in range(8)]
        if count > 0:
            pushes[first] = {"cpu": number % 100 / 100}
            monitor.push(first, Report(**pushes[first]))


def test_local_backends_share_the_node_and_others_get_no_local_readings(rig):
    rig.watch(None, None)
    rig.watch({"pid": 1}, name="far", first=2, delivery=Delivery.NAT)
    loads = rig.until(lambda known: known.keys() == {"nodeCpu", "nodeMemory"})
    node = [Gauge.NODE_CPU, Gauge.NODE_MEMORY]
    assert loads.size[0, node] == pytest.approx([psutil.cpu_count(), psutil.virtual_memory().total])
    assert loads.device[0, Gauge.NODE_CPU] == loads.device[1, Gauge.NODE_CPU] > 0
    assert not loads.expected[2].any()
    assert "only for backends on this node" in rig.problems(2)[0]


def test_a_busy_core_shows_on_the_node(rig, lab):
    rig.watch(None)
    lab.spawn([sys.executable, "-Sc", "while True: pass"], name="spin")
    rig.until(lambda known: known["nodeCpu"] > 0.7 / psutil.cpu_count())


def test_a_push_overrides_a_measurement_only_while_it_is_fresh(rig, lab, monkeypatch):
    monkeypatch.setattr(pushed, "LASTS", 0.3)
    rig.watch({"pid": lab.spawn("sleep 60", name="idle").pid})
    rig.until(lambda known: known["cpu"] == 0)

    def push_and_sample():
        rig.monitor.push(0, Report(cpu=0.95))
        return sample(rig.monitor, later=-1)

    assert rig.call(push_and_sample).known(0)["cpu"] == 0.95
    rig.until(lambda known: known["cpu"] == 0)


def test_threads_end_with_their_last_backend(rig):
    def reading():
        return any(thread.name == "load: processes" for thread in threading.enumerate())

    rig.watch({"pid": 1})
    wait_for(reading)
    rig.call(rig.monitor.forget, "app")
    wait_for(lambda: not reading())


def test_a_lane_reads_dear_meters_less_often_and_trusts_them_for_longer():
    class Dear:
        period = 0.1

        def read(self, now):
            end = time.thread_time() + 0.05
            while time.thread_time() < end:
                pass
            return Reading()

    attempts, meter = [], Dear()
    lane = lanes.Lane("dear", lambda _, attempt: attempts.append(attempt))
    lane.add(meter)
    wait_for(lambda: len(attempts) >= 3)
    lane.remove(meter)
    assert attempts[2].taken - attempts[1].taken > 2 * meter.period
    assert attempts[2].lasts > attempts[0].lasts


@given(st.lists(st.floats(0.01, 5), min_size=1, max_size=30), st.floats(0, 64))
def test_a_steady_rate_reads_the_same_however_it_is_sampled(gaps, speed):
    rates = Rates()
    for now in np.cumsum([0, *gaps]):
        result = rates.update(now, (speed * now,))
        assert result == (None if now < rates.window * 0.9 else [pytest.approx(speed, abs=1e-9)])


def test_a_counter_that_was_reset_is_unknown_rather_than_idle():
    rates = Rates()
    results = [rates.update(now, (total,)) for now, total in enumerate([5, 6, 0, 2])]
    assert results == [None, [1], None, [2]]


@pytest.mark.parametrize(
    "spec",
    [
        {"cgroup": "../etc"},
        {"cgroup": "/a/../../b"},
        {"cgroup": "/a\0b"},
        {"cgroup": "/a" * 40},
        {"cgroup": "/a", "pid": 1},
        {"pid": 0},
        {"gpu": ["../../card0"]},
        {"gpu": ["fastest"]},
        {"orca": {"port": 1, "interval": "1ms"}},
        {"orca": {"port": 1, "path": "@elsewhere/"}},
        {"prometheus": {"port": 1, "path": "/a\r\nHost: b"}},
        {"prometheus": {"port": 1, "metric": "a.*"}},
        {"prometheus": {"port": 1, "full": 0}},
    ],
)
def test_bad_sources_are_refused(spec):
    with pytest.raises(ValidationError):
        LoadSpec.model_validate(spec)


@pytest.mark.parametrize("cpu", [85, -0.1, float("nan"), float("inf")])
def test_bad_pushes_are_refused(cpu):
    with pytest.raises(ValidationError):
        Report(cpu=cpu)


def test_heavy_libraries_wait_until_a_source_needs_them():
    script = "import sys, dispatcher.load as load; load.LoadMonitor(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "grpc", "google.protobuf", "pynvml"} & set(modules)
