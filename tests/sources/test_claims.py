from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatcher.model.claims import MAX_BACKENDS, MAX_SERVICES, Claims
from dispatcher.model.errors import ConflictError, NoRoomError
from tests.sources.sample import service

services = st.builds(
    lambda name, vip, protocol, first, more: service(
        name, vip, [{"port": first, "endPort": first + more, "protocol": protocol}]
    ),
    st.sampled_from("abcde"),
    st.sampled_from(["192.0.2.1", "2001:db8::1"]),
    st.sampled_from(["TCP", "UDP"]),
    st.integers(1, 12),
    st.integers(0, 5),
)


def every_port(service):
    (port,) = service.ports
    return set(product(service.vips, [port.protocol], range(port.port, port.last + 1)))


@given(st.lists(services | st.sampled_from("abcde"), max_size=30))
def test_claims_agree_with_listing_every_port(steps):
    claims, held = Claims(), {}
    for step in steps:
        if isinstance(step, str):
            assert claims.remove(step) == held.pop(step, None)
        elif any(every_port(step) & every_port(s) for s in held.values() if s.name != step.name):
            with pytest.raises(ConflictError):
                claims.add(step)
        else:
            claims.add(step)
            held[step.name] = step


def test_the_limit_on_services():
    claims = Claims()
    for number in range(1, MAX_SERVICES + 1):
        claims.add(service(f"s{number}", ports=[{"port": number}]))
    claims.add(service("s1", ports=[{"port": 9000}]))
    with pytest.raises(NoRoomError, match="4,096 Services"):
        claims.add(service("more", ports=[{"port": 9001}]))


def test_the_limit_on_backends():
    backends = service(backends=[{"name": n, "address": "10.0.0.1"} for n in range(4000)]).backends
    claims = Claims()
    for number in range(1, MAX_BACKENDS // 4000 + 1):
        claims.add(service(f"s{number}", ports=[{"port": number}], backends=backends))
    more = service("more", backends=backends[:1])
    with pytest.raises(NoRoomError, match="32,000 backends"):
        claims.add(more)
    claims.remove("s1")
    claims.add(more)
