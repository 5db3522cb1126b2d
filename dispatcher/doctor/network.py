"""The uplinks, and the kernel's settings that packets pass."""

import re
from collections.abc import Iterator
from contextlib import closing

from pyroute2 import GenericNetlinkSocket, NetlinkError
from pyroute2.netlink import NLM_F_REQUEST, genlmsg

from dispatcher.datapath.host import Host, Link
from dispatcher.doctor.case import Case, Finding, failure, fine, output_of, warning
from dispatcher.model.config import Attach

_DEV_GET, _XDP_ACT_BASIC = 1, 1  # linux/netdev.h
_XDP_PAGE_MTU = 3498  # a 4 KiB page, less XDP's headroom and the kernel's own tail
_MERGING = {"large-receive-offload": "lro", "rx-gro-hw": "rx-gro-hw"}
_TC_BY_CHOICE = "attach is set", "a backend's replies"
_NEARLY_FULL = 0.8


class _NetdevMessage(genlmsg):  # type: ignore[misc]
    nla_map = (("NONE", "none"), ("IFINDEX", "uint32"), ("PAD", "none"), ("XDP", "uint64"))


async def find_uplinks(case: Case) -> list[Link]:
    with closing(Host(on_neighbour=lambda _: None)) as host:
        await host.refresh()
    names = {*case.settings.interfaces, *case.settings.extra_interfaces}
    if case.node:
        names |= {each.interface for each in case.node.attachments}
    defaults = {n for route in host.routes if not route.network.prefixlen for n in route.ifindexes}
    if case.settings.interfaces or case.node:
        defaults = set()
    return [link for link in host.links.values() if link.name in names or link.ifindex in defaults]


def uplinks(case: Case) -> Iterator[Finding]:
    names = {link.name for link in case.links}
    for name in case.settings.interfaces:
        if name not in names:
            yield failure(f"no Ethernet interface is named {name}", "correct `interfaces`")
    if not names and not case.settings.interfaces:
        yield failure("no Ethernet interface has a default route", "name one in `interfaces`")
    for link in case.links:
        if link.has_carrier:
            yield fine(f"{link.name}: {_driver(link)}, MTU {link.mtu}")
        else:
            remedy = f"check its cable, and run `ip link set {link.name} up`"
            yield failure(f"{link.name} has no carrier", remedy)


def xdp(case: Case) -> Iterator[Finding]:
    attached = {each.interface: each for each in case.node.attachments} if case.node else {}
    for link in case.links:
        name, running = link.name, attached.get(link.name)
        if running and (running.mode == "xdp" or running.reason.startswith(_TC_BY_CHOICE)):
            yield fine(f"{name} runs in {running.mode}: {running.reason}")
        elif not _wants_xdp(case, link):
            yield fine(f"{name} is served in tc, as is right for it")
        elif (is_supported := _supports_xdp(link)) is False:
            yield warning(
                f"{name}'s driver, {_driver(link)}, offers no XDP, so the slower tc does it all",
                "use a card or a newer driver that has XDP, or accept that with `attach: tc`",
            )
        elif link.mtu > _XDP_PAGE_MTU:
            yield warning(
                f"{name} has an MTU of {link.mtu}, at which most drivers refuse XDP",
                f"run `ip link set {name} mtu 1500`, or accept the slower tc with `attach: tc`",
            )
        elif running:
            remedy = "remove that cause, or accept the slower tc with `attach: tc`"
            yield warning(f"{name} does not run XDP: {running.reason}", remedy)
        elif is_supported:
            yield fine(f"{name}'s driver has native XDP")
        else:
            yield fine(f"{name}: a kernel before 6.3 cannot say; `run` tries XDP, and then tc")


def offloads(case: Case) -> Iterator[Finding]:
    for link in case.links:
        listing = output_of("ethtool", "ethtool", "--show-features", link.name)
        are_on = re.findall(r"^\s*([\w-]+): on$", listing, re.MULTILINE)  # the rest are fixed
        wants_xdp = _wants_xdp(case, link)
        harmful = [flag for name, flag in _MERGING.items() if name in are_on]
        harmful = [flag for flag in harmful if wants_xdp or flag == "lro"]
        for flag in harmful:
            harm = "cannot be forwarded" if flag == "lro" else "make some drivers refuse XDP"
            yield warning(
                f"{link.name} has {flag} on, and packets that the card merges {harm}",
                f"run `ethtool -K {link.name} {flag} off`",
            )
        if wants_xdp and link.kind == "veth":
            yield warning(
                f"{link.name} is a veth, and XDP on one needs its far end to be set up for it",
                "set `attach: auto`, or there run `ethtool -K END tx off gro on`",
            )
        elif not harmful:
            yield fine(f"{link.name} has none that get in the way")


def forwarding(case: Case) -> Iterator[Finding]:
    versions = {vip.version for service in case.services for vip in service.vips} or {4}
    for version in sorted(versions):
        name = f"net.ipv{version}.conf.all.forwarding"
        if case.sysctl(name):
            yield fine(f"on for IPv{version}")
        else:
            yield warning(
                f"off for IPv{version}, so no container or VM on this node can be a backend",
                f"run `sysctl {name}=1`, and keep it in /etc/sysctl.d",
            )


def conntrack(case: Case) -> Iterator[Finding]:
    prefix = "net.netfilter.nf_conntrack"
    used, size = case.sysctl(f"{prefix}_count"), case.sysctl(f"{prefix}_max")
    flows = case.node.max_flows if case.node else case.settings.max_flows
    if not used or not size:
        yield fine("not in use, or unbounded")
    elif used > size * _NEARLY_FULL:
        yield warning(
            f"{used:,} of its {size:,} entries are used; when it is full, new sessions are dropped",
            f"run `sysctl {prefix}_max={max(2 * size, flows)}`",
        )
    elif size < flows:
        yield warning(
            f"it holds {size:,} flows, so local backends cannot reach maxFlows, {flows:,}",
            f"run `sysctl {prefix}_max={flows}`, or lower `maxFlows`",
        )
    else:
        yield fine(f"{used:,} of {size:,} entries are used")


def _wants_xdp(case: Case, link: Link) -> bool:
    attach = case.settings.attach
    return attach is Attach.XDP or (attach is Attach.AUTO and link.kind != "veth")


def _driver(link: Link) -> str:
    facts = output_of("ethtool", "ethtool", "--driver", link.name)
    return facts.splitlines()[0].removeprefix("driver: ")


def _supports_xdp(link: Link) -> bool | None:
    """None before Linux 6.3, which brought the `netdev` family."""
    with closing(GenericNetlinkSocket()) as netlink:
        try:
            netlink.bind("netdev", _NetdevMessage)
        except NetlinkError:
            return None
        request = _NetdevMessage()
        request.update(cmd=_DEV_GET, version=1, attrs=[("IFINDEX", link.ifindex)])
        [reply] = netlink.nlm_request(request, netlink.prid, NLM_F_REQUEST)
    return bool(reply.get_attr("XDP") & _XDP_ACT_BASIC)
