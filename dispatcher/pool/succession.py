"""Who should own a VIP. Every node works it out alike, from what it knows of the others."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dispatcher.model.pool import Claim
from dispatcher.model.service import Address, Network


@dataclass(frozen=True, slots=True)
class View:
    """One node, this one included."""

    is_dead: bool
    is_active: bool
    """Its daemon is running, so it can take a VIP."""
    wants_vips: bool
    networks: tuple[Network, ...]
    claims: Mapping[Address, Claim]


def first_choice(vip: Address, names: Iterable[str]) -> list[str]:
    """Rendezvous hashing, so that VIPs spread over the nodes."""
    return sorted(names, key=lambda name: hashlib.sha256(vip.packed + name.encode()).digest())


def heirs(vip: Address, latest: Claim | None, views: Mapping[str, View]) -> list[str]:
    """Those who could take the VIP, in order.

    After an owner comes the next by name, for all its VIPs: so each node watches just one closely.
    """
    able = [
        name
        for name, view in views.items()
        if view.is_active and not view.is_dead and any(vip in each for each in view.networks)
    ]
    if latest is None:
        able = first_choice(vip, able)
    else:
        able.sort(key=lambda name: (name <= latest.owner, name))
    return sorted(able, key=lambda name: not views[name].wants_vips)


def is_held(vip: Address, claim: Claim, views: Mapping[str, View]) -> bool:
    owner = views.get(claim.owner)
    return owner is not None and not owner.is_dead and owner.claims.get(vip) == claim


def place_in_line(
    name: str, vip: Address, latest: Claim | None, views: Mapping[str, View]
) -> int | None:
    """How many others should try to take the VIP before this node does. None if it should not."""
    line = heirs(vip, latest, views)
    if name not in line:
        return None
    if latest is None or not is_held(vip, latest, views):
        return line.index(name)
    if latest.owner == name or not views[name].wants_vips:
        return None
    if not views[latest.owner].wants_vips:
        return line.index(name)
    return 0 if latest.is_provisional and first_choice(vip, views)[0] == name else None
