"""Other programs that want the same hooks, packets or addresses."""

import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from dispatcher.datapath import hooks
from dispatcher.datapath.host import Link
from dispatcher.doctor.case import Case, Finding, failure, fine, iproute2, warning

_ANNOUNCERS = {"keepalived": "Keepalived", "kube-vip": "kube-vip", "speaker": "MetalLB"}
_NETWORK_NAMESPACE = "/proc/{}/ns/net"


def rivals(case: Case) -> Iterator[Finding]:
    found = [*(each for link in case.links for each in _on_link(link)), *_announcers()]
    yield from found or [fine("no other program is in the way")]


def _on_link(link: Link) -> Iterator[Finding]:
    name = link.name
    if (program := hooks.xdp_program(link.ifindex)) and not hooks.is_ours(program):
        yield warning(
            f"{name} has another XDP program, {program.name} (id {program.id}), so tc does it all",
            f"if nothing needs it, run `ip link set {name} xdp off`",
        )
    if any(each["kind"] == "ingress" for each in iproute2("tc", "qdisc", "show", "dev", name)):
        yield failure(
            f"{name} has an ingress qdisc, which leaves no hook for replies",
            f"run `tc qdisc del dev {name} ingress`, and put its filters on a clsact qdisc",
        )
        return
    for side, number in {"ingress": hooks.INGRESS, "egress": hooks.EGRESS}.items():
        ours = hooks.tc_filter(link.ifindex, number)
        filters = {
            (f["pref"], f["kind"]) for f in iproute2("tc", "filter", "show", "dev", name, side)
        }
        for priority, kind in sorted(filters):
            if priority < (ours[0] if ours else 2):
                yield warning(
                    f"{name} has a {kind} filter at {side} that may take packets before Headroom",
                    "add it again with a `pref` above 8, or see that it passes the VIPs' packets",
                )


def _announcers() -> Iterator[Finding]:
    names = set()
    for process in psutil.process_iter(["name"]):
        with suppress(OSError):  # it has ended
            if process.info["name"] in _ANNOUNCERS and _is_beside_us(process.pid):
                names.add(_ANNOUNCERS[process.info["name"]])
    for name in sorted(names):
        yield warning(
            f"{name} is running, and may announce the same VIPs",
            "give it other addresses than Headroom's, or stop it",
        )


def _is_beside_us(pid: int) -> bool:
    ours, theirs = (_NETWORK_NAMESPACE.format(each) for each in ("thread-self", pid))
    return os.path.samefile(ours, theirs)  # noqa: PTH121
