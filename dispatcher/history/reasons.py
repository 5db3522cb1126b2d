"""Why a backend was given a session, in words."""

import time
from collections.abc import Callable

from dispatcher.model.errors import NotFoundError
from dispatcher.model.service import Affinity
from dispatcher.model.status import BackendStatus, ServiceStatus

_CPU_SHARE = 0.01
"""A large Service's reasons are reused for longer, since they take longer to work out."""
_OLDEST_SECONDS = 2.0


class Reasons:
    def __init__(self, status_of: Callable[[str], ServiceStatus]) -> None:
        self._status_of = status_of
        self._known: dict[str, tuple[float, dict[str, str]]] = {}

    def of(self, service: str, backend: str) -> str | None:
        now = time.monotonic()
        expiry, reasons = self._known.get(service, (0, {}))
        if now >= expiry:
            began = time.thread_time()
            try:
                status = self._status_of(service)
            except NotFoundError:
                return None
            reasons = {each.name: _words(status, each) for each in status.backends}
            lifetime = min((time.thread_time() - began) / _CPU_SHARE, _OLDEST_SECONDS)
            self._known[service] = time.monotonic() + lifetime, reasons
        return reasons.get(backend)

    def forget_stale(self) -> None:
        now = time.monotonic()
        self._known = {name: each for name, each in self._known.items() if each[0] > now}


def _words(service: ServiceStatus, backend: BackendStatus) -> str:
    standing = f"share {backend.share:.0%}, sessions {backend.sessions}"
    if backend.room is not None:
        standing += f", room {backend.room:g}"
    notes = [standing, backend.reason]
    if backend.rules:
        notes.append(f"in rule {', '.join(map(str, backend.rules))}")
    if service.spec.session_affinity is Affinity.CLIENT_IP:
        notes.append("affinity keeps a known client where it was")
    return "; ".join(notes)
