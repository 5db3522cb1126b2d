"""The balancer that every Linux host has, to compare Headroom with."""

from collections.abc import Sequence

from dispatcher.lab.host import Host
from dispatcher.lab.site import VIP


def balance_with_nftables(node: Host, backends: Sequence[Host], *, masquerade: bool) -> None:
    """DNAT each of the VIP's flows to a backend picked at random, as kube-proxy does."""
    choices = ", ".join(f"{index}: {host.address}" for index, host in enumerate(backends))
    rules = f"""
        table ip balancer {{
            chain arriving {{
                type nat hook prerouting priority dstnat
                ip daddr {VIP} dnat to numgen random mod {len(backends)} map {{ {choices} }}
            }}
            chain leaving {{
                type nat hook postrouting priority srcnat
                {"ct status dnat masquerade" if masquerade else ""}
            }}
        }}
    """
    node.run("nft -f -", input=rules)
