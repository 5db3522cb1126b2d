import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher.health import HealthMonitor
from tests.health.harness import Listener, monitoring, no_traffic, roster

UDP = [{"port": 5000, "protocol": "UDP"}]
ANSWERED = {"attempts": 1, "started": 1, "accepted": 1}
IGNORED = {"attempts": 1, "started": 1}
REFUSED = {"attempts": 1, "refused": 1}
UNCONFIRMED = {"attempts": 1000}


class Traffic:
    """Feeds counters to a monitor, on a clock of its own."""

    def __init__(self, monitor=None, *, check=None, ports=UDP, size=2):
        self.monitor = monitor or HealthMonitor()
        if not monitor:
            self.monitor.watch(roster(range(1, size + 1), check, ports=ports))
        self.counts, self.now = no_traffic(size), 1000.0
        self.tick()

    def tick(self, *flows):
        for row, flow in enumerate(flows):
            for name, amount in flow.items():
                getattr(self.counts, name)[row] += amount
        self.now += 0.1
        return self.monitor.sample(self.counts, self.now).tolist()

    def always_up(self, seconds, *flows):
        verdicts = [self.tick(*flows) for _ in range(int(seconds * 10))]
        return all(map(all, verdicts))

    def seconds_until(self, verdict, *flows):
        return next(n / 10 for n in range(1, 1000) if self.tick(*flows) == verdict)


def test_refusals_take_a_backend_out_for_longer_each_time():
    traffic = Traffic()
    assert traffic.seconds_until([False, True], REFUSED) == 0.3
    assert traffic.monitor.describe(0) == "refused its clients; gets another try in 5 s"
    for ban in (5, 10, 20, 40, 60, 60):
        assert traffic.seconds_until([True, True]) == pytest.approx(ban, abs=0.2)
        assert traffic.tick(REFUSED) == [False, True]


def test_an_answer_clears_the_record():
    traffic = Traffic()
    traffic.seconds_until([False, True], REFUSED)
    assert traffic.seconds_until([True, True], ANSWERED) < 1
    traffic.always_up(1)
    assert traffic.seconds_until([False, True], REFUSED) == 0.3


def test_rare_refusals_do_not_add_up():
    traffic = Traffic()
    for _ in range(5):
        assert traffic.tick(REFUSED) == [True, True]
        assert traffic.always_up(31)


def test_a_backend_that_stops_answering_while_others_answer_is_out():
    traffic = Traffic()
    assert traffic.always_up(5, ANSWERED, ANSWERED)
    assert 3 <= traffic.seconds_until([False, True], IGNORED, ANSWERED) <= 4.5
    assert traffic.monitor.describe(0).startswith("did not answer its clients")
    assert traffic.seconds_until([True, True]) < 6


@pytest.mark.parametrize(
    ("before", "then"),
    [
        pytest.param((ANSWERED, ANSWERED), ({}, ANSWERED), id="idle"),
        pytest.param((IGNORED, ANSWERED), (IGNORED, ANSWERED), id="never answers by design"),
        pytest.param((ANSWERED, ANSWERED), (UNCONFIRMED, ANSWERED), id="flood on one"),
        pytest.param((ANSWERED, ANSWERED), (IGNORED, IGNORED), id="junk on all"),
        pytest.param((ANSWERED, ANSWERED), (IGNORED, {}), id="junk with no witness"),
        pytest.param(
            (ANSWERED, ANSWERED),
            (IGNORED, {"attempts": 3, "started": 3, "accepted": 1}),
            id="junk beside real clients",
        ),
    ],
)
def test_silence_with_another_explanation_is_no_fault(before, then):
    traffic = Traffic()
    assert traffic.always_up(5, *before)
    assert traffic.always_up(60, *then)


@pytest.mark.parametrize(
    "options", [{"check": {"type": "None"}}, {"ports": [UDP[0] | {"endPort": 5999}]}]
)
def test_refusals_count_for_nothing_with_checks_off_or_in_a_port_range(options):
    assert Traffic(**options).always_up(10, REFUSED)


def test_one_closed_port_of_two_is_no_fault_but_two_are():
    traffic = Traffic(ports=[*UDP, {"port": 5001, "protocol": "UDP"}])
    traffic.counts.sessions[:] = 1
    assert traffic.always_up(60, {"attempts": 2, "started": 2, "refused": 1})
    assert traffic.seconds_until([False, True], {"attempts": 2, "refused": 2}) < 30


@pytest.mark.parametrize(("sessions", "other"), [(1, {"refused": 1}), (0, {})])
def test_a_port_that_may_be_closed_on_every_backend_is_no_fault(sessions, other):
    traffic = Traffic(ports=[*UDP, {"port": 5001, "protocol": "UDP"}])
    traffic.counts.sessions[:] = 1, sessions
    assert traffic.always_up(60, {"refused": 1}, other)


def test_a_reused_row_inherits_neither_ban_nor_totals():
    traffic = Traffic()
    traffic.seconds_until([False, True], REFUSED)
    traffic.monitor.watch(roster([1, 2], ports=UDP))
    assert traffic.tick() == [False, True]
    traffic.monitor.watch(roster([1], ports=UDP, name="other"))
    assert traffic.always_up(5)


async def test_a_passing_probe_outweighs_silence_but_not_refusals():
    servers = Listener(), Listener()
    async with monitoring(roster([server.port for server in servers])) as monitor:
        traffic = Traffic(monitor)
        assert traffic.always_up(5, ANSWERED, ANSWERED)
        assert traffic.always_up(20, UNCONFIRMED | {"started": 1000}, ANSWERED)
        assert traffic.seconds_until([False, True], REFUSED) < 1


@settings(max_examples=20)
@given(st.integers())
def test_whatever_happened_every_backend_comes_back(seed):
    chance, traffic = random.Random(seed), Traffic(size=3)
    for _ in range(10):
        flows = chance.choices([ANSWERED, IGNORED, REFUSED, UNCONFIRMED, {}], k=3)
        traffic.always_up(chance.uniform(0, 6), *flows)
    traffic.always_up(66)
    assert traffic.tick() == [True, True, True]
