"""Services and EndpointSlices, as Kubernetes documents them."""

import pytest

from tests.kubernetes.world import CLASS, NODE, VIP, endpoint

VIP6 = "2001:db8::10"


def texts(values):
    return [str(each) for each in values]


@pytest.mark.parametrize(("lb_class", "served"), [(CLASS, "ours"), (None, "classless")])
def test_only_services_of_the_class_are_served(world, lb_class, served):
    world.service("ours", vips=[VIP])
    world.service("classless", vips=["192.0.2.11"], loadBalancerClass=None)
    world.service("theirs", vips=["192.0.2.12"], loadBalancerClass="example.com/other")
    world.service(
        "inner", type="ClusterIP", loadBalancerClass=None, allocateLoadBalancerNodePorts=None
    )
    assert list(world.follow(lb_class=lb_class).until().services) == [world.key(served)]


def test_a_service_is_translated_whole(world):
    world.service(
        "web",
        vips=[VIP, VIP6],
        ipFamilyPolicy="RequireDualStack",
        sessionAffinity="ClientIP",
        sessionAffinityConfig={"clientIP": {"timeoutSeconds": 60}},
        loadBalancerSourceRanges=[" 198.51.100.7/24 ", "2001:db8:1::/48"],
        ports=[
            {"name": "dns", "port": 53, "targetPort": 5353},
            {"name": "dns-udp", "port": 53, "protocol": "UDP"},
            {"name": "signal", "port": 9, "protocol": "SCTP"},
        ],
    )
    ports = [{"name": "dns", "port": 5353}, {"name": "dns-udp", "port": 53, "protocol": "UDP"}]
    world.slice("web", endpoint("a", "10.244.1.5"), ports=ports)
    world.slice("web", endpoint("a", "fd00:244::5"), name="six", family="IPv6", ports=ports)
    service = world.follow().service(world.key("web"))
    assert texts(service.vips) == [VIP, VIP6]
    assert [(p.protocol, p.port, p.target_port) for p in service.ports] == [
        ("TCP", 53, 5353),
        ("UDP", 53, 53),
    ]
    assert (service.session_affinity, service.affinity_timeout) == ("ClientIP", 60)
    assert texts(service.source_ranges) == ["198.51.100.0/24", "2001:db8:1::/48"]
    [backend] = service.backends
    assert (backend.name, backend.node) == ("a", NODE)
    assert texts(backend.addresses) == ["10.244.1.5", "fd00:244::5"]


def test_source_ranges_may_be_an_annotation(world):
    annotation = {"service.beta.kubernetes.io/load-balancer-source-ranges": "10.0.0.0/8, ::/0"}
    world.service("web", vips=[VIP], annotations=annotation)
    assert texts(world.follow().service(world.key("web")).source_ranges) == ["10.0.0.0/8", "::/0"]


@pytest.mark.parametrize("name", ["", "rtsp", "554"])
def test_a_named_port_differs_by_pod(world, name):
    world.service("web", vips=[VIP], ports=[{"name": name, "port": 554, "targetPort": "stream"}])
    for pod, number in ("old", 8554), ("new", 9554):
        ports = [{"name": name, "port": number}]
        world.slice("web", endpoint(pod, f"10.244.1.{number // 1000}"), name=pod, ports=ports)
    world.slice("web", endpoint("lacking", "10.244.1.7"), name="lacking", ports=[])
    service = world.follow().service(world.key("web"))
    listening = {each.name: each.port_for(service.ports[0]) for each in service.backends}
    assert listening == {"old": 8554, "new": 9554, "lacking": None}


def test_without_a_selector_the_slices_say_where_backends_listen(world):
    world.service("web", vips=[VIP], selector=None)
    world.slice("web", endpoint(None, "198.18.0.101", node=None), ports=[{"port": 81}])
    service = world.follow().service(world.key("web"))
    [backend] = service.backends
    assert (backend.name, backend.node) == ("198.18.0.101", None)
    assert backend.port_for(service.ports[0]) == 81


def test_terminating_pods_keep_their_sessions_and_take_new_ones_only_as_a_last_resort(world):
    world.service("web", vips=[VIP])
    leaving = endpoint("leaving", "10.244.1.5", ready=False, serving=True, terminating=True)
    gone = endpoint("gone", "10.244.1.6", ready=False, serving=False, terminating=True)
    starting = endpoint("starting", "10.244.1.7", ready=False, serving=False)
    world.slice("web", leaving, gone, starting, endpoint("ready", "10.244.1.8"))
    source = world.follow()
    backends = source.backends(world.key("web"), "leaving", "gone", "starting", "ready")
    assert [name for name, each in backends.items() if not each.drain] == ["ready"]
    assert [name for name, each in backends.items() if not each.ready] == ["starting"]
    world.slice("web", leaving, gone, starting)
    backends = source.backends(world.key("web"), "leaving", "gone", "starting")
    assert [name for name, each in backends.items() if not each.drain] == ["leaving"]


def test_a_pod_in_two_slices_is_one_backend(world):
    world.service("web", vips=[VIP])
    world.slice("web", endpoint("a", "10.244.1.5", ready=False), name="one")
    world.slice("web", endpoint("a", "10.244.1.5", ready=True), name="two")
    assert not world.follow().backends(world.key("web"), "a")["a"].drain


def test_odd_slices_are_empty(world):
    world.service("web", vips=[VIP])
    world.slice("web", ports=None, name="null")
    world.slice("web", endpoint(None, "example.com"), family="FQDN", name="names")
    world.slice("web", endpoint("six", "fd00::5"), family="IPv6", name="other-family")
    world.slice("web", endpoint("loop", VIP), name="loop")
    desired = world.follow().until()
    assert desired.services[world.key("web")].backends == ()
    assert not desired.problems


def test_a_change_leaves_other_services_the_same_objects(world):
    world.service("web", vips=[VIP])
    path = world.service("other", vips=["192.0.2.11"])
    source = world.follow()
    before = source.service(world.key("web"))
    world.slice("other", endpoint("a", "10.244.1.5"))
    source.backends(world.key("other"), "a")
    world.delete(path)
    assert source.until(lambda d: len(d.services) == 1).services[world.key("web")] is before


def test_a_bad_service_keeps_its_last_good_state_and_harms_no_other(world):
    path = world.service("web", vips=[VIP])
    source = world.follow()
    before = source.service(world.key("web"))
    world.patch(path, spec={"ports": [{"name": f"p{n}", "port": n} for n in range(1, 300)]})
    world.service("other", vips=["192.0.2.11"])
    desired = source.until(lambda d: len(d.services) == 2)
    assert desired.services[world.key("web")] is before
    assert "at most 256" in desired.problems[world.key("web")]
    world.patch(path, spec={"ports": [{"port": 81}]})
    source.until(lambda d: not d.problems)


def test_local_traffic_policy_leaves_out_pods_that_would_lose_the_clients_address(world):
    for number, node in enumerate([NODE, "peer", "bare"], 11):
        world.node(node, f"198.18.0.{number}")
    world.dispatcher("peer")
    path = world.service("web", vips=[VIP], externalTrafficPolicy="Local")
    nodes = enumerate([NODE, "peer", "bare"], 1)
    world.slice("web", *(endpoint(node, f"10.244.{number}.5", node) for number, node in nodes))
    source = world.follow(peer_selector="app=dispatcher")
    source.backends(world.key("web"), NODE, "peer")
    world.patch(path, spec={"externalTrafficPolicy": "Cluster", "healthCheckNodePort": None})
    assert source.backends(world.key("web"), NODE, "peer", "bare")["bare"].node == "bare"
