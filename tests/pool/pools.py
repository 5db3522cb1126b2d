"""Three real nodes on one LAN, with VIPs on its subnet."""

import contextlib
import time

from dispatcher.lab import Dispatcher, Site, wait_for

VIP, VIP6 = "198.18.0.200", "fd00:18::200"


class Pool:
    def __init__(self, lab, *, nodes=3, pods=1, hosts=0, attach="xdp", **site):
        self.site = Site(lab, nodes=nodes, pods=pods, hosts=hosts, attach=attach, **site)
        self.servers = self.site.serve_echo()
        self.key_file = lab.directory / f"pool-{next(lab.numbers)}.key"
        self.key_file.write_text("a-key-that-is-long-enough\n")
        self.nodes = {node.name: node for node in self.site.nodes}
        self.daemons = {}

    def config(self, name, *services, pool=None, **settings):
        peers = [{"name": node.name, "address": node.address} for node in self.site.nodes]
        return self.site.config(
            *services or [self.service()],
            node=name,
            maxFlows=4096,
            pool={"keyFile": str(self.key_file), "peers": peers, **(pool or {})},
            **settings,
        )

    def service(self, name="echo", **keys):
        return self.site.service(name, **{"vips": [VIP, VIP6], **keys})

    def start(self, *services, **settings):
        for name, node in self.nodes.items():
            self.daemons[name] = Dispatcher(node, self.config(name, *services, **settings))
            self.daemons[name].start(wait=False)
        for daemon in self.daemons.values():
            daemon.wait_until_ready()
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        def is_whole():
            views = [daemon.get("/v1/peers") for daemon in self.daemons.values()]
            return all(each["state"] in ("self", "alive") for view in views for each in view)

        wait_for(is_whole, "every node to hear every other")
        time.sleep(0.3)  # for provisional claims to reach their first choice

    def owners(self, vip, among=None):
        return [
            name
            for name in among or self.daemons
            if vip in self.daemons[name].get("/v1/node")["vips"]
        ]

    def owner(self, vip=VIP, among=None):
        [name] = wait_for(
            lambda: len(o := self.owners(vip, among)) == 1 and o, f"one owner of {vip}"
        )
        return name

    def home_of(self, session):
        """The name of the node that the session's backend lives behind."""
        backend = session.who().name
        return next(node.name for pod, node in self.site.node_of.items() if pod.name == backend)

    def plug(self, name, state):
        lan = self.site.lan
        lan.switch.ip(f"link set {lan.ports[self.nodes[name]]} {state}")


def ask(session, seconds=20):
    """Who serves a session, allowing for datagrams that are lost while a VIP moves."""
    deadline = time.monotonic() + seconds
    if session.socket.type.name == "SOCK_DGRAM":
        session.socket.settimeout(0.2)
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return session.who()
    return session.who()
