"""Seeded fuzzing of the parsers in XDP and tc, against a plain model of what they should do."""

import random
from collections import Counter
from ipaddress import ip_address

from tests.datapath.bench import PORT, VIPS, backend_address, client
from tests.datapath.frames import ACK, FIN, RST, SYN, TCP, UDP, Ends, ones_sum

HOP_BY_HOP, ROUTING, FRAGMENT, OPTIONS = EXTENSIONS = 0, 43, 44, 60
ICMP = {4: 1, 6: 58}
ECHO = {4: 8, 6: 128}


class MalformedError(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise MalformedError(reason)


def read_ip(packet, version):
    """The protocol, where its bytes start and end, and the fragment's offset and `more` bit."""
    require(packet[0] >> 4 == version, "bad_ip_header")
    if version == 4:
        start, fragment = packet[0] % 16 * 4, int.from_bytes(packet[6:8])
        require(start >= 20, "bad_ip_header")
        return packet[9], start, int.from_bytes(packet[2:4]), fragment % 0x2000, fragment & 0x2000
    protocol, start, offset, more, extensions = packet[6], 40, 0, 0, 0
    while protocol in EXTENSIONS:
        extensions += 1
        require(extensions <= 8, "bad_extensions")
        if offset:
            break
        header = packet[start : start + 8]
        require(len(header) == 8, "truncated")
        require(protocol != ROUTING or not header[3], "bad_extensions")
        if protocol == FRAGMENT:
            offset, more = int.from_bytes(header[2:4]) >> 3, header[3] & 1
        start += 8 if protocol == FRAGMENT else 8 * header[1] + 8
        protocol = header[0]
    return protocol, start, 40 + int.from_bytes(packet[4:6]), offset, more


def judge(packet, version):
    """What becomes of a packet for the VIP that has no flow, and where its transport starts."""
    protocol, start, end, offset, more = read_ip(packet, version)
    require(start <= end, "bad_ip_header")
    require(end <= len(packet), "truncated")
    segment = packet[start:end]
    if protocol == ICMP[version]:
        require(offset or len(segment) >= 8, "truncated")
        return "answered" if offset or segment[0] == ECHO[version] else "passed", start
    if offset and (protocol in (TCP, UDP) or (version == 6 and protocol in EXTENSIONS)):
        return "held", start
    if protocol == TCP:
        require(len(segment) >= 20, "truncated")
        require(20 <= (segment[12] >> 4) * 4 <= len(segment), "bad_transport_header")
        flags = segment[13]
        require(not flags & (FIN | RST) if flags & SYN else flags & (ACK | RST), "bad_tcp_flags")
    elif protocol == UDP:
        require(len(segment) >= 8, "truncated")
        length = int.from_bytes(segment[4:6])
        require(length >= 8 and (more or length <= len(segment)), "bad_transport_header")
        require(version == 4 or any(segment[6:8]), "bad_transport_header")
    if protocol not in (TCP, UDP) or int.from_bytes(segment[2:4]) != PORT:
        return "passed", start
    require(protocol == UDP or segment[13] & (SYN | ACK) == SYN, "no_flow")
    require(packet[8 if version == 4 else 7] > 1, "hop_limit")
    return "relayed", start


def generate(chance, version, number):
    """A sound packet with options or extensions, then a few faults."""
    source = client(number, version)
    protocol = chance.choice([TCP, UDP])
    plain = Ends(source, 5000, VIPS[version], PORT, protocol).frame(SYN)[14:]
    size = 20 if version == 4 else 40
    header, segment = bytearray(plain[:size]), bytearray(plain[size:])
    segment += chance.randbytes(chance.randrange(24))
    if protocol == UDP:
        segment[4:6] = len(segment).to_bytes(2)
    if chance.random() < 0.1:
        protocol, segment[0] = ICMP[version], ECHO[version]
    extra = chance.choice([0, 0, 0, 1, 2, 8, 9])
    if version == 4:
        header += bytes([1] * 4 * extra)
        header[0], header[9] = 0x45 + extra, protocol
        header[2:4] = (len(header) + len(segment)).to_bytes(2)
    else:
        for kind in chance.choices(EXTENSIONS, k=extra):
            length = 0 if kind == FRAGMENT else chance.randrange(2)
            segment[:0] = bytes([protocol, length]) + bytes(6 + 8 * length)
            protocol = kind
        header[4:7] = *len(segment).to_bytes(2), protocol

    packet = header + segment
    addresses = range(12, 20) if version == 4 else range(8, 40)
    places = [at for at in range(len(packet)) if at not in addresses]
    for at in chance.choices(places, k=chance.randrange(4)):
        flipped = packet[at] ^ 1 << chance.randrange(8)
        packet[at] = chance.choice([0, 1, 255, flipped, flipped, *EXTENSIONS, TCP, UDP])
    if chance.random() < 0.1:
        packet = packet[: chance.randint(size, len(packet))]
    return bytes(packet) + chance.randbytes(chance.choice([0, 0, 5]))


def assert_sums_are_kept(before, after, version, start):
    """A right checksum stays right, and a wrong one stays as wrong."""
    addresses = slice(12, 20) if version == 4 else slice(8, 40)
    assert after[addresses].endswith(ip_address(backend_address(1, version)).packed)
    if version == 4:
        assert ones_sum(before[:start]) == ones_sum(after[:start])
    if version == 4 and before[9] == UDP and not any(before[start + 6 : start + 8]):
        assert before[start + 4 :] == after[start + 4 :]
    else:
        assert len({ones_sum(each[addresses] + each[start:]) for each in (before, after)}) == 1


def test_generated_packets_meet_the_fate_that_the_model_gives(bench, attach, version):
    bench.serve()
    chance, fates = random.Random(f"{attach}{version}"), Counter()
    link = bytes(12) + (b"\x08\x00" if version == 4 else b"\x86\xdd")
    for number in range(4000):
        bench.sandbox.now += 1 / 16
        packet = generate(chance, version, number)
        verdict, frame, _ = bench.arrive(link + packet)
        try:
            fate, start = judge(packet, version)
        except MalformedError as error:
            fate = str(error)
            assert bench.drops() == {fate: 1}, packet.hex()
            assert verdict == "drop" or fate == "no_flow", packet.hex()
        else:
            assert verdict == {"passed": "pass", "held": "drop"}.get(fate, "send"), packet.hex()
            if fate == "passed":
                assert frame == link + packet
            elif fate == "relayed":
                assert_sums_are_kept(packet, frame[14:], version, start)
        fates[fate] += 1
    assert not bench.drops()
    assert len(fates) >= 9, f"the generator misses some fates: {fates}"
