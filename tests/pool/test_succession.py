"""The rules of succession, and the bookkeeping around them, with no kernel."""

from collections import Counter
from dataclasses import replace
from ipaddress import ip_address, ip_network

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.pool import SESSION_FLOW, Claim, Pool
from dispatcher.pool import messages
from dispatcher.pool.company import Company
from dispatcher.pool.flow_sync import net_changes
from dispatcher.pool.keys import Keys
from dispatcher.pool.succession import Succession, View, by_preference

LAN, ELSEWHERE = ip_network("198.18.0.0/24"), ip_network("198.19.0.0/24")
VIP = ip_address("198.18.0.200")


@st.composite
def pools(draw):
    """What every node knows, and the highest claim to the VIP."""
    views = {}
    for name in draw(st.sets(st.sampled_from("abcdef"), min_size=1)):
        state = draw(st.sampled_from(["alive", "alive", "silent", "dead"]))
        networks = draw(st.sampled_from([(LAN,), (LAN,), (LAN, ELSEWHERE), (ELSEWHERE,), ()]))
        views[name] = View(state == "dead", state == "alive", draw(st.booleans()), networks, {})
    owner = draw(st.sampled_from([None, "removed", *sorted(views)]))
    latest = owner and Claim(draw(st.integers(1, 9)), owner, 0, draw(st.booleans()))
    if owner in views and LAN in views[owner].networks and draw(st.booleans()):
        views[owner] = replace(views[owner], claims={VIP: latest})
    return views, latest


def line(views, latest):
    rules = Succession(LAN, views)
    places = {name: rules.place_in_line(name, VIP, latest) for name in views}
    return {name: place for name, place in places.items() if place is not None}


def able(views):
    return {name for name, view in views.items() if view.is_active and LAN in view.networks}


def is_held(views, latest):
    return bool(latest) and Succession(LAN, views).is_held(VIP, latest)


@given(pools())
def test_only_able_nodes_queue_and_no_two_share_a_turn(pool):
    places = line(*pool)
    assert places.keys() <= able(pool[0])
    assert sorted(places.values()) == list(range(len(places)))


@given(pools())
def test_every_able_node_queues_for_a_vip_with_no_owner_and_the_willing_go_first(pool):
    views, latest = pool
    if not is_held(views, latest):
        places = line(views, latest)
        assert places.keys() == able(views)
        willing = [views[name].wants_vips for name in sorted(places, key=places.get)]
        assert willing == sorted(willing, reverse=True)


@given(pools())
def test_a_vip_stays_with_a_willing_owner(pool):
    views, latest = pool
    if is_held(views, latest) and views[latest.owner].wants_vips and not latest.is_provisional:
        assert not line(views, latest)


@given(pools())
def test_the_order_in_which_peers_are_listed_does_not_matter(pool):
    views, latest = pool
    assert line(dict(reversed(views.items())), latest) == line(views, latest)


@given(pools())
def test_a_vip_comes_to_rest_within_two_moves_and_on_a_willing_node_if_there_is_one(pool):
    views, latest = pool
    for _ in range(2):
        if places := line(views, latest):
            heir = min(places, key=places.get)
            is_provisional = not latest and by_preference(VIP, views)[0] != heir
            latest = Claim(latest.epoch + 1 if latest else 1, heir, 0, is_provisional)
            views = {
                name: replace(view, claims={VIP: latest} if name == heir else {})
                for name, view in views.items()
            }
    assert not line(views, latest)
    if able(views):
        assert is_held(views, latest)
    if any(views[name].wants_vips for name in able(views)):
        assert views[latest.owner].wants_vips


@pytest.mark.parametrize(
    ("heard", "strangers", "goes_on"), [(1, 1, True), (2, 2, True), (0, 1, False), (1, 2, False)]
)
def test_only_a_majority_stops_waiting_for_peers_that_never_speak(heard, strangers, goes_on):
    company = Company(Keys(), vips=None, journal=None, greeting=None, receive=None, on_change=None)
    company.set_peers({str(n): VIP + n for n in range(heard + strangers)}, now=0)
    for peer in list(company.peers.values())[:heard]:
        peer.has_listed = True

    assert not company.is_introduced(now=60)
    assert company.is_introduced(now=70) == goes_on


@pytest.mark.parametrize(
    ("name", "address", "fault"),
    [("a", "10.0.0.2", "twice"), ("b", "10.0.0.1", "twice"), ("b", "fd00::2", "an IPv4 address")],
)
def test_peers_that_cannot_work_together_are_refused(name, address, fault):
    peers = [{"name": "a", "address": "10.0.0.1"}, {"name": name, "address": address}]
    with pytest.raises(InvalidError, match=fault):
        validate(Pool, {"keyFile": "/key", "peers": peers})


def test_first_choices_are_spread_evenly():
    vips = ip_network("10.0.0.0/20")
    owners = Counter(by_preference(vip, "abcd")[0] for vip in vips)
    assert min(owners.values()) > 0.9 * vips.num_addresses / 4


@given(st.lists(st.integers(0, 5), min_size=1), st.sets(st.integers(0, 5)))
def test_a_batchs_net_changes_leave_a_peer_with_the_same_flows(toggled, known):
    held, events = set(known), np.zeros(len(toggled), SESSION_FLOW)
    for event, port in zip(events, toggled, strict=True):
        held ^= {port}
        event["client_port"], event["is_open"] = port, port in held

    changes = net_changes(events)[["client_port", "is_open"]].tolist()
    assert len(dict(changes)) == len(changes)
    assert (known - dict(changes).keys()) | {port for port, is_open in changes if is_open} == held


@given(pools(), st.booleans())
def test_a_state_survives_the_wire(pool, wants_vips):
    claims = tuple((VIP, claim) for claim in [pool[1]] if claim)
    state = messages.State(wants_vips=wants_vips, networks=(LAN,), claims=claims)
    assert messages.decode(messages.encode(state)) == state
