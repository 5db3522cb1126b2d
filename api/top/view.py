"""What `top` knows, and where its cursor is. It asks the daemon only for what is on screen."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from api.client import Client
from api.text import busiest
from dispatcher.model.errors import HeadroomError

_REMEMBERED = 160
ORDERS: dict[str, Callable[[Any], Any]] = {
    "listed": lambda backend: 0,
    "load": lambda backend: -max(0, busiest(backend["load"])[1]),
    "sessions": lambda backend: -backend["sessions"],
    "share": lambda backend: -backend["share"],
}


class Trend:
    def __init__(self) -> None:
        self.load: deque[float] = deque(maxlen=_REMEMBERED)
        self.sessions: deque[int] = deque(maxlen=_REMEMBERED)


@dataclass
class Cursor:
    """A place in a list that scrolls. It follows its item when the list changes."""

    names: list[str] = field(default_factory=list)
    index: int = 0
    height: int = 1
    _top: int = 0

    @property
    def name(self) -> str | None:
        return self.names[self.index] if self.names else None

    def show(self, names: list[str]) -> None:
        name, self.names = self.name, names
        self.move(names.index(name) - self.index if name in names else 0)

    def move(self, steps: int) -> None:
        self.index = max(0, min(self.index + steps, len(self.names) - 1))

    def visible(self) -> list[str]:
        self._top = max(min(self._top, self.index), self.index - self.height + 1)
        self._top = max(0, min(self._top, len(self.names) - self.height))
        return self.names[self._top : self._top + self.height]


class View:
    def __init__(self, client: Client, service: str | None) -> None:
        self._client = client
        self.node: Any = client.get("node")
        self.services: dict[str, Any] = {}
        self.backends: dict[str, Any] = {}
        self.trends: dict[tuple[str, str], Trend] = {}
        """By Service and backend. The backend "" stands for the whole Service."""
        self.service = Cursor([client.get("services", service)["name"]] if service else [])
        self.backend = Cursor()
        self.focus = self.backend if service else self.service
        self.order = "listed"
        self.filter = ""
        self.typing = False
        self.error: str | None = None
        self.drop_rate = 0.0
        self._names: list[str] = []
        self._polled = time.monotonic()

    def poll(self) -> None:
        """Read the daemon again. If it is away, keep showing what it last said."""
        try:
            self._poll_node()
            self._names = self._client.get("service-names")
            self._select()
            self.services = {name: self._fetch(name) for name in self.service.visible()}
            self.error = None
        except HeadroomError as error:
            self.error = str(error)
            return
        self._extend_trends()
        self._select()

    def press(self, key: str) -> None:
        if self.typing:
            self._type(key)
        elif steps := self._steps(key):
            self.focus.move(steps)
        elif key in ("enter", "right") or (key == "tab" and self.focus is self.service):
            self.focus = self.backend
        elif key in ("tab", "left"):
            self.focus = self.service
        elif key == "escape":
            self.focus, self.filter = self.service, ""
        elif key == "s":
            orders = list(ORDERS)
            self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        elif key == "/":
            self.typing, self.focus = True, self.service
        self._select()

    def fetch_missing(self) -> None:
        """Fill in the Services that have scrolled into sight."""
        try:
            for name in self.service.visible():
                if name not in self.services:
                    self.services[name] = self._fetch(name)
        except HeadroomError as error:
            self.error = str(error)
        self._select()

    def _type(self, key: str) -> None:
        self.typing = key not in ("enter", "escape")
        if key == "escape":
            self.filter = ""
        elif key == "backspace":
            self.filter = self.filter[:-1]
        elif len(key) == 1:
            self.filter += key

    def _steps(self, key: str) -> int:
        page, everything = self.focus.height, len(self.focus.names)
        forward = {"down": 1, "j": 1, "next": page, "end": everything, "G": everything}
        backward = {"up": 1, "k": 1, "previous": page, "home": everything, "g": everything}
        return forward.get(key, 0) - backward.get(key, 0)

    def _fetch(self, name: str) -> Any:
        return self._client.get("services", name)

    def _poll_node(self) -> None:
        node, now = self._client.get("node"), time.monotonic()
        dropped = sum(node["drops"].values()) - sum(self.node["drops"].values())
        self.drop_rate = max(0, dropped) / max(now - self._polled, 0.1)
        self.node, self._polled = node, now

    def _select(self) -> None:
        self.service.show([name for name in self._names if self.filter.lower() in name.lower()])
        service = self.services.get(self.service.name or "")
        backends = sorted(service["backends"], key=ORDERS[self.order]) if service else []
        self.backends = {backend["name"]: backend for backend in backends}
        self.backend.show(list(self.backends))

    def _extend_trends(self) -> None:
        latest = {}
        for name, service in self.services.items():
            latest[name, ""] = service
            latest |= {(name, backend["name"]): backend for backend in service["backends"]}
        self.trends = {key: self.trends.get(key) or Trend() for key in latest}
        for key, status in latest.items():
            self.trends[key].load.append(busiest(status.get("load", {}))[1])
            self.trends[key].sessions.append(status["sessions"])
