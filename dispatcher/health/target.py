"""What to probe for each backend of a Service."""

from collections.abc import Iterator
from typing import NamedTuple

from dispatcher.model.health import CheckType, HealthCheck
from dispatcher.model.plan import Member, Roster
from dispatcher.model.service import Protocol


class Target(NamedTuple):
    """Backends with equal targets share one probe."""

    type: CheckType
    host: str
    port: int
    check: HealthCheck

    @property
    def passes_in_silence(self) -> bool:
        return self.type is CheckType.UDP and self.check.expect is None

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def targets(roster: Roster) -> Iterator[tuple[Member, Target | str | None]]:
    """Each member with its target, or why it cannot have one, or None if it needs none."""
    service = roster.service
    check = service.policy.health_check
    kind = check.type or CheckType.TCP
    protocol = Protocol.UDP if kind is CheckType.UDP else Protocol.TCP
    ports = [port for port in service.ports if port.protocol is protocol]
    if check.type and not ports:
        ports = list(service.ports)
    families = {vip.version for vip in service.vips}
    # A target has its own type and port, so how a Service spelled them must not set it apart.
    shared = check.model_copy(update={"type": kind, "port": None})

    for member in roster.members:
        backend = member.backend
        address = min(backend.addresses, key=lambda each: each.version not in families)
        if backend.site and kind is not CheckType.NONE:
            # It checks its own backends, and a VIP has no port but the Service's.
            tcp = next((each.port for each in service.ports if each.protocol is Protocol.TCP), None)
            paced = HealthCheck(**check.model_dump(include={"interval", "timeout", "rise", "fall"}))
            yield member, Target(CheckType.TCP, str(address), tcp, paced) if tcp else None
            continue
        if isinstance(check.port, str):
            number = backend.ports.get(check.port)
        else:
            number = check.port or next(filter(None, map(backend.port_for, ports)), None)

        if kind is CheckType.NONE or not (number or check.type or check.port):
            yield member, None
        elif number:
            yield member, Target(kind, str(address), number, shared)
        else:
            yield member, f"has no port named {check.port or ports[0].target_port}"
