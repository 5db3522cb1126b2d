"""One datagram. Port-unreachable fails; silence fails only if a reply is expected."""

import asyncio
import socket

from dispatcher.health.probes import ProbeError
from dispatcher.health.target import Target

_MAX_REPLY = 4096


async def probe(target: Target) -> None:
    check = target.check
    family = socket.AF_INET6 if ":" in target.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
        # A connected socket hears of ICMP errors, and from no one but the backend.
        sock.connect((target.host, target.port))
        sock.send((check.send or "").encode())
        reply = await asyncio.get_running_loop().sock_recv(sock, _MAX_REPLY)
        if (check.expect or "").encode() not in reply:
            raise ProbeError("the reply lacks the expected text")
