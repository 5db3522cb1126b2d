"""Packet in; verdict and packet out. scapy builds both, so every checksum is compared."""

import itertools

import pytest
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, IPOption_RR, fragment
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6PacketTooBig,
    ICMPv6TimeExceeded,
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    PadN,
)
from scapy.layers.l2 import ARP, Dot1Q, Ether

from tests.datapath import frames
from tests.datapath.bench import CLIENTS, NODE, PORT, TARGET_PORT, VIPS, backend_address
from tests.datapath.frames import Ends, ones_sum

ETHER = Ether(src="02:00:00:00:00:01", dst="00:00:00:00:00:00")
V4, V6 = IP(src=CLIENTS[4], dst=VIPS[4]), IPv6(src=CLIENTS[6], dst=VIPS[6])
SYN, DATAGRAM = TCP(sport=5000, dport=PORT, flags="S"), UDP(sport=5000, dport=PORT) / b"hello"
ROUTERS = {4: "203.0.113.1", 6: "fd00:203::1"}


def changed(layer, **fields):
    layer = layer.copy()
    for name, value in fields.items():
        setattr(layer, name, value)
    return layer


def ip(source, destination, hops=0):
    if ":" in source:
        return IPv6(src=source, dst=destination, hlim=64 - hops)
    return IP(src=source, dst=destination, ttl=64 - hops)


def build(ends, hops=0, data=b"hello", **fields):
    layer = UDP if ends.protocol == frames.UDP else TCP
    fields = {"flags": "A", **fields} if layer is TCP else fields
    transport = layer(sport=ends.source_port, dport=ends.port, **fields)
    return ip(ends.source, ends.destination, hops) / transport / data


def wire(packet):
    return bytes(ETHER / packet)


def hops_of(delivery):
    """The stack counts the hop to a local backend."""
    return int(delivery == "nat")


def assert_relayed(outcome, delivery, expected):
    assert outcome.verdict == ("send" if delivery == "nat" else "pass")
    assert outcome.frame[14:].hex(" ") == bytes(expected).hex(" ")


V4_OPTIONS = changed(V4, options=[IPOption_NOP(), IPOption_RR(routers=["0.0.0.0"])])
V6_EXTENSIONS = V6 / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt(options=[PadN(optdata=bytes(20))])
HEADERS = {
    "v4": V4,
    "v4 with DSCP and DF": changed(V4, tos=0xB9, flags="DF", id=0xFFFF),
    "v4 options": V4_OPTIONS,
    "v4 longest options": changed(V4, options=[IPOption_NOP()] * 40),
    "v6": V6,
    "v6 with class and label": changed(V6, tc=0xB9, fl=0xFFFFF),
    "v6 extensions": V6_EXTENSIONS,
    "v6 spent routing header": V6 / IPv6ExtHdrRouting(),
    "v6 atomic fragment": V6 / IPv6ExtHdrFragment(id=7),
}
PAYLOADS = {
    "SYN": SYN,
    "SYN with options and data": changed(SYN, flags="SEC", options=[("MSS", 1460)]) / b"odd",
    "datagram": DATAGRAM,
    "empty datagram": UDP(sport=5000, dport=PORT),
}


@pytest.mark.parametrize("header", HEADERS)
def test_a_first_packet_changes_only_in_its_ends(bench, attach, delivery, header):
    bench.serve(delivery=delivery)
    for payload in PAYLOADS.values():
        packet = HEADERS[header] / payload
        outcome = bench.arrive(wire(packet))
        packet.dst, packet.dport = backend_address(1, packet.version), TARGET_PORT
        if delivery == "nat":
            packet.src, packet.sport = NODE[packet.version], Ether(outcome.frame).sport
            setattr(packet, "ttl" if packet.version == 4 else "hlim", 63)
        assert_relayed(outcome, delivery, packet)


def test_an_open_flow_is_translated_both_ways(bench, attach, delivery, version, udp):
    bench.serve(delivery=delivery)
    flow, hops = bench.flow(CLIENTS[version], udp=udp).open(), hops_of(delivery)
    for data in (b"", b"\xff" * 1439):
        request = bench.arrive(wire(build(flow.ends, data=data)))
        assert_relayed(request, delivery, build(flow.seen, hops, data))
        reply = bench.from_backend(wire(build(flow.seen.reversed(), data=data)))
        assert_relayed(reply, delivery, build(flow.ends.reversed(), hops, data))
        if delivery == "nat":
            assert request.hook == reply.hook == attach
            assert request.frame[:6].hex() == "020000000099"
            assert reply.frame[:12].hex(" ", 6) == "020000000001 020000000011"


def test_ethernet_padding_is_not_payload(bench, attach):
    bench.serve()
    flow = bench.flow(udp=True).open()
    outcome = bench.arrive(wire(build(flow.ends)) + b"\xaa" * 13)
    assert outcome.frame[14:].startswith(bytes(build(flow.seen, 1)))


def test_a_datagram_with_no_checksum_gets_none(bench, attach, delivery):
    bench.serve(delivery=delivery)
    flow, hops = bench.flow(udp=True).open(), hops_of(delivery)
    request = bench.arrive(wire(build(flow.ends, chksum=0)))
    assert_relayed(request, delivery, build(flow.seen, hops, chksum=0))
    reply = bench.from_backend(wire(build(flow.seen.reversed(), chksum=0)))
    assert_relayed(reply, delivery, build(flow.ends.reversed(), hops, chksum=0))


def test_a_checksum_that_computes_to_zero_is_sent_as_ones(bench, attach, delivery, version):
    bench.serve(delivery=delivery)
    flow = bench.flow(CLIENTS[version], udp=True).open()
    for relay, before, after in (
        (bench.arrive, flow.ends, flow.seen),
        (bench.from_backend, flow.seen.reversed(), flow.ends.reversed()),
    ):
        cancelling = bytes(build(after, data=bytes(2)))[-4:-2]
        outcome = relay(wire(build(before, data=cancelling)))
        assert_relayed(
            outcome, delivery, build(after, hops_of(delivery), cancelling, chksum=0xFFFF)
        )


@pytest.mark.parametrize("target", [None, 100, 60000])
def test_a_port_range_keeps_its_offsets(bench, attach, delivery, target):
    ports = [{"port": 4999, "endPort": 6001, "protocol": "UDP", "targetPort": target}]
    bench.serve(delivery=delivery, ports=ports)
    for port in (4999, 5000, 5119, 5120, 6000, 6001):
        flow = bench.flow(udp=True, port=port).open()
        assert flow.seen.port == (target or 4999) + port - 4999
    for port in (4998, 6002):
        frame = bench.flow(udp=True, port=port).ends.frame()
        assert bench.arrive(frame)[:2] == ("pass", frame)


NOT_OURS = {
    "ARP": ARP(psrc=CLIENTS[4], pdst="198.18.0.11", hwsrc=ETHER.src),
    "another address": changed(V4, dst="192.0.2.11") / SYN,
    "an address that ends like the VIP": changed(V4, dst="10.9.2.10") / SYN,
    "a v6 address that ends like the VIP": changed(V6, dst="2001:db9::10") / SYN,
    "a v6 address that ends in the v4 VIP": changed(V6, dst="64:ff9b::192.0.2.10") / SYN,
    "another protocol": changed(V4, proto=47) / bytes(24),
    "malformed, for another address": changed(V4, dst="10.9.2.10") / changed(SYN, dataofs=2),
    "a fragment for another address": changed(V4, dst="10.9.2.10", frag=9, proto=17) / bytes(8),
    "a ping for the node": changed(V4, dst=NODE[4]) / ICMP(),
    "a backend's own call to the node": ip(backend_address(1, 4), NODE[4]) / SYN,
    "straight to a backend": changed(V6, dst=backend_address(1, 6)) / changed(SYN, dport=8080),
    "an error about another flow": ip(ROUTERS[4], NODE[4]) / ICMP(type=3) / V4 / DATAGRAM,
    "a second VLAN tag": Dot1Q(vlan=5) / Dot1Q(vlan=6) / V4 / SYN,
}


@pytest.mark.parametrize("case", NOT_OURS)
def test_other_traffic_passes_untouched(bench, delivery, case):
    bench.serve(delivery=delivery)
    frame = wire(NOT_OURS[case])
    assert bench.arrive(frame)[:2] == bench.leave(frame)[:2] == ("pass", frame)
    assert not bench.drops()


NINE_EXTENSIONS = V6.copy()
for _ in range(9):
    NINE_EXTENSIONS /= IPv6ExtHdrDestOpt()
MALFORMED = {
    "version 5": (changed(V4, version=5) / SYN, "bad_ip_header"),
    "version 4 in a v6 frame": (changed(V6, version=4) / SYN, "bad_ip_header"),
    "short IHL": (changed(V4, ihl=4) / SYN, "bad_ip_header"),
    "shorter than its header": (changed(V4, len=19) / SYN, "bad_ip_header"),
    "a mapped VIP": (changed(V6, dst=f"::ffff:{VIPS[4]}") / SYN, "bad_ip_header"),
    "a mapped client": (changed(V6, src=f"::ffff:{CLIENTS[4]}") / SYN, "bad_ip_header"),
    "longer than its frame": (changed(V4, len=41) / SYN, "truncated"),
    "v6 longer than its frame": (changed(V6, plen=21) / SYN, "truncated"),
    "half a TCP header": (changed(V4, proto=6) / bytes(SYN)[:12], "truncated"),
    "half a UDP header": (changed(V6, nh=17) / bytes(4), "truncated"),
    "half an extension": (changed(V6, nh=60) / bytes(4), "truncated"),
    "half a ping": (changed(V4, proto=1) / b"\x08\x00", "truncated"),
    "a tiny first fragment": (changed(V4, flags="MF", proto=6) / bytes(8), "truncated"),
    "nine extensions": (NINE_EXTENSIONS / SYN, "bad_extensions"),
    "a source route": (V6 / IPv6ExtHdrRouting(addresses=[NODE[6]]) / SYN, "bad_extensions"),
    "short data offset": (V4 / changed(SYN, dataofs=4), "bad_transport_header"),
    "long data offset": (V6 / changed(SYN, dataofs=6), "bad_transport_header"),
    "short UDP length": (V4 / changed(DATAGRAM, len=7), "bad_transport_header"),
    "long UDP length": (V4 / changed(DATAGRAM, len=14), "bad_transport_header"),
    "v6 with no checksum": (V6 / changed(DATAGRAM, chksum=0), "bad_transport_header"),
    **{f"flags {f!r}": (V4 / changed(SYN, flags=f), "bad_tcp_flags") for f in ("", "SF", "FPU")},
    **{
        f"from {source}": (ip(source, VIPS[6 if ":" in source else 4]) / DATAGRAM, "bad_source")
        for source in ("0.0.0.0", "127.0.0.1", "224.0.0.1", "::1", "ff02::1", *VIPS.values())
    },
    "a reset with no flow": (V4 / changed(SYN, flags="R"), "no_flow"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_bad_packet_is_dropped_and_counted(bench, attach, case):
    bench.serve()
    packet, reason = MALFORMED[case]
    assert bench.arrive(wire(packet)).verdict == "drop"
    assert bench.drops() == {reason: 1}
    assert not bench.totals.flows


def test_the_last_hop_is_not_relayed(bench, attach):
    bench.serve()
    flow = bench.flow().open()
    assert bench.arrive(wire(build(flow.ends, hops=63))).verdict == "drop"
    assert bench.drops() == {"hop_limit": 1}


def our_header(version):
    header = ip(VIPS[version], CLIENTS[version])
    return changed(header, flags="DF", id=0) if version == 4 else header


def assert_answered(outcome, expected):
    assert outcome.verdict == "send"
    assert Ether(outcome.frame).dst == ETHER.src
    assert outcome.frame[14:].hex(" ") == bytes(expected).hex(" ")


def assert_error(outcome, error, about):
    quote = outcome.frame[14 + len(our_header(about.version)) + 8 :]
    assert_answered(outcome, our_header(about.version) / error / quote)
    through_ports = len(about) - len(about.getlayer(UDP) or about.getlayer(TCP)) + 4
    assert quote[:through_ports] == bytes(about)[:through_ports]


@pytest.mark.parametrize("header", HEADERS)
class TestRefusals:
    def test_a_syn_gets_a_reset(self, bench, attach, header):
        bench.serve(backends=0)
        packet = HEADERS[header] / changed(SYN, seq=2**32 - 2, options=[("MSS", 536)]) / b"abc"
        reset = TCP(sport=PORT, dport=5000, flags="RA", ack=2, window=0)
        assert_answered(bench.arrive(wire(packet)), our_header(packet.version) / reset)
        assert bench.drops() == {"no_backend": 1}

    def test_a_segment_with_no_flow_gets_a_reset(self, bench, attach, header):
        bench.serve()
        packet = HEADERS[header] / changed(SYN, flags="A", ack=77) / bytes(1000)
        reset = TCP(sport=PORT, dport=5000, flags="R", seq=77, window=0)
        assert_answered(bench.arrive(wire(packet)), our_header(packet.version) / reset)
        assert bench.drops() == {"no_flow": 1}

    def test_a_datagram_gets_port_unreachable(self, bench, attach, header):
        bench.serve(backends=0)
        for size in (0, 1001):
            packet = HEADERS[header] / DATAGRAM / bytes(size)
            error = ICMP(type=3, code=3) if packet.version == 4 else ICMPv6DestUnreach(code=4)
            assert_error(bench.arrive(wire(packet)), error, packet)


def too_big(version, mtu):
    return ICMP(type=3, code=4, nexthopmtu=mtu) if version == 4 else ICMPv6PacketTooBig(mtu=mtu)


def test_a_packet_past_the_next_hops_mtu_gets_an_error(bench, attach, version, udp):
    bench.serve()
    flow = bench.flow(CLIENTS[version], udp=udp).open()
    room = 1500 - len(build(flow.ends, data=b""))
    fitting = bench.arrive(wire(build(flow.ends, data=bytes(room))))
    assert_relayed(fitting, "nat", build(flow.seen, 1, bytes(room)))
    packet = build(flow.ends, data=bytes(room + 1))
    if version == 4:
        packet.flags = "DF"
    assert_error(bench.arrive(wire(packet)), too_big(version, 1500), packet)
    assert bench.drops() == {"too_big": 1}


def test_the_vip_answers_ping(bench, attach):
    bench.serve(backends=0)
    for header, request, reply in (
        (V4, ICMP(type=8, id=3, seq=4), ICMP(type=0, id=3, seq=4)),
        (V6, ICMPv6EchoRequest(id=3, seq=4), ICMPv6EchoReply(id=3, seq=4)),
    ):
        outcome = bench.arrive(wire(ip(header.src, header.dst, hops=9) / request / b"odd"))
        assert_answered(outcome, ip(header.dst, header.src) / reply / b"odd")


ERRORS = {
    4: [too_big(4, 1280), ICMP(type=3, code=1), ICMP(type=11)],
    6: [too_big(6, 1280), ICMPv6DestUnreach(code=3), ICMPv6TimeExceeded()],
}


@pytest.mark.parametrize("quoted", [8, 100], ids=["short quote", "whole quote"])
class TestErrors:
    def error(self, sender, error, ends, quoted, hops=0):
        packet = build(ends)
        quote = bytes(packet)[: len(packet) - len(packet.payload) + quoted]
        return ip(sender, ends.source, hops) / error / quote

    def test_an_error_about_a_reply_reaches_the_backend(
        self, bench, delivery, version, udp, quoted
    ):
        bench.serve(delivery=delivery)
        flow = bench.flow(CLIENTS[version], udp=udp).open()
        for sender, error in itertools.product([ROUTERS, CLIENTS], ERRORS[version]):
            packet = self.error(sender[version], error, flow.ends.reversed(), quoted)
            shown = (NODE if delivery == "nat" else sender)[version]
            expected = self.error(shown, error, flow.seen.reversed(), quoted, hops_of(delivery))
            assert_relayed(bench.arrive(wire(packet)), delivery, expected)
        assert flow.works()

    def test_an_error_about_a_request_reaches_the_client(
        self, bench, delivery, version, udp, quoted
    ):
        bench.serve(delivery=delivery)
        flow = bench.flow(CLIENTS[version], udp=udp).open()
        senders = ROUTERS[version], flow.seen.destination
        for sender, error in itertools.product(senders, ERRORS[version]):
            packet = self.error(sender, error, flow.seen, quoted)
            expected = self.error(VIPS[version], error, flow.ends, quoted, hops_of(delivery))
            assert_relayed(bench.from_backend(wire(packet)), delivery, expected)
        assert flow.works()


def test_an_error_about_no_flow_opens_none(bench, version):
    bench.serve()
    reply = build(bench.flow(CLIENTS[version], udp=True).ends.reversed())
    packet = ip(ROUTERS[version], VIPS[version]) / too_big(version, 1280) / reply
    assert bench.arrive(wire(packet)).verdict == "drop"
    assert bench.drops() == {"no_flow": 1}


def test_fragments_of_two_clients_with_one_id_stay_apart(bench, attach):
    bench.serve()
    datagrams = [
        fragment(changed(V4, src=source, id=7) / DATAGRAM / bytes([number] * 100), 48)
        for number, source in enumerate(["198.51.100.1", "198.51.100.2"])
    ]
    arrived = {}
    for piece in itertools.chain(*zip(*datagrams, strict=True)):
        frame = bench.arrive(wire(piece)).frame
        assert ones_sum(frame[14:34]) == 0
        arrived.setdefault(frame[18:20], []).append(frame)
    assert len(arrived) == 2
    for number, pieces in enumerate(arrived.values()):
        whole = build(Ends.of(pieces[0]), data=b"hello" + bytes([number] * 100))
        assert b"".join(piece[34:] for piece in pieces) == bytes(whole.payload)
