"""Checks whether a host is fit for Headroom. It only reads, and needs no daemon."""

import asyncio
from collections.abc import Iterator
from subprocess import SubprocessError

from dispatcher.doctor import gpus, network, peers, rivals, system
from dispatcher.doctor.case import Case, Finding, warning
from dispatcher.model.errors import HeadroomError

__all__ = ["CHECKS", "Case", "Finding", "examine"]

CHECKS = {
    "kernel": system.kernel,
    "options": system.options,
    "bcc": system.bcc,
    "bpffs": system.bpffs,
    "disk": system.disk,
    "uplinks": network.uplinks,
    "xdp": network.xdp,
    "offloads": network.offloads,
    "forwarding": network.forwarding,
    "conntrack": network.conntrack,
    "rivals": rivals.rivals,
    "gpus": gpus.gpus,
    "peers": peers.peers,
    "daemon": system.daemon,
}


def examine(case: Case) -> Iterator[tuple[str, Finding]]:
    """Each finding, with its check's name. A check that breaks stops no other."""
    case.links = asyncio.run(network.find_uplinks(case))
    for name, check in CHECKS.items():
        try:
            for finding in check(case):
                yield name, finding
        except (OSError, SubprocessError, HeadroomError) as error:
            yield (
                name,
                warning(f"could not be checked: {error}", "remove that cause, and run this again"),
            )
