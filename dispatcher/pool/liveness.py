"""Whether each peer is there. Its datapath answers, so its daemon's troubles do not count."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from dispatcher.model.service import Address
from dispatcher.pool.kernel import Vips

_CLOSE_INTERVAL, _RELAXED_INTERVAL = 0.02, 0.1
_MISSES = 5  # at 1% loss each way, one false alarm in two months
_SUSPICIOUS_MISSES = 2
_PROBES_A_SECOND = 50  # shared by the peers that are not watched closely
_FIRST_ANSWER_SECONDS = 1.0


@dataclass(slots=True)
class Pulse:
    address: Address
    token: int = field(default_factory=lambda: secrets.randbits(64))
    """Only a host that sees our probes can answer them."""
    is_alive: bool | None = None
    """None until we can tell."""
    since: float = 0.0
    has_answered: bool = False
    misses: int = 0
    """A probe is missed until it is answered."""
    first_missed: float = 0.0
    probed: float = 0.0
    round_trip: float = 0.0

    @property
    def is_answering(self) -> bool:
        return bool(self.is_alive) and self.misses <= _SUSPICIOUS_MISSES

    def note_probe(self, now: float) -> None:
        """Misses are probes that were sent, so a pause of our own is never held against a peer."""
        patience = 2 * self.round_trip if self.is_alive else _FIRST_ANSWER_SECONDS
        is_overdue = self.misses >= _MISSES and now - self.first_missed > patience
        if is_overdue and self.is_alive is not False:
            self.is_alive, self.since = False, now
        if not self.misses:
            self.first_missed = now
        self.misses, self.probed = self.misses + 1, now

    def note_echo(self, now: float) -> None:
        if not self.is_alive:
            self.is_alive, self.since, self.has_answered = True, now, True
        elif self.misses:
            self.round_trip += (min(now - self.first_missed, 1) - self.round_trip) / 8
        self.misses = 0


class Liveness:
    def __init__(self, vips: Vips, on_change: Callable[[], None]) -> None:
        self._vips, self._on_change = vips, on_change
        self.pulses: dict[str, Pulse] = {}
        self._by_token: dict[int | None, Pulse] = {}
        self._closely: Collection[str] = ()
        self._socket: socket.socket | None = None

    def open(self, address: Address, port: int) -> None:
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        self._socket, self._port = socket.socket(family, socket.SOCK_DGRAM), port
        self._timer = asyncio.get_running_loop().call_soon(self._probe)
        self._socket.setblocking(False)
        self._socket.bind((str(address), 0))
        asyncio.get_running_loop().add_reader(self._socket, self._hear)

    def close(self) -> None:
        if self._socket:
            self._timer.cancel()
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket = None

    def set_peers(self, peers: Mapping[str, Address]) -> None:
        known = {(name, pulse.address): pulse for name, pulse in self.pulses.items()}
        self.pulses = {
            name: known.get((name, address)) or Pulse(address) for name, address in peers.items()
        }
        self._by_token = {pulse.token: pulse for pulse in self.pulses.values()}

    def watch_closely(self, names: Collection[str]) -> None:
        """These own a VIP that would pass to us."""
        self._closely = names

    def send(self, name: str, datagram: bytes) -> None:
        if self._socket and name in self.pulses:
            with contextlib.suppress(OSError):  # no route is as good as no answer
                self._socket.sendto(datagram, (str(self.pulses[name].address), self._port))

    def _probe(self) -> None:
        self._hear()
        now, has_changed = time.monotonic(), False
        delay = _RELAXED_INTERVAL
        for name, pulse in self.pulses.items():
            if now - pulse.probed >= 0.9 * self._interval(name):  # so that probes share a wake-up
                before = pulse.is_alive, pulse.is_answering
                pulse.note_probe(now)
                has_changed |= before != (pulse.is_alive, pulse.is_answering)
                self.send(name, self._vips.signal("PROBE", pulse.token))
            delay = min(delay, pulse.probed + self._interval(name) - now)
        self._timer = asyncio.get_running_loop().call_later(delay, self._probe)
        if has_changed:
            self._on_change()

    def _interval(self, name: str) -> float:
        pulse = self.pulses[name]
        if pulse.is_alive is not False and (pulse.misses or name in self._closely):
            return _CLOSE_INTERVAL
        return max(_RELAXED_INTERVAL, len(self.pulses) / _PROBES_A_SECOND)

    def _hear(self) -> None:
        assert self._socket
        now, has_changed = time.monotonic(), False
        with contextlib.suppress(OSError):  # there is no more to read
            for _ in range(_MISSES * len(self.pulses) + 1):
                if pulse := self._by_token.get(self._vips.token_of_echo(self._socket.recv(64))):
                    has_changed |= not pulse.is_answering
                    pulse.note_echo(now)
        if has_changed:
            self._on_change()
