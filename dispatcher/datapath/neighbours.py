"""The ARP and NDP messages that the daemon sends. A link that is down swallows them."""

import contextlib
import functools
import socket
import struct
from ipaddress import IPv6Address

from dispatcher.model.service import Address

_ARP = 0x0806
_SOLICITATION, _ADVERTISEMENT = 135, 136
_SOURCE_MAC, _TARGET_MAC = 1, 2
_OVERRIDE = 0x20
_ICMP6_FILTER = 1  # linux/icmpv6.h
_SOLICITED_NODES = IPv6Address("ff02::1:ff00:0")


def ask(interface: str, mac: bytes, source: Address, target: Address) -> None:
    """Ask everyone on the link. The kernel hears the answer, and corrects its own entry."""
    if target.version == 6:
        group = _SOLICITED_NODES + (int(target) & 0xFFFFFF)
        _send_discovery(interface, str(group), _SOLICITATION, 0, target, _SOURCE_MAC, mac)
    else:
        _send_arp(interface, mac, source, target)


def announce(interface: str, mac: bytes, vip: Address) -> None:
    """RFC 5227, 2.3, and RFC 4861, 7.2.6."""
    if vip.version == 6:
        _send_discovery(interface, "ff02::1", _ADVERTISEMENT, _OVERRIDE, vip, _TARGET_MAC, mac)
    else:
        _send_arp(interface, mac, vip, vip)


def _send_arp(interface: str, mac: bytes, source: Address, target: Address) -> None:
    request = struct.pack("!HHBBH6s4s6x4s", 1, 0x0800, 6, 4, 1, mac, source.packed, target.packed)
    with contextlib.suppress(OSError):
        _frame_socket().sendto(request, socket.MSG_DONTWAIT, (interface, _ARP, 0, 0, b"\xff" * 6))


def _send_discovery(
    interface: str, group: str, kind: int, flags: int, target: Address, option: int, mac: bytes
) -> None:
    message = struct.pack("!B3xB3x16sBB6s", kind, flags, target.packed, option, 1, mac)
    with contextlib.suppress(OSError):
        destination = group, 0, 0, socket.if_nametoindex(interface)
        _discovery_socket().sendto(message, socket.MSG_DONTWAIT, destination)


@functools.cache
def _frame_socket() -> socket.socket:
    """Kept open: closing a packet socket blocks for an RCU grace period, some tens of ms."""
    return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)


@functools.cache
def _discovery_socket() -> socket.socket:
    sender = socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6)
    sender.setsockopt(socket.IPPROTO_ICMPV6, _ICMP6_FILTER, b"\xff" * 32)  # it receives nothing
    sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
    sender.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, 0)
    return sender
