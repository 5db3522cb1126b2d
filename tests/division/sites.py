"""Two sites with a router between them. Each may overflow to the other.

east (node, 2 servers) ── router ── west (node, 2 servers)
                            └── client
"""

from functools import partial

import yaml

from dispatcher.lab import VIP, VIP6, Dispatcher, Echo, Lan, Session, Site, add_pod, wait_for
from dispatcher.lab.site import PORT

TOKEN = "headroom-0123456789abcdef"
API_PORT = 9443
ECHO_PORT = PORT + 1
"""On the servers, which leaves `PORT` to the sample workload."""
WEST_VIPS = ["203.0.113.10", "2001:db8:1::10"]


class Side:
    def __init__(self, name, node, client, servers, vips):
        self.name, self.node, self.client, self.servers, self.vips = (
            name,
            node,
            client,
            servers,
            vips,
        )
        self.loads = {}
        self.daemon = None

    def connect(self, version=4, **options):
        return Session(self.client, self.vips[version == 6], PORT, **options)

    def backends(self):
        return self.daemon.backends("echo")

    def await_state(self, backend, state):
        return wait_for(
            lambda: (found := self.backends()[backend])["state"] == state and found,
            f"{backend} to be {state} at {self.name}",
        )

    def await_sessions(self, **wanted):
        def is_met():
            return wanted.items() <= {n: b["sessions"] for n, b in self.backends().items()}.items()

        wait_for(is_met, f"{wanted} at {self.name}")


class TwoSites:
    """The servers are hosts, unless `pods`: other work on this machine would make pods full."""

    def __init__(self, lab, *, pods=False):
        self.site = site = Site(lab, pods=2 * pods, hosts=2 * (not pods), routed=True)
        self.router = site.router
        self.east = Side("east", site.node, site.client, site.backends, [VIP, VIP6])
        lan = Lan(lab, "west", "198.19.0.0/24", "fd00:19::/64")
        gateways = lan.plug(site.router, 1, interface="eth2")
        node = lan.add_host("west-node", 11, forwarding=True, xdp=True)
        node.ip(*(f"route add default via {each}" for each in gateways))
        site.router.route(*WEST_VIPS, via=node)
        add_server = partial(add_pod, node, subnet=2) if pods else lan.add_host
        servers = [add_server(f"west-{n}", 100 + n) for n in (1, 2)]
        self.west = Side("west", node, site.client, servers, WEST_VIPS)

        self.cert, self.key, self.token, self.tokens = (
            lab.directory / name for name in ("ca.crt", "tls.key", "token", "tokens.yaml")
        )
        lab.run(
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=sites"
            f" -addext subjectAltName=IP:{site.node.address},IP:{node.address}"
            f" -out {self.cert} -keyout {self.key}"
        )
        self.token.write_text(f"{TOKEN}\n")
        entry = {"name": "sites", "role": "headroom", "token": TOKEN}
        self.tokens.write_text(yaml.safe_dump({"tokens": [entry]}))

    def serve_echo(self):
        for server in self.east.servers + self.west.servers:
            Echo(server, ECHO_PORT)

    def start(self):
        options = f"--listen :{API_PORT} --tokens {self.tokens} --tls-cert {self.cert}"
        for side in (self.east, self.west):
            config = self.site.config(node=side.node.name)
            side.daemon = Dispatcher(side.node, config, options=f"{options} --tls-key {self.key}")
            side.daemon.start(wait=False)
        for side in (self.east, self.west):
            side.daemon.wait_until_ready()
        return self

    def serve(self, side, policy=None, *, target=ECHO_PORT, **site_keys):
        """The Service `echo`, on the side's own servers and with the other side as a site."""
        other = self.west if side is self.east else self.east
        source = {
            "urls": [f"https://{other.node.address}:{API_PORT}"],
            "tokenFile": str(self.token),
            "caFile": str(self.cert),
            "sources": other.node.addresses,
        } | site_keys
        backends = [
            self.site.backend(server, labels={"site": side.name}, load=side.loads.get(server.name))
            for server in side.servers
        ]
        remote = {"name": other.name, "addresses": other.vips, "labels": {"site": other.name}}
        backends.append(remote | {"load": {"site": source}})
        policy = {"healthCheck": {"interval": "200ms"}} | (policy or {})
        ports = [{"port": PORT, "targetPort": target}]
        service = self.site.service(vips=side.vips, ports=ports, backends=backends, policy=policy)
        side.daemon.put("/v1/services/echo", service)

    def join(self, east=None, west=None):
        self.serve(self.west, west)
        self.serve(self.east, east)
        self.east.await_state("west", "ready")
        self.west.await_state("east", "ready")
