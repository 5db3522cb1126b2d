"""`headroom run --kubernetes`, from the API server to the packets."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher.lab import Dispatcher, Site, wait_for
from tests.kubernetes.world import CLASS, VIP, endpoint

PORTS = [{"port": 7000}]


@pytest.fixture
def site(lab):
    site = Site(lab, pods=2, hosts=1)
    site.servers = site.serve_echo()
    return site


@pytest.fixture
def link(world, site):
    return world.server.link(site.node, account="headroom-dispatcher")


@pytest.fixture
def dispatcher(world, site, link):
    world.service("echo", vips=[VIP], ports=PORTS)
    world.slice("echo", *(on_node(pod) for pod in site.pods), ports=PORTS)
    world.policy("echo", algorithm="Random")  # However busy the machine is.
    options = ["--kubernetes", "--lb-class", CLASS, "--kubeconfig", link.kubeconfig]
    return Dispatcher(site.node, None, options=[*options, "--node", "edge-a"]).start()


def on_node(pod, **conditions):
    return endpoint(pod.name, pod.address, **conditions)


def states(world, dispatcher):
    return {name: each["state"] for name, each in dispatcher.backends(world.key("echo")).items()}


def test_streams_outlast_termination_and_the_last_pods_take_new_ones(world, site, dispatcher):
    first, second = site.pods
    streams = [site.connect() for _ in range(30)]
    before = [each.who() for each in streams]
    assert {(each.name, each.peer) for each in before} == {
        (pod.name, site.client.address) for pod in site.pods
    }
    leaving = on_node(first, ready=False, serving=True, terminating=True)
    world.slice("echo", leaving, on_node(second), ports=PORTS)
    wait_for(lambda: states(world, dispatcher)[first.name] == "draining")
    assert {site.connect().who().name for _ in range(8)} == {second.name}
    stopped = on_node(second, ready=False, serving=False, terminating=True)
    world.slice("echo", leaving, stopped, ports=PORTS)
    wait_for(lambda: states(world, dispatcher)[first.name] != "draining")
    assert {site.connect().who().name for _ in range(8)} == {first.name}
    assert [each.who() for each in streams] == before


def test_offline_our_probes_find_dead_pods_also_after_a_reboot(world, site, link, dispatcher):
    wait_for((dispatcher.state_dir / "kubernetes/node.json").exists)
    link.cut()
    site.servers["pod-1"].close()
    wait_for(lambda: states(world, dispatcher)["pod-1"] == "down")
    assert "stale since" in dispatcher.get("/v1/node")["problems"]["kubernetes"]

    dispatcher.kill()
    dispatcher.cli("detach")
    shutil.rmtree(dispatcher.pin_dir, ignore_errors=True)
    dispatcher.start()
    assert {site.connect().who().name for _ in range(8)} == {"pod-2"}


def test_routes_are_looked_up_while_both_apis_are_busy(world, site, dispatcher):
    """Each new backend on a node with no dispatcher needs netlink calls, and gets full NAT."""
    [host] = site.hosts
    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(dispatcher.get, "/v1/services") for _ in range(200)]
        for number in range(30):
            world.slice("echo", endpoint("new", f"198.18.0.{200 + number}", "bare"), ports=PORTS)
        world.slice("echo", endpoint(host.name, host.address, "bare"), ports=PORTS)
        assert all(each.result() for each in readers)
    wait_for(lambda: states(world, dispatcher) in ({host.name: "ready"}, {host.name: "full"}))
    assert site.connect().who()[:2] == (host.name, site.node.address)
    assert "Traceback" not in dispatcher.log
