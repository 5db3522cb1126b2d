"""Whether Services can be served together: no shared port on a VIP, and within a node's limits."""

from bisect import bisect_right, insort
from collections import defaultdict

from dispatcher.model.errors import ConflictError, NoRoomError
from dispatcher.model.service import Address, Protocol, Service

MAX_SERVICES = 4096
MAX_BACKENDS = 32_000


class Claims:
    """The Services admitted so far. A change costs the same however many others there are."""

    def __init__(self) -> None:
        self._services: dict[str, Service] = {}
        self._backends = 0
        # Disjoint (first port, last port, Service), in order.
        self._spans: dict[tuple[Address, Protocol], list[tuple[int, int, str]]] = defaultdict(list)

    def add(self, service: Service) -> None:
        """Admit `service` in place of any of its name; or raise, and change nothing."""
        former = self.remove(service.name)
        try:
            self._check(service)
        except (ConflictError, NoRoomError):
            if former:
                self._insert(former)
            raise
        self._insert(service)

    def remove(self, name: str) -> Service | None:
        service = self._services.pop(name, None)
        if service:
            self._backends -= len(service.backends)
            for vip in service.vips:
                for port in service.ports:
                    spans = self._spans[vip, port.protocol]
                    spans.remove((port.port, port.last, name))
                    if not spans:
                        del self._spans[vip, port.protocol]
        return service

    def _check(self, service: Service) -> None:
        if len(self._services) >= MAX_SERVICES:
            raise NoRoomError(f"a node serves at most {MAX_SERVICES:,} Services")
        if self._backends + len(service.backends) > MAX_BACKENDS:
            raise NoRoomError(f"a node serves at most {MAX_BACKENDS:,} backends in all")
        for vip in service.vips:
            for port in service.ports:
                spans = self._spans.get((vip, port.protocol), [])
                if before := bisect_right(spans, port.last, key=lambda span: span[0]):
                    first, last, owner = spans[before - 1]
                    if last >= port.port:
                        raise ConflictError(
                            f"{port.protocol} port {max(first, port.port)} of {vip}"
                            f" already belongs to Service {owner}"
                        )

    def _insert(self, service: Service) -> None:
        self._services[service.name] = service
        self._backends += len(service.backends)
        for vip in service.vips:
            for port in service.ports:
                insort(self._spans[vip, port.protocol], (port.port, port.last, service.name))
