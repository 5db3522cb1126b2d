"""Who is in this node's pool, and what the pool does without the API server."""

import json
import secrets
from functools import partial
from socket import SOCK_DGRAM

from dispatcher.lab import Dispatcher, Site, wait_for
from tests.kubernetes.world import CLASS, NODE, endpoint, owner_of

SELECTOR = "app=dispatcher"
NOT_READY = [{"type": "Ready", "status": "False"}]


def peers(source, *names):
    """The settings, once these are the peers."""
    wanted = sorted(names)
    return source.until(lambda d: [each.name for each in d.settings.pool.peers] == wanted).settings


def test_peers_are_the_pools_nodes_that_run_a_dispatcher(world):
    for number, node in enumerate([NODE, "near", "bare"], 11):
        world.node(node, f"198.18.0.{number}", pool="east")
    world.node("far", "198.18.1.11", pool="west")
    world.node("replaced", "198.18.0.12", pool="east")
    for node in NODE, "near", "far", "replaced":
        world.dispatcher(node)
    settings = peers(world.follow(peer_selector=SELECTOR), NODE, "near")
    assert [str(each.address) for each in settings.pool.peers] == ["198.18.0.11", "198.18.0.12"]


def test_a_cordon_reaches_the_settings(world):
    node = world.node(NODE, "198.18.0.11")
    source = world.follow()
    assert not source.until().settings.cordoned
    world.patch(node, spec={"unschedulable": True})
    source.until(lambda d: d.settings.cordoned)


def test_a_peer_stays_through_a_restart_but_not_for_ever(world):
    for number, node in enumerate([NODE, "near"], 11):
        world.node(node, f"198.18.0.{number}")
    pod = world.dispatcher("near")
    patient = world.follow(peer_selector=SELECTOR)
    hasty = world.follow(peer_selector=SELECTOR, peer_grace=0.3, state_dir=world.directory / "b")
    peers(patient, "near")
    peers(hasty, "near")
    world.delete(pod)
    peers(hasty)
    world.dispatcher(NODE)
    peers(patient, NODE, "near")


def test_a_starting_dispatcher_is_a_peer_unless_it_keeps_failing(world):
    world.node("near", "198.18.0.12")
    pod = world.dispatcher("near")
    container = {"name": "main", "image": "none", "imageID": "", "ready": False}
    container["state"] = {"running": {}}
    world.set_status(pod, conditions=NOT_READY, containerStatuses=[container])
    source = world.follow(peer_selector=SELECTOR)
    peers(source, "near")
    container["lastState"] = {"terminated": {"exitCode": 1}}
    world.set_status(pod, containerStatuses=[container])
    peers(source)


def test_with_the_api_server_away_the_vip_is_served_and_fails_over(world, lab):
    vip, ports = "198.18.0.200", [{"port": 7000}]
    site = Site(lab, nodes=2, pods=1, attach="tc")
    site.serve_echo()
    key, settings = lab.directory / "pool.key", lab.directory / "settings.json"
    key.write_text(secrets.token_hex())
    settings.write_text(json.dumps({"pool": {"keyFile": str(key)}}))
    world.service("echo", vips=[vip], ports=ports)
    pods = (endpoint(pod.name, pod.address, site.node_of[pod].name) for pod in site.pods)
    world.slice("echo", *pods, ports=ports)
    world.policy("echo", algorithm="Random")
    links, daemons = [], []
    for node in site.nodes:
        world.node(node.name, node.address)
        world.dispatcher(node.name)
        links.append(world.server.link(node, account="headroom-dispatcher"))
        options = [
            *("--kubernetes", "--lb-class", CLASS, "--kubeconfig", links[-1].kubeconfig),
            *("--node", node.name, "--settings", settings),
            *("--namespace", world.namespace, "--peer-selector", SELECTOR),
        ]
        daemons.append(Dispatcher(node, None, options=options))
    for daemon in [each.start(wait=False) for each in daemons]:
        daemon.wait_until_ready()
    for link in links:
        link.cut()

    sessions, owner = {}, partial(owner_of, vip, site.client, site.nodes)

    def reach_every_pod():
        session = site.connect(vip)
        assert session.who().peer == site.client.address
        sessions[session.who().name] = session
        return len(sessions) == len(site.pods)

    wait_for(lambda: all("stale" in str(each.get("/v1/node")["problems"]) for each in daemons))
    wait_for(lambda: site.client.socket(kind=SOCK_DGRAM).sendto(b"?", (vip, 9)) and owner())
    wait_for(reach_every_pod)
    dead = owner()
    site.lan.switch.ip(f"link set {site.lan.ports[dead]} down")
    wait_for(lambda: owner() not in (dead, None), "the VIP to move")
    [survivor] = (pod.name for pod in site.pods if site.node_of[pod] is not dead)
    assert sessions[survivor].who().name == survivor
