"""Lays what was written over REST on top of a source's Services."""

from collections.abc import Mapping

from dispatcher.model.service import Override, Service
from dispatcher.sources.rest import RestStore


class Merger:
    """An unchanged Service stays the same object, so that finding the changes is nearly free."""

    def __init__(self, rest: RestStore) -> None:
        self._rest = rest
        self._results: dict[str, tuple[Service, dict[str, Override], Service]] = {}

    def merge(self, services: Mapping[str, Service]) -> dict[str, Service]:
        """The source's come first, so that they win any clash."""
        merged = {**services, **{n: s for n, s in self._rest.services.items() if n not in services}}
        overridden = {service for service, _ in self._rest.overrides} & merged.keys()
        self._results = {name: self._results[name] for name in overridden & self._results.keys()}
        return merged | {name: self.override(merged[name]) for name in overridden}

    def as_written(self, merged: Service) -> Service:
        """Without its overrides."""
        known = self._results.get(merged.name)
        return known[0] if known and known[2] is merged else merged

    def overrides_of(self, service: str) -> dict[str, Override]:
        return {key[1]: each for key, each in self._rest.overrides.items() if key[0] == service}

    def override(self, service: Service) -> Service:
        overrides = self.overrides_of(service.name)
        if not overrides:
            return service
        known = self._results.get(service.name)
        if not known or known[0] is not service or known[1] != overrides:
            known = self._results[service.name] = service, overrides, _apply(service, overrides)
        return known[2]


def _apply(service: Service, overrides: Mapping[str, Override]) -> Service:
    backends = tuple(
        backend.model_copy(update=override.model_dump(exclude={"deadline"}, exclude_none=True))
        if (override := overrides.get(backend.name))
        else backend
        for backend in service.backends
    )
    return service.model_copy(update={"backends": backends})
