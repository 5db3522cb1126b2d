"""What becomes of real sessions as their backends fill, drain, fail and go."""

from contextlib import suppress

import pytest

from dispatcher.lab import Session, wait_for
from tests.datapath.rig import VIPS, address_of, answer_to, assert_unbroken

QUICK_CHECK = {"healthCheck": {"interval": 0.1, "fall": 2, "rise": 1, "timeout": 5}}


def next_backends(served, count=6):
    return {served.open().backend for _ in range(count)}


def test_a_draining_backend_keeps_its_sessions_and_gets_no_more(rig, delivery):
    first, second = rig.of_kind(delivery)
    served = rig.serve([first, second])
    served.tell(second.name, "override", drain=True)
    sessions = served.open_every_kind()
    assert {each.backend for each in sessions} == {first.name}
    served.tell(second.name, "override", drain=False)
    served.tell(first.name, "override", drain=True)
    assert next_backends(served) == {second.name}
    assert_unbroken(sessions)
    served.wait_for(first.name, state="draining", sessions=4)


@pytest.mark.parametrize("fate", ["failed", "removed"])
def test_a_backend_that_is_gone_keeps_tcp_and_loses_udp(rig, delivery, fate):
    first, second = rig.of_kind(delivery)
    served = rig.serve([first, second])
    checked = {host: host.socket() for host in (first, second)}
    for listener in checked.values():
        listener.bind(("", served.port + 1))
        listener.listen(4096)
    policy = {"healthCheck": QUICK_CHECK["healthCheck"] | {"port": served.port + 1}}
    served.put([first], policy=policy)
    tcp, udp, tcp6, udp6 = served.open_every_kind()
    served.put([first, second] if fate == "failed" else [second], policy=policy)
    if fate == "failed":
        checked[first].close()
        served.wait_for(first.name, state="down")
    assert [udp.who().name, udp6.who().name] == [second.name] * 2
    assert next_backends(served) == {second.name}
    assert_unbroken([tcp, tcp6])


def test_udp_leaves_a_backend_whose_process_dies(rig, delivery, version):
    served = rig.serve(rig.of_kind(delivery))
    session = served.open(version, udp=True)
    served.echoes.pop(session.backend).close()
    wait_for(lambda: answer_to(session) in served.echoes, "the other backend to answer")


def test_tcp_outlives_its_service(rig, delivery):
    served = rig.serve(rig.of_kind(delivery))
    sessions = [served.open(version) for version in VIPS]
    rig.daemon.request("DELETE", served.path)
    assert_unbroken(sessions)
    served.put(rig.of_kind(delivery))
    assert_unbroken(sessions)
    assert rig.daemon.get(served.path)["sessions"] == 2


def test_a_change_of_policy_moves_no_session(rig):
    served = rig.serve(rig.backends)
    sessions = served.open_every_kind()
    for algorithm in ("Hash", "RoundRobin", "Squeeze"):
        backends = [rig.backend(host, weight=n) for n, host in enumerate(rig.backends, 1)]
        served.put(backends[::-1], policy={"algorithm": algorithm}, sessionAffinity="ClientIP")
        assert_unbroken(sessions)


def test_affinity_spans_ports_and_protocols(rig, version):
    served = rig.serve(rig.backends, sessionAffinity="ClientIP")
    [backend] = {served.open(version, udp=n % 2).backend for n in range(8)}
    served.wait_for(backend, sessions=1)
    assert Session(rig.router, VIPS[version], served.port).who().name != backend


def test_a_backend_over_its_limit_gets_no_new_sessions(rig):
    first, second = rig.hosts
    served = rig.serve([first, second])
    sessions = served.open_every_kind()
    for busy, idle in ((first, second), (second, first)):
        served.tell(idle.name, "load", cpu=0.01)
        served.tell(busy.name, "load", cpu=0.99)
        served.wait_for(busy.name, state="full")
        assert next_backends(served, 3) == {idle.name}
    assert_unbroken(sessions)


def test_the_session_past_a_cap_is_reset(rig, delivery):
    served = rig.serve(rig.of_kind(delivery), policy={"maxSessions": 1})
    sessions = [served.open(), served.open()]
    with pytest.raises(ConnectionRefusedError):
        served.open()
    sessions.pop().close()
    wait_for(lambda: rig.daemon.get(served.path)["sessions"] == 1)
    assert_unbroken([*sessions, served.open()])


def assert_reset(end):
    with pytest.raises(ConnectionResetError):
        while end.recv(65536):
            pass


@pytest.mark.parametrize("talker", ["client", "backend", "nobody"])
def test_eviction_resets_both_ends(rig, delivery, version, talker):
    [backend, _] = rig.of_kind(delivery)
    served = rig.serve([backend], echo=False)
    client, server = served.pair(backend, version)
    body = {"client": address_of(rig.client, version)}
    assert rig.daemon.request("POST", f"{served.path}/evictions", body) == {"flows": 1}
    ends = {"client": client, "backend": server}
    if talker in ends:
        with suppress(ConnectionError):
            ends[talker].send(bytes(5000))
            assert_reset(ends[talker])
        del ends[talker]
    for end in ends.values():
        assert_reset(end)
    served.wait_for(backend.name, sessions=0)


def test_an_evicted_udp_client_is_placed_afresh(rig, delivery):
    served = rig.serve(rig.of_kind(delivery), sessionAffinity="ClientIP")
    session = served.open(udp=True)
    served.tell(session.backend, "override", drain=True)
    rig.daemon.request("POST", f"{served.path}/evictions", {"client": rig.client.address})
    assert session.who().name != session.backend


def test_a_drain_deadline_resets_both_ends(rig, delivery):
    [backend, _] = rig.of_kind(delivery)
    served = rig.serve([backend], echo=False)
    ends = [end for n in VIPS for end in served.pair(backend, n)]
    served.tell(backend.name, "override", drain=True, deadline=0.2)
    for end in ends:
        assert_reset(end)
