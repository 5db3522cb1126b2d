"""What every request passes first: who is calling, whether they may, and how often."""

import base64
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from api.tokens import Caller, Role, Tokens

log = logging.getLogger(__name__)

RATE = 1000
"""Requests a second, for each token and for the socket."""
BURST = 2000
PROBES = ("/healthz", "/readyz")
_REPORT_EVERY = 10.0
_REASONS = {
    HTTPStatus.UNAUTHORIZED: "expected a valid token in `Authorization: Bearer TOKEN`",
    HTTPStatus.FORBIDDEN: "this token's role does not allow that",
    HTTPStatus.TOO_MANY_REQUESTS: f"more than {RATE:,} requests a second",
}

Identify = Callable[[Scope], Caller | None]


def root(scope: Scope) -> Caller:
    """The socket's file mode has done the checking."""
    return Caller("the socket", Role.ADMIN)


def anyone(scope: Scope) -> Caller:
    return Caller("a scraper", Role.READ_ONLY)


def bearer(tokens: Tokens) -> Identify:
    def identify(scope: Scope) -> Caller | None:
        scheme, _, credentials = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return tokens.identify(credentials.strip().encode())
        # A browser sends the token as a password. It does so unasked, so that only ever reads.
        if scheme.lower() == "basic" and scope["method"] == "GET":
            try:
                return tokens.identify(base64.b64decode(credentials).partition(b":")[2])
            except ValueError:
                return None
        return None

    return identify


class Refusals:
    """Counts what the gates turn away, and logs it at a pace that a flood cannot raise."""

    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(_REASONS, 0))
        self._quiet_until: dict[HTTPStatus, float] = defaultdict(float)

    def note(self, status: HTTPStatus, who: str) -> None:
        self.counts[status] += 1
        if (now := time.monotonic()) >= self._quiet_until[status]:
            self._quiet_until[status] = now + _REPORT_EVERY
            log.warning("refused %s: %s (%d so far)", who, _REASONS[status], self.counts[status])


class Gate:
    def __init__(self, app: ASGIApp, identify: Identify, refusals: Refusals) -> None:
        self._app = app
        self._identify = identify
        self._refusals = refusals
        # When each caller's requests would end, had they come at the steady rate.
        self._paid_until: dict[str, float] = defaultdict(float)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = self._identify(scope)
        origin = scope["client"][0].removeprefix("::ffff:") if scope["client"] else "unknown"
        who = f"{caller.name if caller else 'a stranger'} ({origin})"
        if status := self._objection(caller, scope["method"], scope["path"]):
            self._refusals.note(status, who)
            await _refusal(status, scope["path"])(scope, receive, send)
        else:
            scope.setdefault("state", {}).update(who=who, is_root=self._identify is root)
            await self._app(scope, receive, send)

    def _objection(self, caller: Caller | None, method: str, path: str) -> HTTPStatus | None:
        if caller is None:
            return HTTPStatus.UNAUTHORIZED
        if not caller.may(method, path):
            return HTTPStatus.FORBIDDEN
        # A flood must not fail the probes, or the kubelet would restart a sound daemon.
        if path not in PROBES:
            now = time.monotonic()
            paid_until = max(self._paid_until[caller.name], now) + 1 / RATE
            if paid_until > now + BURST / RATE:
                return HTTPStatus.TOO_MANY_REQUESTS
            self._paid_until[caller.name] = paid_until
        return None


def _refusal(status: HTTPStatus, path: str) -> JSONResponse:
    headers = {}
    if status is HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = f'{"Basic" if path == "/" else "Bearer"} realm="Headroom"'
    elif status is HTTPStatus.TOO_MANY_REQUESTS:
        headers["Retry-After"] = "1"
    return JSONResponse({"detail": _REASONS[status]}, status, headers)
