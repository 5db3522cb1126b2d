"""Who answers for a VIP, and what becomes of sessions when that changes."""

import contextlib
import signal
import time

import pytest

from dispatcher.lab import Session, wait_for
from dispatcher.lab.pool import LAN_VIP, LAN_VIP6
from tests.pool.pools import LAN_VIPS, Rig, ask, is_udp, losing_nothing, mac_of


@pytest.fixture(scope="module")
def started(module_lab):
    return Rig(module_lab, hosts=1).start()


@pytest.fixture
def pool(started):
    started.wait_until_whole()
    started.wait_for_backends()
    return started


def wait_for_heir(pool, former):
    pool.wait_for_answerer(LAN_VIP6, pool.others(former))
    return pool.wait_for_answerer(LAN_VIP, pool.others(former))


def test_owners_spread_over_the_nodes(pool):
    for daemon in pool.daemons.values():
        assert daemon.get("/v1/node")["problems"] == {}
    vips = [f"198.18.0.{n}" for n in range(201, 217)]
    pool.configure(pool.service(), pool.service("many", vips=vips))

    def owned():
        return [set(vips).intersection(d.get("/v1/node")["vips"]) for d in pool.daemons.values()]

    wait_for(lambda: sum(map(len, owned())) == 16 and min(map(len, owned())) >= 3)
    pool.configure()
    wait_for(lambda: not pool.answerers(vips[-1]), "a VIP that was removed to fall silent")


def test_sessions_outlive_the_owner_and_its_return_moves_nothing(pool):
    """metallb#704"""
    sessions, former = pool.open_everywhere(), pool.owner()
    with pool.unplugged(former):
        heir = wait_for_heir(pool, former)
        pool.assert_alive(sessions, but_on=[former])
        wait_for(lambda: not pool.daemons[former].get("/v1/node")["vips"], "it to own nothing")
        assert former not in {pool.holder(pool.open(LAN_VIP)[1]) for _ in range(20)}

    pool.wait_until_whole()
    time.sleep(2.5)  # a node that has returned takes nothing for two seconds anyway
    assert pool.answerers(LAN_VIP) == pool.owners() == [heir]
    pool.assert_alive(sessions)


def test_a_dead_nodes_udp_sessions_are_placed_afresh(pool):
    sessions, [victim, *_] = pool.open_everywhere([LAN_VIP]), pool.others(pool.owner())
    session = next(s for s, each in sessions.items() if is_udp(s) and pool.holder(each) == victim)
    with pool.unplugged(victim):
        moved = ask(session)
        assert pool.holder(moved) != victim
    pool.wait_until_whole()
    assert ask(session) == moved


def test_a_partition_heals_to_one_owner_and_no_vip_becomes_an_address(pool):
    """kube-vip#1385"""
    sessions, former = pool.open_everywhere(), pool.owner()
    with pool.partitioned(former):
        wait_for(lambda: len(pool.answerers(LAN_VIP)) == 2, "each side to have an owner")
    pool.wait_until_whole()

    for vip in LAN_VIPS:
        assert pool.wait_for_answerer(vip, pool.nodes) == pool.owner(vip)
        for node in pool.nodes.values():
            assert vip not in node.ip("address show") + node.ip("route show table local")
    mac = mac_of(pool.nodes[pool.owner()]).hex(":")
    wait_for(lambda: mac in pool.site.client.ip(f"neigh show {LAN_VIP}"), "the client to be told")
    pool.assert_alive(sessions)


def test_a_node_that_hears_nothing_owns_nothing(pool):
    former = pool.owner()
    with pool.dropping(receiver=former):  # its carrier stays up
        wait_for_heir(pool, former)
        wait_for(lambda: not pool.daemons[former].get("/v1/node")["vips"])


def test_the_last_node_takes_over_although_its_gateway_is_down(pool):
    name = pool.others(pool.owner())[0]
    survivor, daemon = pool.nodes[name], pool.daemons[name]
    sessions = pool.open_everywhere([LAN_VIP])
    survivor.ip("route replace default via 198.18.0.99", "route replace ::/0 via fd00:18::99")
    with contextlib.ExitStack() as faults:
        faults.callback(survivor.route_default, via=pool.site.gateway)
        for other in pool.others(name):
            faults.enter_context(pool.unplugged(other))
        wait_for(lambda: pool.owners(among=[name]))
        seen = len(daemon.log)
        time.sleep(1.5)  # of a quiet LAN, which is longer than a node that is cut off holds on
        assert "no longer" not in daemon.log[seen:]
        pool.assert_alive(sessions, but_on=pool.others(name))


def test_solicitations_are_answered_behind_mld_snooping(pool):
    """cilium#44311"""
    switch, owner = pool.site.lan.switch, pool.owner(LAN_VIP6)
    # The switch then sends a group's frames only to the ports that have joined it.
    switch.sysctl("net.ipv6.conf.br0.disable_ipv6", 0)
    ports = pool.site.lan.ports.values()
    switch.ip(
        "link set br0 type bridge mcast_query_response_interval 10 mcast_snooping 1",
        "link set br0 type bridge mcast_startup_query_interval 20 mcast_querier 1",
        *(f"link set {port} type bridge_slave mcast_flood off" for port in ports),
    )
    try:
        wait_for(lambda: "ff02::1:ff00:200" in switch.run("bridge mdb show").stdout)
        wait_for(lambda: pool.answerers(LAN_VIP6) == [owner])
        wait_for(lambda: pool.answerers(LAN_VIP6, destination=mac_of(pool.nodes[owner])) == [owner])
        pool.observer.ip(f"neigh del {LAN_VIP6} dev eth0")
        assert Session(pool.observer, LAN_VIP6, 7000).who()
    finally:
        switch.ip(
            "link set br0 type bridge mcast_snooping 0",
            *(f"link set {port} type bridge_slave mcast_flood on" for port in ports),
        )


def test_a_daemon_that_restarts_is_not_a_dead_node(pool):
    sessions, owner = pool.open_everywhere(), pool.owner()
    daemon, [other, _] = pool.daemons[owner], pool.others(owner)
    lone_vip = "192.0.2.99"
    pool.site.client.route(lone_vip, via=pool.nodes[other])
    pool.configure(pool.service(), pool.service("lone", vips=[lone_vip], backends=pool.pods(owner)))
    pool.wait_for_backends("lone")
    with losing_nothing(sessions):
        daemon.kill()
        wait_for(lambda: pool.states(other)[owner] == "silent")
        assert pool.wait_for_answerer(LAN_VIP, pool.nodes) == owner
        # A silent peer's backends get no new sessions, unless no other can take them.
        [pod] = pool.pods(owner)  # from the next tick, which is what `share` shows
        wait_for(lambda: pool.daemons[other].backends("echo")[pod.name]["share"] == 0)
        names = {pool.open(pool.entries[other][0])[1].name for _ in range(20)}
        assert owner not in map(pool.home_of, names)
        assert pool.holder(pool.open(lone_vip)[1]) == owner
        meanwhile = dict(pool.open(pool.entries[other][0]) for _ in range(5))
        daemon.start()
        pool.wait_until_whole()
    pool.wait_until_known(meanwhile)
    assert pool.owners() == [owner]
    pool.assert_alive(sessions)


def test_a_stalled_daemons_datapath_yields_to_a_higher_claim(pool):
    former = pool.owner()
    process = pool.daemons[former].process
    process.send_signal(signal.SIGSTOP)
    try:
        with pool.unplugged(former):
            wait_for_heir(pool, former)
        wait_for(lambda: pool.states(pool.others(former)[0])[former] == "silent")
        heir = wait_for_heir(pool, former)
    finally:
        process.send_signal(signal.SIGCONT)
    assert pool.owner() == heir


def test_drain_hands_over_with_no_loss_then_waits_for_the_nodes_own_sessions(pool):
    sessions, former = pool.open_everywhere(), pool.owner()
    daemon, [pod] = pool.daemons[former], pool.pods(former)
    with losing_nothing(sessions):
        drain = daemon.host.spawn([daemon.executable, "drain", "--node"], env=daemon.env)
        heir = wait_for_heir(pool, former)
        wait_for(lambda: "0 VIPs and" in drain.log)
        wait_for(lambda: pool.daemons[heir].backends("echo")[pod.name]["share"] == 0)
        assert former not in {pool.holder(pool.open(LAN_VIP)[1]) for _ in range(20)}
    pool.assert_alive(sessions)
    assert drain.poll() is None

    for client in pool.site.client.addresses + pool.observer.addresses:
        daemon.request("POST", "/v1/services/echo/evictions", {"client": client})
    assert drain.wait(30) == 0
    assert drain.log.endswith("0 VIPs and 0 sessions left.\n")
    assert "no longer drained" in daemon.cli("undrain --node").stdout


def test_a_handshake_that_straddles_a_hand_over_is_completed(pool):
    former = pool.owner()
    with pool.dropping(rule="tcp dport 7000 tcp flags & syn == 0"):
        sessions = [pool.site.connect(LAN_VIP, timeout=30) for _ in range(12)]
        pool.daemons[former].request("PUT", "/v1/node/drain")
        wait_for_heir(pool, former)
    try:
        assert len({session.who().name for session in sessions}) > 1
    finally:
        pool.daemons[former].request("DELETE", "/v1/node/drain")


def test_when_every_node_is_drained_one_still_answers(pool):
    with contextlib.ExitStack() as drains:
        for name in pool.nodes:
            drains.enter_context(pool.drained(name))
        time.sleep(0.7)  # each heir's turn
        assert pool.wait_for_answerer(LAN_VIP, pool.nodes)


def test_affinity_holds_across_a_failover(pool):
    pool.configure(pool.service("sticky", sessionAffinity="ClientIP", backends=pool.site.pods))
    pool.wait_for_backends("sticky")
    clients = [f"198.18.0.{n}" for n in range(60, 72)]
    pool.site.client.ip(*(f"address add {client}/24 dev eth0" for client in clients))
    sessions = dict(pool.open(LAN_VIP, source=(client, 0)) for client in clients)
    pool.wait_until_known(sessions)
    for session in list(sessions)[::2]:  # it holds after a session has ended, too
        session.close()

    former = pool.owner()
    with pool.unplugged(former):
        wait_for_heir(pool, former)
        for answer in sessions.values():
            if pool.holder(answer) != former:
                again = pool.site.connect(LAN_VIP, udp=True, source=(answer.peer, 0))
                assert ask(again).name == answer.name
    pool.configure()


def test_the_key_changes_with_no_outage(pool):
    sessions, owner = pool.open_everywhere(), pool.owner()
    old, new = pool.key_file.read_text(), "the-new-key-of-this-pool"
    with losing_nothing(sessions):
        for step, keys in enumerate(([old, new], [new, old], [new])):
            key_file = pool.key_file.with_suffix(f".{step}")
            key_file.write_text("\n".join(keys))
            for name in pool.nodes:
                pool.configure(only=[name], pool={"keyFile": str(key_file)})
            for _ in range(3):  # keys are read on a later tick than the edit, and then heard
                pool.wait_for_reports()
    pool.key_file = key_file
    pool.wait_until_known(pool.open_everywhere([LAN_VIP]))
    assert pool.owners() == [owner]
    assert not any("not signed" in daemon.log for daemon in pool.daemons.values())
    assert not any(daemon.get("/v1/node")["problems"] for daemon in pool.daemons.values())


def test_a_node_leaves_its_pool_and_joins_it_again_on_another_port(pool):
    name = pool.others(pool.owner())[0]
    daemon, service = pool.daemons[name], pool.service(vips=pool.entries[name])
    daemon.write_config(pool.site.config(service, node=name, maxFlows=8192))
    wait_for(lambda: not pool.states(name) and "headroom0" not in daemon.host.ip("link show"))

    pool.configure(pool={"port": 8000})
    wait_for(
        lambda: daemon.host.run("ss -Htn state established sport = 8000").stdout.count("\n") == 2
    )
    pool.wait_until_whole()
    assert pool.open_everywhere([LAN_VIP])


def test_detach_hands_the_vips_to_a_peer_and_leaves_nothing(pool):
    sessions, former = pool.open_everywhere(), pool.owner()
    pool.daemons[former].stop()
    pool.daemons[former].cli("detach")
    del pool.daemons[former]

    wait_for_heir(pool, former)
    pool.assert_alive(sessions, but_on=[former])
    node = pool.nodes[former]
    assert "headroom0" not in node.ip("link show")
    assert not node.run("ip -6 neigh show proxy").stdout
