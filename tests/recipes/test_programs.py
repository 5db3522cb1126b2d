"""Everyday programs through a VIP, on each hook and by each kind of delivery."""

import json
import random
import sys

import pytest

from dispatcher.lab import VIP, VIP6, Site
from tests.recipes.video import CAMERA, assert_one_gets_the_video, receive

# A Service for each kind of delivery, so that one daemon serves every test of a hook.
VIPS = {"local": (VIP, VIP6), "nat": ("192.0.2.11", "2001:db8::11")}
PORTS = [
    {"port": 80},
    {"port": 5201},
    {"port": 53, "protocol": "UDP"},
    {"port": 5004, "endPort": 5005, "protocol": "UDP"},
    {"port": 9000, "protocol": "UDP"},
]
RECORD = ["x" * 250] * 16


@pytest.fixture(scope="module", params=["xdp", "tc"])
def shared_site(request, module_lab):
    site = Site(module_lab, pods=1, hosts=1, attach=request.param)
    policy = {"healthCheck": {"type": "None"}}  # servers start with their tests
    site.start(
        *(
            site.service(name, vips=list(vips), ports=PORTS, backends=[backend], policy=policy)
            for (name, vips), backend in zip(VIPS.items(), site.backends, strict=True)
        )
    )
    return site


@pytest.fixture(params=VIPS)
def path(request, shared_site, module_lab):
    """The client, the backend and the backend's VIPs."""
    already_running = len(module_lab.processes)
    backend = shared_site.backends[list(VIPS).index(request.param)]
    yield shared_site.client, backend, VIPS[request.param]
    for process in module_lab.processes[already_running:]:
        process.kill()
        process.wait()


def test_curl_downloads_a_file_intact(path, tmp_path):
    client, backend, (vip, vip6) = path
    content = random.Random(1).randbytes(5_000_000)
    (tmp_path / "file").write_bytes(content)
    backend.spawn([sys.executable, "-m", "http.server", "-b", "::", "-d", tmp_path, 80])
    backend.wait_for_port(80)

    for host in vip, f"[{vip6}]":
        client.run(f"curl --fail --max-time 30 -o {tmp_path}/copy http://{host}/file")
        assert (tmp_path / "copy").read_bytes() == content


@pytest.mark.parametrize("family", [0, 1], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("direction", ["", "--reverse"], ids=["up", "down"])
def test_iperf3_moves_data(path, family, direction):
    client, backend, vips = path
    backend.spawn("iperf3 --server")
    backend.wait_for_port(5201)

    report = client.run(f"iperf3 --json --bytes 50M --client {vips[family]} {direction}").stdout

    # It stops counting when the last byte is written, with some still in buffers.
    assert json.loads(report)["end"]["sum_received"]["bytes"] > 30e6


def test_a_4_kb_dns_answer_arrives_in_fragments(path):
    client, backend, vips = path
    backend.spawn(
        "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --edns-packet-max=4096 "
        f"--txt-record=big.test,{','.join(RECORD)}"
    )
    backend.wait_for_port(53)

    for vip in vips:
        answer = client.run(f"dig @{vip} big.test TXT +bufsize=4096 +ignore +short +tries=1").stdout
        assert answer.replace('"', "").split() == RECORD


@pytest.mark.parametrize(
    ("port", "source", "output"),
    [
        (9000, "srt://0.0.0.0:9000?mode=listener", "-f mpegts srt://{vip}:9000"),
        (5004, "rtp://0.0.0.0:5004", "-f rtp_mpegts rtp://{vip}:5004"),
    ],
    ids=["srt", "rtp"],
)
def test_ffmpeg_streams_video(path, port, source, output):
    client, backend, (vip, _) = path
    receiver = receive(backend, f"-i {source}", port)

    client.spawn(f"{CAMERA} {output.format(vip=vip)}")

    assert_one_gets_the_video([receiver])
