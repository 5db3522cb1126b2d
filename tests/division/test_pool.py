import pytest

from dispatcher.lab import VIP, VIP6, Dispatcher, Site, wait_for


def test_bounds_demand_and_headroom_are_the_whole_pools(lab):
    site = Site(lab, pods=1, hosts=1, nodes=2)
    site.serve_echo()
    key = lab.directory / "pool.key"
    key.write_text("a-key-for-this-test-and-no-other")
    pool = {
        "keyFile": str(key),
        "peers": [{"name": each.name, "address": each.address} for each in site.nodes],
    }
    backends = [site.backend(each, labels={"rack": each.name[:3]}) for each in site.backends]
    policy = {
        "algorithm": "Hash",  # Blind to this machine's other work.
        "distribution": {"by": "rack", "type": "Ordered", "order": ["pod"]},
        "balance": {"type": "LimitRange", "limitRange": {"max": 6}},
    }
    service = site.service(backends=backends, policy=policy)
    daemons = [
        Dispatcher(node, site.config(service, node=node.name, pool=pool)).start(wait=False)
        for node in site.nodes
    ]
    site.client.route(VIP6, via=site.nodes[1])
    for daemon in daemons:
        daemon.wait_until_ready()

    def agree(**expected):
        def is_met(daemon):
            return expected.items() <= daemon.get("/v1/services/echo/headroom").items()

        wait_for(lambda: all(map(is_met, daemons)), str(expected))

    def call(vip, count):
        return [site.connect(vip).who().name[:3] for _ in range(count)]

    for daemon in daemons:
        wait_for(lambda d=daemon: all(b["state"] == "ready" for b in d.backends("echo").values()))
    agree(sessions=0, room=12, demand=0)
    assert call(VIP, 4) == ["pod"] * 4
    agree(sessions=4, room=8)
    assert call(VIP6, 5) == ["pod"] * 2 + ["hos"] * 3
    agree(sessions=9, room=3)
    assert [each["share"] for each in daemons[0].backends("echo").values()] == [0, 0, 1]
    assert call(VIP, 3) == ["hos"] * 3
    agree(sessions=12, room=0)
    with pytest.raises(ConnectionRefusedError):
        site.connect(VIP6)
    metrics = daemons[1].api.get("/metrics").text
    assert 'headroom_service_room_sessions{service="echo"} 0.0' in metrics
    assert 'headroom_service_demand_backends{service="echo"} ' in metrics
