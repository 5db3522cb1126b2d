"""One module for each type of check. Each has a `probe` function."""

from collections.abc import Awaitable
from importlib import import_module
from typing import Protocol, cast

from dispatcher.health.target import Target
from dispatcher.model.health import CheckType


class ProbeError(Exception):
    """A check failed. The message is shown to operators, so it never quotes the backend."""


class Probe(Protocol):
    def __call__(self, target: Target, /) -> Awaitable[None]:
        """Return if the target is well, and raise if not. The caller enforces the timeout."""


def probe_for(kind: CheckType) -> Probe:
    """Import on first use: most nodes never need aiohttp or grpc."""
    module = "http" if kind is CheckType.HTTPS else kind.lower()
    return cast(Probe, import_module(f"{__name__}.{module}").probe)
