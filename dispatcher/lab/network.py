"""Links between hosts: LANs, and pods behind a node."""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from dispatcher.lab.host import Host
from dispatcher.lab.lab import Lab


def add_veth(near: Host, near_name: str, far: Host, far_name: str, *, mtu: int = 1500) -> None:
    """Join two hosts with a veth pair, and leave it down."""
    # The kernel may take a second to notice the carrier when both ends have one index.
    near_index, far_index = next(near.lab.numbers), next(near.lab.numbers)
    near.ip(
        f"link add name {near_name} index {near_index} mtu {mtu} type veth "
        f"peer name {far_name} index {far_index} mtu {mtu} netns {far.namespace}"
    )


class Lan:
    """A dual-stack segment: a bridge in a namespace of its own, `switch`."""

    def __init__(
        self,
        lab: Lab,
        name: str = "lan",
        subnet: str = "198.18.0.0/24",
        subnet6: str = "fd00:18::/64",
        *,
        mtu: int = 1500,
    ) -> None:
        self.lab = lab
        self.subnet = IPv4Network(subnet)
        self.subnet6 = IPv6Network(subnet6)
        self.mtu = mtu
        self.ports: dict[Host, str] = {}
        """The name, in `switch`, of each host's port."""
        self.switch = Host(lab, name)
        self.switch.sysctl("net.ipv6.conf.default.disable_ipv6", 1)
        # Where br_netfilter is loaded, it would inspect and slow what a switch should only pass.
        for setting in Path("/proc/sys/net/bridge").glob("bridge-nf-call-*"):
            self.switch.sysctl(f"net.bridge.{setting.name}", 0)
        self.switch.ip("link add br0 up type bridge mcast_snooping 0")

    def add_host(
        self, name: str, number: int, *, forwarding: bool = False, xdp: bool = False
    ) -> Host:
        """A new host, plugged in by `eth0`."""
        host = Host(self.lab, name, forwarding=forwarding)
        self.plug(host, number, xdp=xdp)
        return host

    def plug(
        self, host: Host, number: int, *, interface: str = "eth0", xdp: bool = False
    ) -> tuple[str, str]:
        """Give `host` a link with the segment's `number`th addresses, and return them.

        With `xdp` the link behaves like a wire, as native XDP needs; otherwise it keeps a
        veth's default offloads.
        """
        port = self.ports[host] = f"port{number}"
        address, address6 = str(self.subnet[number]), str(self.subnet6[number])
        add_veth(host, interface, self.switch, port, mtu=self.mtu)
        if xdp:
            # Checksums must be finished, and a veth takes XDP_TX frames only with GRO on.
            host.run(f"ethtool -K {interface} tx off")
            self.switch.run(f"ethtool -K {port} tx off gro on")
        self.switch.ip(f"link set {port} master br0 up")
        host.ip(
            f"link set {interface} up",
            f"address add {address}/{self.subnet.prefixlen} dev {interface}",
            f"address add {address6}/{self.subnet6.prefixlen} dev {interface} nodad",
        )
        if not hasattr(host, "address"):
            host.address, host.address6 = address, address6
        return address, address6


def add_pod(node: Host, name: str, number: int, *, subnet: int = 1, mtu: int = 1500) -> Host:
    """A host at 10.244.`subnet`.`number`, routed through `node`'s interface `veth<number>`."""
    pod = Host(node.lab, name)
    link = f"veth{number}"
    prefixes = f"10.244.{subnet}.", f"fd00:244:{subnet}::"
    pod.address, pod.address6 = (f"{prefix}{number}" for prefix in prefixes)
    add_veth(node, link, pod, "eth0", mtu=mtu)
    for host, interface, own, other in (node, link, 1, number), (pod, "eth0", number, 1):
        host.ip(
            f"link set {interface} up",
            f"address add {prefixes[0]}{own} dev {interface}",
            f"address add {prefixes[1]}{own} dev {interface} nodad",
            *(f"route add {prefix}{other} dev {interface}" for prefix in prefixes),
        )
    pod.ip(*(f"route add default via {prefix}1 dev eth0" for prefix in prefixes))
    return pod
