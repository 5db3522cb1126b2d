"""DispatchPolicy: what nodes make of one, and what the controller says of it."""

import pytest

from dispatcher.lab import wait_for
from tests.kubernetes.world import NODE, VIP, endpoint


def test_a_policy_applies_until_it_is_deleted(world):
    world.service("web", vips=[VIP], ports=[{"port": 5000, "protocol": "UDP"}])
    source = world.follow()
    path = world.policy(
        "web",
        algorithm="Squeeze",
        limits={"gpu": 0.5},
        rebalance={"after": "1m30s"},
        portRanges=[{"port": 5000, "endPort": 5999, "protocol": "UDP"}],
    )
    service = source.service(world.key("web"), lambda s: s.policy.algorithm == "Squeeze")
    assert (service.policy.limits.gpu, service.policy.rebalance.after) == (0.5, 90)
    assert [(each.port, each.last) for each in service.ports] == [(5000, 5999)]
    world.delete(path)
    service = source.service(world.key("web"), lambda s: s.policy.algorithm == "Balance")
    assert [(each.port, each.last) for each in service.ports] == [(5000, 5000)]


def test_rules_see_the_labels_of_pods_and_of_their_nodes(world):
    world.node(NODE)
    world.node("far", labels={"rack": "2"})
    pod = world.pod("a", node="far", labels={"tier": "premium", "unused": "x"})
    world.service("web", vips=[VIP])
    world.slice("web", endpoint("a", "10.244.2.5", "far"))
    world.policy("web", rules=[{"backends": {"tier": "premium", "rack": "2"}}])
    source = world.follow()
    source.until()
    [backend] = source.published[0].services[world.key("web")].backends
    assert backend.labels == {"tier": "premium", "rack": "2"}
    world.patch(pod, metadata={"labels": {"tier": "basic"}})
    source.service(world.key("web"), lambda s: s.backends[0].labels["tier"] == "basic")


def test_after_a_bad_edit_the_last_good_policy_serves_on_and_pods_are_still_followed(world):
    world.service("web", vips=[VIP])
    world.policy("web", algorithm="Hash")
    source = world.follow()
    source.service(world.key("web"))
    world.control()
    path = world.policy("web", portRanges=[{"port": 70, "endPort": 90}])
    assert "TCP port 80 is listed twice" in world.verdict(path, "Invalid")
    source.until(lambda d: "listed twice" in d.problems.get(world.key("web"), ""))
    world.slice("web", endpoint("a", "10.244.1.5"))
    assert source.service(world.key("web"), lambda s: s.backends).policy.algorithm == "Hash"


def test_conditions_events_and_columns_say_how_a_policy_fares(world):
    world.control()
    first = world.policy("first", service="web", algorithm="Hash")
    assert world.key("web") in world.verdict(first, "NoService")
    world.service("web")
    world.verdict(first, "Accepted")
    second = world.policy("second", service="web")
    assert world.key("first") in world.verdict(second, "Conflicted")
    table = world.server.kubectl("get", "dispatchpolicies", "-n", world.namespace).stdout
    assert table.splitlines()[1].split()[:5] == ["first", "web", "Hash", "True", "Accepted"]

    def warnings():
        events = world.get(f"/api/v1/namespaces/{world.namespace}/events")["items"]
        return {(e["involvedObject"]["name"], e["reason"]) for e in events if e["type"] != "Normal"}

    wait_for(lambda: warnings() >= {("first", "NoService"), ("second", "Conflicted")})
    world.delete(first)
    world.verdict(second, "Accepted")


@pytest.mark.parametrize(
    "reach", [{"load": {"agent": {"port": 22}}}, {"healthCheck": {"type": "HTTP"}}]
)
def test_a_policy_reaches_only_the_tenants_own_pods(world, reach):
    service = world.service("web", vips=[VIP])
    foreign = endpoint("theirs", "10.244.1.6")
    foreign["targetRef"]["namespace"] = "kube-system"
    world.slice("web", endpoint("own", "10.244.1.5"), foreign, endpoint(None, "198.18.0.1"))
    policy = world.policy("web", **reach)
    source = world.follow()
    source.backends(world.key("web"), "own")
    world.control()
    world.patch(service, spec={"selector": None})
    assert "no selector" in world.verdict(policy, "Invalid")
    after = source.service(world.key("web"), lambda s: len(s.backends) == 3).policy
    assert (after.load, after.health_check.type) == (None, None)
