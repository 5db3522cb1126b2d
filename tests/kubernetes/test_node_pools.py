"""OpenYurt's NodePools, or any node label, as pools."""

import os
from pathlib import Path

import pytest
import yaml

from dispatcher.lab import wait_for
from tests.kubernetes.world import CLASS, NODE, POOL_LABEL, VIP, endpoint

POOL_SERVICES = "/apis/network.openyurt.io/v1alpha1"


@pytest.fixture
def sites(world):
    """This node and `near` are in the east; `far` is in the west."""
    world.node(NODE, "198.18.0.11", pool="east")
    world.node("near", "198.18.0.12", pool="east")
    return world.node("far", "198.18.1.11", pool="west")


def vip_on(world, node, name):
    source = world.follow(settings={"node": node}, state_dir=world.directory / node)
    [vip] = source.service(world.key(name)).vips
    return str(vip)


def test_each_pool_has_its_own_address(world, sites):
    world.address_pool("lan", "192.0.2.0/24")
    world.control()
    addresses = world.assigned(world.service("web"))
    assert [vip_on(world, node, "web") for node in (NODE, "far")] == addresses
    assert addresses == ["192.0.2.1", "192.0.2.2"]


def test_two_sites_may_use_the_same_addresses(world, sites):
    world.address_pool("east", "192.0.2.10-192.0.2.11", nodePools=["east"], interfaces=["cams"])
    world.address_pool("west", "192.0.2.10", nodePools=["west"], interfaces=["other"])
    world.control()
    assert world.assigned(world.service("web")) == [VIP]
    assert vip_on(world, NODE, "web") == vip_on(world, "far", "web") == VIP
    late = world.service("late")
    assert "node pool west: no IPv4 address is free" in world.verdict(late, "NoAddress")
    assert vip_on(world, NODE, "late") == "192.0.2.11"
    west = world.follow(settings={"node": "far"}).until()
    assert list(west.services) == [world.key("web")]
    assert west.settings.extra_interfaces == ("other",)


def test_any_node_label_can_name_the_pool(world):
    world.node(NODE, labels={"shop": "7"})
    world.address_pool("lan", VIP, nodePools=["7"])
    world.control(pool_label="shop")
    world.service("web")
    assert str(world.follow(pool_label="shop").service(world.key("web")).vips[0]) == VIP


def test_sessions_stay_inside_the_pool_and_follow_openyurts_topology(world, sites):
    world.address_pool("lan", "192.0.2.0/24")
    world.control()
    path = world.service("web")
    nodes = enumerate([NODE, "near", "far"], 1)
    on_nodes = (endpoint(node, f"10.244.{number}.5", node) for number, node in nodes)
    world.slice("web", *on_nodes, endpoint(None, "198.18.0.101", None))
    source = world.follow()
    source.backends(world.key("web"), NODE, "near", "198.18.0.101")
    world.patch(
        path, metadata={"annotations": {"openyurt.io/topologyKeys": "openyurt.io/nodepool"}}
    )
    source.backends(world.key("web"), NODE, "near")
    world.patch(sites, metadata={"labels": {POOL_LABEL: "east"}})
    source.backends(world.key("web"), NODE, "near", "far")
    same_node = {"openyurt.io/topologyKeys": "kubernetes.io/hostname"}
    world.patch(path, metadata={"annotations": same_node})
    source.backends(world.key("web"), NODE)


def pool_service_definition():
    """OpenYurt's own, if $OPENYURT is a checkout of it; otherwise its outline."""
    if checkout := os.environ.get("OPENYURT"):
        path = Path(checkout, "charts/yurt-manager/crds/network.openyurt.io_poolservices.yaml")
        return yaml.safe_load(path.read_text())["spec"]
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "group": "network.openyurt.io",
        "scope": "Namespaced",
        "names": {"kind": "PoolService", "plural": "poolservices"},
        "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
    }


def test_a_pool_service_gets_its_pools_address(world, sites):
    world.address_pool("lan", "192.0.2.0/24")
    world.control()
    selector = {"service.openyurt.io/nodepool-labelselector": "region=west"}
    service = world.service("web", annotations=selector)
    assert "PoolService" in world.verdict(service, "NoAddress")
    definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    world.put(definitions, "poolservices.network.openyurt.io", spec=pool_service_definition())
    collection = f"{POOL_SERVICES}/namespaces/{world.namespace}/poolservices"
    wait_for(lambda: world.server.http.get(collection).is_success)
    pool_service = world.put(
        collection,
        "web-west",
        {"labels": {"openyurt.io/service-name": "web", "openyurt.io/pool-name": "west"}},
        apiVersion="network.openyurt.io/v1alpha1",
        kind="PoolService",
        spec={"loadBalancerClass": CLASS},
    )
    assert world.assigned(pool_service) == [vip_on(world, "far", "web")]
    assert world.addresses(service) == [], "adding them up is yurt-manager's job"
    assert not world.follow().until().services
    world.delete(pool_service)
    world.verdict(service, "NoAddress")
