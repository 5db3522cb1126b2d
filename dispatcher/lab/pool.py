"""A pool of real dispatchers, one on each node of a site."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Self

from dispatcher.lab.dispatcher import Dispatcher
from dispatcher.lab.lab import wait_for
from dispatcher.lab.site import Site

LAN_VIP, LAN_VIP6 = "198.18.0.200", "fd00:18::200"
"""On the site's own subnet, so a node must answer ARP and NDP for them."""


class Pool:
    """Nodes go by their names."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.nodes = {node.name: node for node in site.nodes}
        self.peers = {node.name: node.address for node in site.nodes}
        self.key_file = site.lab.directory / f"pool-{next(site.lab.numbers)}.key"
        self.key_file.write_text(secrets.token_urlsafe())
        self.daemons: dict[str, Dispatcher] = {}

    def config(
        self,
        name: str,
        *services: Mapping[str, Any],
        pool: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        peers = [{"name": peer, "address": address} for peer, address in self.peers.items()]
        pool = {"keyFile": str(self.key_file), "peers": peers, **(pool or {})}
        return self.site.config(*services, node=name, pool=pool, **settings)

    def start(self, *services: Mapping[str, Any], **settings: Any) -> Self:
        for name, node in self.nodes.items():
            config = self.config(name, *services, **settings)
            self.daemons[name] = Dispatcher(node, config, env=self.env(name)).start(wait=False)
        for daemon in self.daemons.values():
            daemon.wait_until_ready()
        self.wait_until_whole()
        return self

    def env(self, name: str) -> dict[str, str]:
        """What to add to a daemon's environment."""
        return {}

    def states(self, name: str) -> dict[str, str]:
        """What one node thinks of each of the others."""
        peers = self.daemons[name].get("/v1/peers")
        return {each["name"]: each["state"] for each in peers if each["name"] != name}

    def wait_until_whole(self) -> None:
        for name in self.daemons:

            def hears_all(name: str = name) -> bool:
                return set(self.states(name).values()) <= {"alive"}

            wait_for(hears_all, f"{name} to hear every peer")

    def owners(self, vip: str = LAN_VIP, among: Iterable[str] | None = None) -> list[str]:
        names = self.daemons if among is None else among
        return [name for name in names if vip in self.daemons[name].get("/v1/node")["vips"]]

    def owner(self, vip: str = LAN_VIP, among: Iterable[str] | None = None) -> str:
        """Waits until there is just one."""

        def the_only() -> str | None:
            owners = self.owners(vip, among)
            return owners[0] if len(owners) == 1 else None

        return wait_for(the_only, f"one owner of {vip}")

    def home_of(self, backend: str) -> str | None:
        """The node that a pod lives behind."""
        homes = {pod.name: node.name for pod, node in self.site.node_of.items()}
        return homes.get(backend)

    def cut(self, name: str) -> None:
        """Pull a node's cable."""
        self._set_port(name, "down")

    def mend(self, name: str) -> None:
        self._set_port(name, "up")

    def _set_port(self, name: str, state: str) -> None:
        lan = self.site.lan
        lan.switch.ip(f"link set {lan.ports[self.nodes[name]]} {state}")
