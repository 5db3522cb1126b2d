"""Real sockets through a real daemon, in both attach modes."""

import json
import random
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6

from dispatcher.lab import Echo, Session
from tests.datapath import frames
from tests.datapath.rig import UNCHECKED, VIPS, address_of, mac_of, wire_of

DATA = random.Random(0).randbytes(2_000_000)


def test_the_asked_mode_is_in_use(rig):
    assert [each["mode"] for each in rig.status()["attachments"]] == [rig.attach]


def test_only_a_local_backend_sees_the_client(rig, delivery):
    for session in rig.serve(rig.of_kind(delivery)).open_every_kind():
        if delivery == "local":
            assert session.first[1:3] == session.socket.getsockname()[:2]
        else:
            assert session.first.peer in rig.node.addresses


def test_data_arrives_intact(rig, delivery):
    """In tc the uplink is a veth with its default offloads, so bulk data comes aggregated."""
    for session in rig.serve(rig.of_kind(delivery)).open_every_kind():
        is_stream = session.socket.type == socket.SOCK_STREAM
        for size in (1, 1400, 5000, len(DATA) if is_stream else 60_000):
            assert session.echo(DATA[:size]) == DATA[:size]
    assert not rig.status()["drops"]["too_big"]


def test_a_batch_of_datagrams_arrives_as_its_parts(rig, delivery, version):
    session = rig.serve(rig.of_kind(delivery)).open(version, udp=True)
    session.socket.setsockopt(socket.SOL_UDP, 103, 1000)  # UDP_SEGMENT
    session.socket.send(DATA[:20_000])
    parts = {session.socket.recv(2000) for _ in range(20)}
    assert parts == {DATA[at : at + 1000] for at in range(0, 20_000, 1000)}


def test_ip_options_and_extension_headers(rig, delivery):
    for session in rig.serve(rig.of_kind(delivery)).open_every_kind():
        if session.socket.family == socket.AF_INET:
            session.socket.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, bytes([1] * 8))
        else:
            for kind in (socket.IPV6_HOPOPTS, socket.IPV6_DSTOPTS):
                session.socket.setsockopt(socket.IPPROTO_IPV6, kind, b"\0\0\1\4\0\0\0\0")
        for size in (100, 20_000):
            assert session.echo(DATA[:size]) == DATA[:size]


def test_a_priority_tag_is_no_obstacle(rig, delivery, version):
    session = (served := rig.serve(rig.of_kind(delivery))).open(version, udp=True)
    ends = frames.Ends(*session.socket.getsockname()[:2], VIPS[version], served.port, frames.UDP)
    header = IP if version == 4 else IPv6
    packet = header(src=ends.source, dst=ends.destination) / UDP(sport=ends[1], dport=ends.port)
    link = mac_of(rig.node) + mac_of(rig.router) + b"\x81\x00\xa0\x00" + ends.frame()[12:14]
    wire_of(rig.router).send(link + bytes(packet / b"tagged"))
    assert session.socket.recv(100) == b"tagged"


def test_a_port_range_with_a_target(rig, delivery, udp):
    [backend, _] = rig.of_kind(delivery)
    echo = Echo(backend, 21000, 21999)
    ports = [{"port": 5000, "endPort": 5999, "targetPort": 21000}]
    ports[0]["protocol"] = "UDP" if udp else "TCP"
    rig.serve([backend], echo=False, ports=ports)
    for vip in VIPS.values():
        assert [rig.connect(vip, n, udp=udp).who().port for n in (5000, 5999)] == [21000, 21999]
    echo.close()


def send_in_pieces(host, source, destination, data, order):
    transport = UDP(sport=source[1], dport=destination[1]) / data
    number = int.from_bytes(data[:2])
    if ":" in source[0]:
        header = IPv6(src=source[0], dst=destination[0]) / IPv6ExtHdrFragment(id=number)
        family, pieces = socket.AF_INET6, fragment6(header / transport, 1280)
    else:
        header = IP(src=source[0], dst=destination[0], id=number)
        family, pieces = socket.AF_INET, fragment(header / transport, 1200)
    with host.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for position in order:
            raw.sendto(bytes(pieces[position]), (destination[0], 0))


ORDERS = [(2, 1, 0), (1, 0, 2), (1, 2, 0), (0, 2, 1), (2, 0, 1), (0, 1, 2)]


@pytest.mark.parametrize("direction", ["request", "reply"])
def test_fragments_arrive_in_any_order(rig, delivery, version, direction):
    [backend, _] = rig.of_kind(delivery)
    served = rig.serve([backend], echo=False)
    server = served.listen(backend, version, udp=True)
    for order in ORDERS:
        data = random.Random(f"{served.port}{order}").randbytes(3000)
        client = served.connect(version, udp=True).socket
        if direction == "request":  # a flow's very first datagram
            send_in_pieces(rig.client, client.getsockname(), client.getpeername(), data, order)
            assert server.recv(4000) == data
        else:
            client.send(b"hello")
            send_in_pieces(backend, server.getsockname(), server.recvfrom(9)[1], data, order)
            assert client.recv(4000) == data


def test_a_backends_refusal_reaches_the_client(rig, delivery, version, udp):
    served = rig.serve(rig.of_kind(delivery), echo=False)
    with pytest.raises(ConnectionRefusedError):
        served.connect(version, udp=udp).who()


def test_a_clients_refusal_reaches_the_backend(rig, delivery, version):
    [backend, _] = rig.of_kind(delivery)
    served = rig.serve([backend], echo=False)
    server = served.listen(backend, version, udp=True)
    with served.connect(version, udp=True) as session:
        session.socket.send(b"hello")
    server.connect(server.recvfrom(9)[1])
    server.send(b"too late")
    with pytest.raises(ConnectionRefusedError):
        server.recv(9)


def test_a_service_with_no_backend_refuses(rig, version, udp):
    served, before = rig.serve([]), rig.status()["drops"]["no_backend"]
    with pytest.raises(ConnectionRefusedError):
        served.connect(version, udp=udp).who()
    assert rig.status()["drops"]["no_backend"] == before + 1


def test_source_ranges_keep_others_out(rig, version):
    served = rig.serve(rig.pods, sourceRanges=[rig.client.address, rig.client.address6])
    assert served.open(version)
    before = rig.status()["drops"]["source_denied"]
    with pytest.raises(TimeoutError):
        Session(rig.hosts[0], VIPS[version], served.port, timeout=0.2)
    assert rig.status()["drops"]["source_denied"] > before


@pytest.mark.parametrize("size", [56, 4000])
def test_the_vip_answers_ping(rig, version, size):
    rig.serve([])
    assert " 1 received" in rig.client.run(f"ping -c 1 -W 20 -s {size} {VIPS[version]}").stdout


@contextmanager
def narrow_hop(router, address, interface, *learners):
    route = f"{address} dev {interface} metric {int(':' in address)}"  # the lowest there is
    router.ip(f"route prepend {route} mtu lock 1280")
    yield
    router.ip(f"route delete {route}")
    for host in learners:
        host.run(f"ip -{6 if ':' in address else 4} route flush cache")


def assert_transfer_ends(sender, receiver):
    with ThreadPoolExecutor() as pool, receiver.makefile("rb") as stream:
        pool.submit(sender.sendall, DATA[:200_000])
        assert stream.read(200_000) == DATA[:200_000]
    assert sender.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1240


def test_a_download_finds_a_narrow_hop_before_the_client(rig, delivery, version):
    [backend, _] = rig.of_kind(delivery)
    client, server = rig.serve([backend], echo=False).pair(backend, version)
    with narrow_hop(rig.router, address_of(rig.client, version), "eth1", backend):
        assert_transfer_ends(server, client)


@pytest.fixture(scope="module")
def far_host(shared_rig):
    host = shared_rig.outside.add_host("far", 50)
    host.ip("route add default via 198.51.100.1", "route add default via fd00:100::1")
    return host


def test_an_upload_finds_a_narrow_hop_before_the_backend(rig, far_host, delivery, version):
    backend, router, interface = (
        (rig.pods[0], rig.node, "veth11") if delivery == "local" else (far_host, rig.router, "eth1")
    )
    client, server = rig.serve([backend], echo=False).pair(backend, version)
    with narrow_hop(router, address_of(backend, version), interface, rig.client):
        assert_transfer_ends(client, server)


def test_a_backend_may_be_the_node_itself(rig):
    for session in rig.serve([rig.node]).open_every_kind():
        assert session.first[:2] == (rig.node.name, session.socket.getsockname()[0])
        assert session.echo(DATA[:5000]) == DATA[:5000]


def test_a_vip_may_be_the_nodes_own_address(rig, delivery, udp):
    served = rig.serve(rig.of_kind(delivery), vips=rig.node.addresses)
    own = Echo(rig.node, served.port + 1)
    for address in rig.node.addresses:
        balanced = rig.connect(address, served.port, udp=udp)
        assert balanced.who().name in served.echoes
        direct = rig.connect(address, served.port + 1, udp=udp)
        assert direct.who().name == rig.node.name
        for session in (balanced, direct):
            assert session.echo(DATA[:5000]) == DATA[:5000]
    own.close()


def test_a_backend_behind_nat_may_call_its_own_vip(rig, version, udp):
    served = rig.serve(rig.hosts[:1])
    assert Session(rig.hosts[0], VIPS[version], served.port, udp=udp).who().name == "host-1"


def test_the_nodes_own_socket_may_use_a_port_that_nat_has_taken(rig, version, udp):
    served = rig.serve(rig.hosts[:1])
    balanced = served.open(version, udp=udp)
    backend, source = address_of(rig.hosts[0], version), balanced.first[1:3]
    own = Session(rig.node, backend, served.port, udp=udp, source=source)
    for _ in range(2):
        assert own.who() != balanced.first
        assert balanced.who() == balanced.first


def test_a_datagram_with_no_checksum_is_delivered(rig, delivery):
    session = rig.serve(rig.of_kind(delivery)).open(udp=True)
    session.socket.setsockopt(socket.SOL_SOCKET, 11, 1)  # SO_NO_CHECK
    assert session.echo(b"unchecked") == b"unchecked"


@pytest.mark.parametrize("algorithm", ["Hash", "Balance"])
def test_weights_of_one_to_ten(rig, algorithm):
    backends = [rig.backend(host, weight=n) for host, n in zip(rig.hosts, (1, 10), strict=True)]
    served = rig.serve(backends, echo=False, policy={"algorithm": algorithm, **UNCHECKED})
    servers = [served.listen(host, 4, udp=True) for host in rig.hosts]
    total = 8000 if algorithm == "Hash" else 440
    wire, macs, light = wire_of(rig.router), mac_of(rig.node) + mac_of(rig.router), 0
    for first in range(20000, 20000 + total, 40):
        for port in range(first, first + 40):
            ends = frames.Ends(rig.client.address, port, VIPS[4], served.port, frames.UDP)
            wire.send(ends.frame(macs=macs))
        for _ in range(40):
            server = select.select(servers, [], [], 20)[0][0]
            server.recv(1)
            light += server is servers[0]
    assert light / total == pytest.approx(1 / 11, abs=0.01)


def test_bpftool_prints_field_names(rig):
    rig.serve(rig.pods).open()
    for name, field in (("flows", "client_port"), ("backends", "sessions"), ("groups", "members")):
        command = f"bpftool map dump pinned {rig.daemon.pin_dir}/maps/{name}"
        assert json.dumps(field) in rig.node.run(["sh", "-c", f"{command} | head -n 99"]).stdout
