"""Half a handshake: SYN, SYN-ACK, reset.

The server's `accept` never returns, so it has nothing to log, and neither end is left in TIME_WAIT.
This is the default check and runs by the thousand, so it uses no task and no transport.
"""

import asyncio
import errno
import os
import socket
import struct

from dispatcher.health.target import Target

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def probe(target: Target) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    outcome = loop.create_future()
    family = socket.AF_INET6 if ":" in target.host else socket.AF_INET
    sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    # Linux now holds back the handshake's last ACK for 200 ms, in the hope of data to send with it.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def conclude(code: int) -> None:
        if outcome.done():
            return
        if code:
            outcome.set_exception(OSError(code, os.strerror(code)))
        else:
            outcome.set_result(None)

    def release(_: object) -> None:
        loop.remove_writer(sock.fileno())
        sock.close()

    code = sock.connect_ex((target.host, target.port))
    if code == errno.EINPROGRESS:
        # A backend on this node has answered already, and asking is cheaper than waiting.
        code = sock.connect_ex((target.host, target.port))
    if code == errno.EALREADY:
        outcome.add_done_callback(release)
        loop.add_writer(
            sock.fileno(), lambda: conclude(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        )
    else:
        sock.close()
        conclude(code)
    return outcome
