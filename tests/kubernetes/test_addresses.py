"""The controller gives Services their addresses."""

import asyncio
import sys
from pathlib import Path

import pytest

from dispatcher.controller.election import Election
from dispatcher.lab import wait_for
from dispatcher.sources.kubernetes.client import Api
from tests.kubernetes.world import CLASS, Background

LAN = "192.0.2.10-192.0.2.19"
NOT_BALANCED = {"type": "ClusterIP", "loadBalancerClass": None}


def on_port(number):
    return [{"port": number}]


def test_a_service_gets_an_address_that_nodes_serve(world):
    pool = world.address_pool("lan", LAN, "2001:db8::/64")
    world.control()
    path = world.service("web", ipFamilyPolicy="RequireDualStack")
    world.assigned(path)
    assert world.get(path)["status"]["loadBalancer"]["ingress"] == [
        {"ip": "192.0.2.10", "ipMode": "VIP"},
        {"ip": "2001:db8::1", "ipMode": "VIP"},
    ]
    vips = world.follow().service(world.key("web")).vips
    assert [str(each) for each in vips] == world.addresses(path)
    wait_for(lambda: world.get(pool).get("status", {}).get("assigned") == 2)


def test_nothing_is_written_to_anothers_service_and_its_address_is_left_alone(world):
    others = [
        world.service("theirs", vips=["192.0.2.10"], loadBalancerClass="example.com/other"),
        world.service("classless", loadBalancerClass=None),
    ]
    before = [world.get(each) for each in others]
    world.node("edge", "192.0.2.11")
    world.address_pool("lan", LAN)
    world.control()
    assert world.assigned(world.service("web")) == ["192.0.2.12"]
    assert [world.get(each) for each in others] == before
    # The API server now and then posts events of its own about a new Service.
    events = world.get(f"/api/v1/namespaces/{world.namespace}/events")["items"]
    ours = [each for each in events if each["source"].get("component") == "headroom"]
    assert {each["involvedObject"]["name"] for each in ours} <= {"web"}


def test_no_address_is_given_twice_or_changes_on_a_restart(world):
    world.address_pool("lan", "192.0.2.0/26")
    paths = [world.service(f"web-{number}") for number in range(20)]
    first = world.control()
    given = [world.assigned(each)[0] for each in paths]
    first.stop()
    world.delete(paths.pop(0))
    before = [world.get(each) for each in paths]
    newcomers = [world.service(f"a-{number}") for number in range(3)]
    world.control()
    later = [world.assigned(each)[0] for each in newcomers]
    assert [world.get(each) for each in paths] == before
    assert len({*given[1:], *later}) == 22


@pytest.mark.parametrize("how", ["deleted", "no longer balanced"])
def test_a_service_waits_for_a_free_address(world, how):
    world.address_pool("lan", "192.0.2.10")
    world.control()
    first = world.service("first")
    world.assigned(first)
    second = world.service("second")
    assert "no IPv4 address is free" in world.verdict(second, "NoAddress")
    if how == "deleted":
        world.delete(first)
    else:
        world.patch(first, spec=NOT_BALANCED)
        wait_for(lambda: not world.get(first)["status"].get("conditions"))
    assert world.assigned(second) == ["192.0.2.10"]


def test_services_that_ask_for_one_address_share_it_on_different_ports(world):
    world.address_pool("lan", LAN)
    world.control()
    asked = {"loadBalancerIP": "192.0.2.15"}
    assert world.assigned(world.service("web", **asked)) == ["192.0.2.15"]
    assert world.assigned(world.service("dns", ports=on_port(53), **asked)) == ["192.0.2.15"]
    clash = world.service("clash", **asked)
    assert "TCP port 80" in world.verdict(clash, "AddressInUse")
    stranger = world.service("x", namespace=world.new_namespace(), ports=on_port(1), **asked)
    assert "another namespace" in world.verdict(stranger, "AddressInUse")
    assert world.addresses(clash) == world.addresses(stranger) == []


def test_a_sharing_key_works_across_namespaces_and_minds_port_ranges(world):
    world.address_pool("lan", LAN)
    world.policy("web", portRanges=[{"port": 5000, "endPort": 5999}])
    world.control()
    keyed = {"annotations": {"headroom.internal/sharing-key": "edge"}}
    address = world.assigned(world.service("web", **keyed))
    keyed["namespace"] = world.new_namespace()
    assert world.assigned(world.service("dns", ports=on_port(53), **keyed)) == address
    assert world.assigned(world.service("rtp", ports=on_port(5004), **keyed)) != address


def test_a_request_that_cannot_be_met_leaves_the_address_as_it_was(world):
    pool = world.address_pool("lan", LAN)
    world.control()
    path = world.service("web")
    address = world.assigned(path)
    world.patch(path, spec={"loadBalancerIP": "198.51.100.1"})
    assert "198.51.100.1 is not in any AddressPool" in world.verdict(path, "Invalid")
    world.address_pool("lan", "192.0.2.19-192.0.2.10")
    assert "the lower first" in world.verdict(pool, "Invalid")
    assert world.addresses(path) == address
    world.patch(path, spec={"loadBalancerIP": "192.0.2.17"})
    wait_for(lambda: world.addresses(path) == ["192.0.2.17"])


def test_an_address_outlives_its_pool_until_there_is_another(world):
    pool = world.address_pool("lan", LAN)
    world.control()
    path = world.service("web")
    address = world.assigned(path)
    # It gets no address from the old pool, whichever of the two the controller hears of first.
    probe = world.service("probe", loadBalancerIP="198.51.100.99")
    world.delete(pool)
    world.verdict(probe, "NoAddress")
    assert world.addresses(path) == address
    world.address_pool("new", "198.51.100.0/24")
    wait_for(lambda: world.addresses(path)[0].startswith("198.51.100."))


def test_sctp_is_reported(world):
    world.address_pool("lan", LAN)
    world.control()
    ports = [{"name": "a", "port": 80}, {"name": "b", "port": 9, "protocol": "SCTP"}]
    path = world.service("web", ports=ports)
    assert "SCTP port 9" in world.verdict(path, "UnsupportedProtocol")
    assert world.addresses(path)


def test_moving_all_services_from_metallb_keeps_their_addresses(world):
    shared = {"metallb.io/allow-shared-ip": "dns", "metallb.io/address-pool": "production"}
    classless = {"loadBalancerClass": None}
    paths = [
        world.service("a-new", **classless),
        world.service("web", vips=["192.0.2.10"], **classless),
        world.service("one", vips=["192.0.2.14"], annotations=shared, **classless),
        world.service(
            "two",
            vips=["192.0.2.14"],
            annotations=shared,
            ports=on_port(53),
            namespace=world.new_namespace(),
            **classless,
        ),
    ]
    world.address_pool("spare", "198.51.100.11-198.51.100.19")
    world.control(lb_class=None)
    assert "from another balancer" in world.verdict(paths[1], "NoAddress")
    assert world.addresses(paths[1]) == ["192.0.2.10"]
    world.address_pool("production", LAN)
    for path in paths:
        world.verdict(path, "Assigned")
    assert [world.addresses(each)[0][-2:] for each in paths] == ["11", "10", "14", "14"]


def test_moving_one_service_from_metallb_keeps_its_address(world):
    world.address_pool("lan", LAN, autoAssign=False)
    world.control()
    path = world.service("web", vips=["192.0.2.14"], loadBalancerClass=None)
    world.patch(path, spec=NOT_BALANCED)
    spec = {"type": "LoadBalancer", "loadBalancerClass": CLASS, "loadBalancerIP": "192.0.2.14"}
    world.patch(path, spec=spec)
    assert world.assigned(path) == ["192.0.2.14"]
    world.verdict(world.service("unasked"), "NoAddress")


def test_a_leader_that_is_cut_off_stops_before_the_next_starts(world):
    log, links = [], {}

    async def stand(name):
        async def lead():
            log.append(f"{name} starts")
            try:
                await asyncio.Event().wait()
            finally:
                log.append(f"{name} stops")

        async with Api.from_kubeconfig(str(links[name].kubeconfig)) as api:
            await Election(api, namespace=world.namespace, name="test", lease=4).run(lead)

    for name in "ab":
        links[name] = world.server.link()
        world.callback(Background(stand(name)).stop)
        wait_for(lambda: log)
    links["a"].silence()
    wait_for(lambda: "b starts" in log)
    assert log[-2:] == ["a stops", "b starts"]


def test_the_command_serves_its_own_addresses_and_frees_the_lease_when_stopped(world, lab):
    link = world.server.link(account="headroom-controller")
    command = [Path(sys.executable).with_name("headroom"), "controller", "--namespace=headroom"]
    options = [f"--kubeconfig={link.kubeconfig}", f"--lb-class={CLASS}", f"--addresses={LAN}"]
    process = lab.spawn([*command, *options], name="controller")
    assert world.assigned(world.service("web")) == ["192.0.2.10"]
    lease = "/apis/coordination.k8s.io/v1/namespaces/headroom/leases/headroom"
    assert world.get(lease)["spec"]["holderIdentity"]
    process.terminate()
    assert process.wait(30) == 0
    assert "holderIdentity" not in world.get(lease)["spec"]
