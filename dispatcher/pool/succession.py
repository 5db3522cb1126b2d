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


def by_preference(vip: Address, names: Iterable[str]) -> list[str]:
    """Rendezvous hashing, so that VIPs spread over the nodes."""
    return sorted(names, key=lambda name: hashlib.sha256(vip.packed + name.encode()).digest())


class Succession:
    """The rules for the VIPs of one subnet. `latest` is always the highest claim that is known."""

    def __init__(self, network: Network, views: Mapping[str, View]) -> None:
        self._views = views
        self._able = [
            name
            for name, view in views.items()
            if view.is_active and any(network.overlaps(each) for each in view.networks)
        ]
        self._heirs: dict[str, list[str]] = {}

    def heirs_of(self, owner: str) -> list[str]:
        """The next by name comes first, for all an owner's VIPs: so each node watches just one."""
        if owner not in self._heirs:
            by_name = sorted(self._able, key=lambda name: (name <= owner, name))
            self._heirs[owner] = self._willing_first(by_name)
        return self._heirs[owner]

    def is_held(self, vip: Address, claim: Claim) -> bool:
        owner = self._views.get(claim.owner)
        return owner is not None and not owner.is_dead and owner.claims.get(vip) == claim

    def first_choice(self, vip: Address) -> str:
        """Of all nodes, present or not."""
        return by_preference(vip, self._views)[0]

    def place_in_line(self, name: str, vip: Address, latest: Claim | None) -> int | None:
        """How many others should try to take the VIP before this node. None if it should not."""
        if name not in self._able:
            return None
        if latest is None:
            return self._willing_first(by_preference(vip, self._able)).index(name)
        if not self.is_held(vip, latest):
            return self.heirs_of(latest.owner).index(name)
        if latest.owner == name or not self._views[name].wants_vips:
            return None
        if not self._views[latest.owner].wants_vips:
            return self.heirs_of(latest.owner).index(name)
        return 0 if latest.is_provisional and self.first_choice(vip) == name else None

    def _willing_first(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: not self._views[name].wants_vips)
