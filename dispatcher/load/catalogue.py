"""Which meters a backend needs."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from dispatcher.load.cgroup import CgroupMeter
from dispatcher.load.gpu import Hardware
from dispatcher.load.host import Host
from dispatcher.load.meter import Meter
from dispatcher.load.process import ProcessMeter
from dispatcher.model.load import LoadSpec, ReportedLoad
from dispatcher.model.plan import Delivery, Member
from dispatcher.model.policy import Target
from dispatcher.model.service import Address, Service


class Wish(NamedTuple):
    """All of a backend's configuration that bears on its readings."""

    service: str
    backend: str
    addresses: tuple[Address, ...]
    local: bool
    measured: LoadSpec | None
    reported: ReportedLoad | None
    target: Target | None

    @classmethod
    def of(cls, service: Service, member: Member) -> Self:
        backend, own = member.backend, member.backend.load
        reports = own and (own.orca or own.agent or own.prometheus)
        return cls(
            service=service.name,
            backend=backend.name,
            addresses=backend.addresses,
            local=member.delivery is Delivery.LOCAL,
            measured=own if own and (own.cgroup or own.pid or own.gpu) else None,
            reported=own if reports else service.policy.load,
            target=service.policy.target,
        )

    @property
    def who(self) -> tuple[object, ...]:
        return self.service, self.backend, self.addresses


class Catalogue:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._hardware = Hardware(host)

    def look_for_hardware(self) -> bool:
        """True if backends may now need other meters."""
        return self._hardware.look()

    def meters_for(self, wish: Wish) -> Iterator[Meter]:
        """In order of precedence: what a backend says of itself comes before what we measure."""
        if wish.reported and wish.addresses:
            yield from _reported(wish.reported, wish.addresses[0], wish.target)
        if wish.measured and wish.local:
            yield from self._measured(wish.measured)

    def _measured(self, spec: LoadSpec) -> Iterator[Meter]:
        processes: CgroupMeter | ProcessMeter | None = None
        if spec.cgroup:
            yield (processes := CgroupMeter(self._host, spec.cgroup))
        elif spec.pid:
            yield (processes := ProcessMeter(self._host, spec.pid))
        if spec.gpu:
            yield from self._hardware.named(spec.gpu)
        elif processes:
            yield from self._hardware.used_by(processes)


def _reported(spec: ReportedLoad, address: Address, target: Target | None) -> Iterator[Meter]:
    # gRPC, protobuf and aiohttp cost megabytes each, so they are imported on first use.
    if spec.orca:
        from dispatcher.load.reported.orca import OrcaHeaderMeter, OrcaStreamMeter

        yield (OrcaHeaderMeter if spec.orca.path else OrcaStreamMeter)(address, spec.orca)
    if spec.prometheus:
        from dispatcher.load.reported.prometheus import PrometheusMeter

        yield PrometheusMeter(address, spec.prometheus, target)
    if spec.agent:
        from dispatcher.load.reported.agent import AgentMeter

        yield AgentMeter(address, spec.agent)
