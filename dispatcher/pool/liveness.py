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

CLOSE_INTERVAL = 0.02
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
    misses: int = 0
    first_missed: float = 0.0
    probed: float = 0.0
    round_trip: float = 0.0

    @property
    def is_answering(self) -> bool:
        return bool(self.is_alive) and self.misses <= _SUSPICIOUS_MISSES


class Liveness:
    def __init__(
        self, vips: Vips, address: Address, port: int, on_change: Callable[[], None]
    ) -> None:
        self._vips, self._port, self._on_change = vips, port, on_change
        self._socket = socket.socket(
            socket.AF_INET6 if address.version == 6 else socket.AF_INET, socket.SOCK_DGRAM
        )
        self._socket.setblocking(False)
        try:
            self._socket.bind((str(address), 0))
        except OSError:
            self._socket.close()
            raise
        self.pulses: dict[str, Pulse] = {}
        self._closely: Collection[str] = ()
        self._timer: asyncio.TimerHandle | None = None
        asyncio.get_running_loop().add_reader(self._socket, self._hear)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    def set_peers(self, peers: Mapping[str, Address]) -> None:
        known = {(name, pulse.address): pulse for name, pulse in self.pulses.items()}
        self.pulses = {
            name: known.get((name, address)) or Pulse(address) for name, address in peers.items()
        }
        self._schedule(0)

    def watch_closely(self, names: Collection[str]) -> None:
        """These own a VIP that would pass to us."""
        self._closely = names

    def send(self, name: str, datagram: bytes) -> None:
        with contextlib.suppress(OSError):  # no route is as good as no answer
            self._socket.sendto(datagram, (str(self.pulses[name].address), self._port))

    def _schedule(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._probe)

    def _probe(self) -> None:
        # Misses are probes that were sent, so a pause of our own is never held against a peer.
        self._hear()
        now, has_changed = time.monotonic(), False
        relaxed = max(5 * CLOSE_INTERVAL, len(self.pulses) / _PROBES_A_SECOND)
        delay = relaxed
        for name, pulse in self.pulses.items():
            if now - pulse.probed >= 0.9 * self._interval(name, relaxed):
                has_changed |= self._count_miss(pulse, now)
                self.send(name, self._vips.signal("PROBE", pulse.token))
            delay = min(delay, pulse.probed + self._interval(name, relaxed) - now)
        self._schedule(delay)
        if has_changed:
            self._on_change()

    def _interval(self, name: str, relaxed: float) -> float:
        pulse = self.pulses[name]
        is_urgent = pulse.is_alive is not False and (pulse.misses or name in self._closely)
        return CLOSE_INTERVAL if is_urgent else relaxed

    def _count_miss(self, pulse: Pulse, now: float) -> bool:
        """A probe is missed until it is answered. Whether that changes our view of the peer."""
        was = pulse.is_alive, pulse.is_answering
        patience = 2 * pulse.round_trip if pulse.is_alive else _FIRST_ANSWER_SECONDS
        if (
            pulse.misses >= _MISSES
            and now - pulse.first_missed > patience
            and pulse.is_alive is not False
        ):
            pulse.is_alive, pulse.since = False, now
        if not pulse.misses:
            pulse.first_missed = now
        pulse.misses, pulse.probed = pulse.misses + 1, now
        return was != (pulse.is_alive, pulse.is_answering)

    def _hear(self) -> None:
        now, has_changed = time.monotonic(), False
        with contextlib.suppress(OSError):
            for _ in range(4 * len(self.pulses) + 1):
                token = self._vips.token_of_echo(self._socket.recv(64))
                pulse = next((each for each in self.pulses.values() if each.token == token), None)
                if pulse and pulse.misses:
                    has_changed |= not pulse.is_answering
                    if pulse.is_alive is not False:
                        pulse.round_trip += (
                            min(now - pulse.first_missed, 1) - pulse.round_trip
                        ) / 8
                    if not pulse.is_alive:
                        pulse.is_alive, pulse.since = True, now
                    pulse.misses = 0
        if has_changed:
            self._on_change()
