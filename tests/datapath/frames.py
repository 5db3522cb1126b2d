"""Frames built by hand, for tests that send too many for scapy."""

import struct
from ipaddress import ip_address
from typing import NamedTuple

TCP, UDP = 6, 17
FIN, SYN, RST, ACK = 1, 2, 4, 16


def ones_sum(data):
    """Modulo 0xffff, so a sound header sums to 0."""
    return int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF


def _with_checksum(header, at, rest=b""):
    checksum = 0xFFFF - ones_sum(rest + header)
    return header[:at] + checksum.to_bytes(2) + header[at + 2 :]


class Ends(NamedTuple):
    source: str
    source_port: int
    destination: str
    port: int
    protocol: int = TCP

    @classmethod
    def of(cls, frame):
        if frame[12:14] == b"\x08\x00":
            source, destination, protocol, at = frame[26:30], frame[30:34], frame[23], 34
        else:
            source, destination, protocol, at = frame[22:38], frame[38:54], frame[20], 54
        source_port, port = struct.unpack_from("!HH", frame, at)
        source, destination = str(ip_address(source)), str(ip_address(destination))
        return cls(source, source_port, destination, port, protocol)

    def reversed(self):
        return Ends(self.destination, self.port, self.source, self.source_port, self.protocol)

    def frame(self, flags=ACK, macs=bytes(12)):
        addresses = ip_address(self.source).packed + ip_address(self.destination).packed
        if self.protocol == TCP:
            segment = struct.pack("!HHIIBBHI", self.source_port, self.port, 1, 1, 0x50, flags, 9, 0)
        else:
            segment = struct.pack("!HHHH", self.source_port, self.port, 8, 0)
        pseudo = addresses + struct.pack("!HH", self.protocol, len(segment))
        segment = _with_checksum(segment, 16 if self.protocol == TCP else 6, pseudo)
        if len(addresses) == 32:
            header = struct.pack("!HIHBB", 0x86DD, 6 << 28, len(segment), self.protocol, 64)
            return macs + header + addresses + segment
        header = struct.pack("!HHIBBH", 0x4500, 20 + len(segment), 0, 64, self.protocol, 0)
        return macs + b"\x08\x00" + _with_checksum(header + addresses, 10) + segment
