"""The standard site.

client ──┬── node (eth0) ── pods: local delivery
         └── hosts: full NAT
"""

from collections.abc import Iterable, Mapping
from typing import Any

from dispatcher.lab.dispatcher import Dispatcher
from dispatcher.lab.echo import Echo, Session
from dispatcher.lab.host import Host
from dispatcher.lab.lab import Lab
from dispatcher.lab.network import Lan, add_pod

VIP = "192.0.2.10"
VIP6 = "2001:db8::10"
_VIP_RANGES = "192.0.2.0/24", "2001:db8::/64"
PORT = 7000


class Site:
    """A LAN, 198.18.0.0/24, with nodes from .11 and hosts from .101.

    Each node has `pods` pods. The VIPs' whole ranges are routed to the first node. The client is
    at .2, or with `routed` at 198.51.100.2, on the LAN `outside`, behind `router`.
    """

    def __init__(
        self,
        lab: Lab,
        *,
        pods: int = 2,
        hosts: int = 0,
        nodes: int = 1,
        attach: str = "xdp",
        routed: bool = False,
        mtu: int = 1500,
    ) -> None:
        self.lab = lab
        self.attach = attach
        self.lan = Lan(lab, mtu=mtu)
        self.nodes = [
            self.lan.add_host(f"node-{n}", 10 + n, forwarding=True, xdp=attach == "xdp")
            for n in range(1, nodes + 1)
        ]
        self.node = self.nodes[0]
        self.pods: list[Host] = []
        self.node_of: dict[Host, Host] = {}
        for subnet, node in enumerate(self.nodes, 1):
            for n in range(1, pods + 1):
                pod = add_pod(node, f"pod-{len(self.pods) + 1}", 10 + n, subnet=subnet, mtu=mtu)
                self.pods.append(pod)
                self.node_of[pod] = node
        self.hosts = [self.lan.add_host(f"host-{n}", 100 + n) for n in range(1, hosts + 1)]
        self.backends = self.pods + self.hosts
        if routed:
            self.gateway = self.router = self.lan.add_host("router", 1, forwarding=True)
            self.outside = Lan(lab, "outside", "198.51.100.0/24", "fd00:100::/64", mtu=mtu)
            router_addresses = self.outside.plug(self.router, 1, interface="eth1")
            self.client = self.outside.add_host("client", 2)
            self.client.ip(*(f"route add default via {each}" for each in router_addresses))
        else:
            self.gateway = self.client = self.lan.add_host("client", 2)
        self.gateway.route(*_VIP_RANGES, via=self.node)
        for host in self.nodes + self.hosts:
            host.route_default(via=self.gateway)

    def serve_echo(self, *ports: int) -> dict[str, Echo]:
        """Start an echo server on every backend."""
        return {host.name: Echo(host, *ports or [PORT]) for host in self.backends}

    def connect(self, address: str = VIP, port: int = PORT, **options: Any) -> Session:
        return Session(self.client, address, port, **options)

    def service(
        self,
        name: str = "echo",
        *,
        port: int = PORT,
        backends: Iterable[Host | Mapping[str, Any]] | None = None,
        **keys: Any,
    ) -> dict[str, Any]:
        """A Service on both VIPs, TCP and UDP, for every backend. `keys` replace its own."""
        return {
            "name": name,
            "vips": [VIP, VIP6],
            "ports": [{"port": port, "protocol": protocol} for protocol in ("TCP", "UDP")],
            "backends": [
                self.backend(each) if isinstance(each, Host) else dict(each)
                for each in (self.backends if backends is None else backends)
            ],
            **keys,
        }

    def backend(self, host: Host, **keys: Any) -> dict[str, Any]:
        home = (
            {"node": self.node_of[host].name} if len(self.nodes) > 1 and host in self.pods else {}
        )
        return {"name": host.name, "addresses": host.addresses, **home, **keys}

    def config(self, *services: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
        return {
            "node": self.node.name,
            "interfaces": ["eth0"],
            "attach": self.attach,
            "services": list(services),
            **settings,
        }

    def start(self, *services: Mapping[str, Any], **settings: Any) -> Dispatcher:
        """Run Headroom on the first node, and wait until it is ready."""
        return Dispatcher(self.node, self.config(*services, **settings)).start()
