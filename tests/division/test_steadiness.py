"""What only a clock of our own can show."""

import numpy as np

from dispatcher.controller.scaler.shares import decide
from dispatcher.controller.scaler.workload import Workload
from dispatcher.model.plan import Delivery, Member, Plan, Roster
from dispatcher.model.scaler import PoolScalerSpec, TargetState
from dispatcher.model.service import Service
from dispatcher.model.sites import SiteReport
from dispatcher.placement.overflow import SETTLING, Overflow
from tests.division.clusters import target

LOCAL, SITE = 0, 1
ROOMY = SiteReport(room=10, problem=None)


def overflow():
    source = {"urls": ["https://198.19.0.11"], "tokenFile": "token"}
    backends = [
        {"name": "pod", "address": "10.0.0.1"},
        {"name": "west", "address": "203.0.113.10", "load": {"site": source}},
    ]
    service = Service(name="s", vips=["192.0.2.10"], ports=[{"port": 80}], backends=backends)
    members = (Member(row, each, Delivery.NAT) for row, each in enumerate(service.backends))
    steering = Overflow()
    steering.watch(Roster(service, tuple(members), {1: (LOCAL, SITE)}))

    def steer(now, *, capacity, report=ROOMY, spilled=0, site_is_up=True):
        zeros = np.zeros(2)
        usable, capacities = np.array([True, False]), np.array([capacity, 0])
        plan = Plan(usable, zeros.astype(bool), capacities, zeros.astype(int), zeros, zeros, {})
        up = np.array([True, site_is_up])
        return steering.steer(plan, np.array([5, spilled]), up, {SITE: report}, now)

    return steer


def test_a_reading_that_wavers_at_the_limit_moves_sessions_once_each_way():
    steer, noisy = overflow(), [9] * 10 + [0, 6, 6, 0, 6, 6, 6, 6, 6, 0] * 10 + [9] * 40
    stays = [steer(n / 10, capacity=each).capacity[LOCAL] > 5 for n, each in enumerate(noisy)]
    assert np.flatnonzero(np.diff(stays)).tolist() == [9, 108 + SETTLING * 10]


def test_room_at_home_is_used_at_once_when_no_site_has_any():
    steer = overflow()
    steer(0, capacity=0)
    assert steer(0.1, capacity=6, report=SiteReport()).capacity[LOCAL] == 6


def test_one_report_admits_no_more_than_its_room():
    steer = overflow()
    assert [steer(0, capacity=0, spilled=n).usable[SITE] for n in (3, 12, 13)] == [1, 1, 0]


def test_a_sites_flows_move_only_when_it_is_both_silent_and_down():
    steer, full = overflow(), SiteReport(room=0, problem=None)
    assert not steer(0, capacity=0, report=SiteReport()).failed[SITE]
    assert not steer(1, capacity=0, report=full, site_is_up=False).failed[SITE]
    assert steer(2, capacity=0, site_is_up=False).usable[SITE]
    assert not steer(60, capacity=0, site_is_up=False).usable[SITE]
    assert steer(61, capacity=0, report=SiteReport(), site_is_up=False).failed[SITE]


def test_a_cluster_that_has_never_answered_keeps_its_share_and_costs_no_pod():
    spec = PoolScalerSpec(replicas=10, targets=[target("near"), target("far")])
    for running, expected in ((1, 5), (8, 8), (14, 10)):
        near = Workload("s", spec.targets[0], TargetState.SCALED, replicas=running)
        decide(spec, [near, Workload("s", spec.targets[1], TargetState.UNREACHABLE)], now=0)
        assert near.wanted == expected
