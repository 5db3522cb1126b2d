"""Real sockets through a real daemon, in both attach modes."""

import random

import pytest

from dispatcher.lab import VIP, VIP6, Site


@pytest.fixture(scope="module", params=["xdp", "tc"])
def served(request, module_lab):
    site = Site(module_lab, pods=2, hosts=2, attach=request.param, routed=True)
    site.serve_echo(7000, 7001)
    site.daemon = site.start(
        site.service("local", port=7000, backends=site.pods),
        site.service("nat", port=7001, backends=site.hosts),
    )
    return site


@pytest.mark.parametrize("vip", [VIP, VIP6])
@pytest.mark.parametrize("udp", [False, True], ids=["tcp", "udp"])
class TestSessions:
    def test_a_local_backend_sees_the_client(self, served, vip, udp):
        session = served.connect(vip, 7000, udp=udp)
        name, peer, peer_port, _ = session.who()
        assert name.startswith("pod-")
        assert (peer, peer_port) == session.socket.getsockname()[:2]

    def test_another_host_sees_the_node(self, served, vip, udp):
        name, peer, *_ = served.connect(vip, 7001, udp=udp).who()
        assert name.startswith("host-")
        assert peer in served.node.addresses

    @pytest.mark.parametrize("port", [7000, 7001], ids=["local", "nat"])
    def test_data_arrives_intact(self, served, vip, udp, port):
        session = served.connect(vip, port, udp=udp)
        for size in (1, 1400, 5000, 60_000):
            data = random.Random(size).randbytes(size)
            assert session.echo(data) == data
