from collections import defaultdict
from contextlib import suppress
from ipaddress import ip_address
from itertools import combinations, islice

from hypothesis import given
from hypothesis import strategies as st

from dispatcher.controller.allocator import Allocator, Range, Request
from dispatcher.model.errors import HeadroomError
from dispatcher.model.kubernetes import AddressPoolSpec

POOLS = ("east", "west")


def span(*addresses, **keys):
    return Range("lan", AddressPoolSpec(addresses=addresses, **keys))


def test_likely_subnet_addresses_are_offered_only_when_named_alone():
    offered = span("10.0.0.254-10.0.1.1", "10.0.2.0", "fd00::/64")
    assert [str(each) for each in offered.offers(4)] == ["10.0.0.254", "10.0.1.1", "10.0.2.0"]
    assert [str(each) for each in islice(offered.offers(6), 1)] == ["fd00::1"]


requests = st.builds(
    Request,
    key=st.sampled_from("abcde"),
    namespace=st.sampled_from("xy"),
    ports=st.integers(1, 3).map(lambda port: (("TCP", port, port + 1),)),
    addresses=st.lists(st.integers(1, 4).map(lambda n: ip_address(f"10.0.0.{n}")), max_size=1),
    sharing_key=st.sampled_from([None, "key"]),
)


def settle(allocator, request):
    grants = {}
    for pool in POOLS:
        grants[pool] = allocator.keep(request, pool)
        with suppress(HeadroomError):
            grants[pool] = allocator.assign(request, pool)
    allocator.keep_only(request.key, grants)
    return grants


@given(st.lists(requests | st.sampled_from("abcde"), max_size=25), st.booleans())
def test_no_history_gives_an_address_twice_and_a_restart_changes_nothing(steps, apart):
    ranges = [span("10.0.0.1-10.0.0.3", node_pools=POOLS if apart else ())]
    allocator, state = Allocator(), {}
    allocator.ranges = ranges
    for step in steps:
        if isinstance(step, str):
            allocator.keep_only(step, {})
            state.pop(step, None)
        else:
            state[step.key] = step, settle(allocator, step)
        users = defaultdict(list)
        for request, grants in state.values():
            for pool, addresses in grants.items():
                for address in addresses:
                    users[address].append((pool, request))
        for sharers in users.values():
            for (pool, one), (other_pool, other) in combinations(sharers, 2):
                assert apart if pool != other_pool else one.objection_to(other) is None

    restarted = Allocator()
    restarted.ranges = ranges
    for request, grants in state.values():
        restarted.hold(request, grants)
    for request, _ in state.values():
        assert settle(restarted, request) == settle(allocator, request)
