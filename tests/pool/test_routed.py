"""A routed site: real BIRD and ECMP, peers on IPv6, and one node behind the router."""

import re
from pathlib import Path

import pytest

from dispatcher.lab import VIP, VIP6, Echo, Lan, Site, add_pod, wait_for
from tests.pool.pools import Rig, is_udp, losing_nothing

VIPS = VIP, VIP6
DOCS = Path(__file__).parents[2] / "docs/pool.md"
ROUTER = """
router id 198.18.0.1;
protocol device {}
protocol kernel { merge paths; ipv4 { export all; }; }
protocol kernel { merge paths; ipv6 { export all; }; }
# BFD goes at the slower end's pace. At the nodes' own, a pause of this machine drops every route.
protocol bfd { interface "*" { interval 1 s; multiplier 5; }; }
template bgp nodes { local as 65000; bfd; passive; error wait time 1, 4; }
"""


class Routed(Rig):
    def __init__(self, lab):
        site = Site(lab, nodes=2, pods=1, routed=True)
        rack = Lan(lab, "rack", "198.19.0.0/24", "fd00:19::/64")
        gateways = rack.plug(site.router, 1, interface="eth2")
        far = rack.add_host("node-3", 13, forwarding=True, xdp=True)
        far.ip(*(f"route add default via {each}" for each in gateways))
        pod = add_pod(far, "pod-3", 11, subnet=3)
        site.nodes, site.node_of[pod] = [*site.nodes, far], far
        site.pods = site.backends = [*site.pods, pod]
        super().__init__(lab, site=site)
        self.vips = list(VIPS)
        self.peers = {name: node.address6 for name, node in self.nodes.items()}
        self.start_bird()

    def config(self, name, *services, **settings):
        return super().config(name, *services, **{"routeTable": 72, **settings})

    def start_bird(self):
        """The nodes' configuration is the one in the docs."""
        router, [recipe] = (
            self.site.router,
            re.findall(r"```bird\n(.*?)```", DOCS.read_text(), re.S),
        )
        router.ip("route del 192.0.2.0/24", "route del 2001:db8::/64")
        configs = {router: ROUTER}
        for version in (4, 6):
            router.sysctl(f"net.ipv{version}.fib_multipath_hash_policy", 1)
        for node in self.nodes.values():
            config = recipe.replace("id 198.18.0.11", f"id {node.address}")
            rack = node.address.split(".")[1]
            configs[node] = config.replace("198.18.", f"198.{rack}.").replace(":18:", f":{rack}:")
            for address, family in zip(node.addresses, ("ipv4", "ipv6"), strict=True):
                channel = f"{family} {{ import all; export none; }};"
                neighbour = f"neighbor {address} as 65001; {channel}"
                configs[router] += f"protocol bgp from nodes {{ {neighbour} }}\n"
        for host, config in configs.items():
            path = host.lab.directory / f"{host.name}.bird"
            path.write_text(config)
            host.spawn(f"bird -f -c {path} -s {path}.socket")

    def wait_for_paths(self, names):
        def paths():
            shown = self.site.router.run("ip -4 route").stdout
            shown += self.site.router.run(f"ip -6 route show {VIP6}").stdout
            return set(re.findall(r"via (\S+)", shown))

        wanted = {address for name in names for address in self.nodes[name].addresses}
        wait_for(lambda: paths() == wanted, f"the router to go by {names}")

    def routes(self, name):
        shown = self.nodes[name].run("ip route show table all proto 72").stdout
        return set(re.findall(r"blackhole (\S+)", shown))


@pytest.fixture(scope="module")
def started(module_lab):
    return Routed(module_lab).start()


@pytest.fixture
def pool(started):
    started.wait_for_backends()
    started.wait_for_paths(started.nodes)
    return started


def test_peers_across_a_router_are_reached_by_tunnel(pool):
    peers = pool.daemons["node-1"].get("/v1/peers")
    assert [each["handoff"] for each in peers] == [None, "mac", "tunnel"]
    for session, answer in pool.open_everywhere(VIPS).items():
        assert answer.peer in pool.site.client.addresses
        if not is_udp(session):  # full-size segments, which must shrink
            assert session.echo(b"x" * 50_000) == b"x" * 50_000


def test_sessions_outlive_ecmps_moves(pool):
    sessions = pool.open_everywhere(VIPS)
    with losing_nothing(sessions):
        for name in pool.nodes:
            with pool.drained(name):
                pool.wait_for_paths(pool.others(name))
                pool.assert_alive({s: a for s, a in sessions.items() if not is_udp(s)})
    pool.assert_alive(sessions)


def test_sessions_outlive_a_node(pool):
    sessions = pool.open_everywhere(VIPS)
    with pool.unplugged("node-1"):
        pool.wait_for_paths(["node-2", "node-3"])
        pool.assert_alive(sessions, but_on=["node-1"])


def test_a_vip_is_exported_only_while_some_node_has_a_healthy_backend(pool):
    first, *rest = pool.site.pods
    for pod in rest:
        pool.servers[pod.name].close()
    wait_for(lambda: pool.daemons["node-2"].backends("echo")["pod-2"]["state"] == "down")
    assert pool.routes("node-2") == set(VIPS)

    pool.servers[first.name].close()
    pool.wait_for_paths([])
    for pod in pool.site.pods:
        Echo(pod, 7000)


def test_routes_are_mended_outlive_the_daemon_and_go_with_detach(pool):
    daemon = pool.daemons["node-2"]
    daemon.host.ip("route flush table 72")
    wait_for(lambda: pool.routes("node-2") == set(VIPS))
    daemon.stop()
    assert pool.routes("node-2") == set(VIPS)
    daemon.cli("detach")
    assert not pool.routes("node-2")
