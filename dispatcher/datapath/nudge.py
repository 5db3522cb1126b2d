"""Makes a silent client speak, since only its own segment can reset an aborted connection."""

import contextlib
import socket
import struct

from dispatcher.model.service import Address

_ACK = 16
_HOP_LIMIT = 64


def nudge(vip: Address, port: int, client: Address, client_port: int) -> None:
    """Send a segment that is out of window, which TCP must acknowledge (RFC 9293, 3.10.7.4)."""
    addresses = vip.packed + client.packed
    segment = bytearray(struct.pack("!HH8xBB6x", port, client_port, 5 << 4, _ACK))
    covered = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(segment)) + segment
    segment[16:18] = (-int.from_bytes(covered) % 0xFFFF).to_bytes(2)
    if vip.version == 4:  # the kernel fills in the length and the checksum
        family, header = socket.AF_INET, struct.pack("!B7xBB2x", 0x45, _HOP_LIMIT, 6)
    else:
        family, header = socket.AF_INET6, struct.pack("!B3xHBB", 0x60, len(segment), 6, _HOP_LIMIT)
    with (
        contextlib.suppress(OSError),  # no route leads to the client
        socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as sender,
    ):
        sender.sendto(header + addresses + segment, socket.MSG_DONTWAIT, (str(client), 0))
