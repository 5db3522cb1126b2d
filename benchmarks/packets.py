"""What one packet costs the programs of a running daemon, beside a textbook LRU-hash balancer.

    sudo .venv/bin/python -m benchmarks.packets

Packets go through BPF_PROG_TEST_RUN, so no driver or network stack is in the figures. Each
Service has 100 backends, flows are visited in a shuffled order, and counters are on.
"""

import asyncio
import socket
import struct
import time
from dataclasses import dataclass, replace
from ipaddress import ip_address
from statistics import median

import numpy as np
import typer
from rich.console import Console
from rich.table import Column, Table
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from dispatcher.datapath.build import SOURCE_DIR, compile_into
from dispatcher.datapath.flows import FlowTable
from dispatcher.datapath.libbpf import Program, open_pin
from dispatcher.datapath.maps import Maps, number_key
from dispatcher.lab import VIP, VIP6, Lab, Site

BACKENDS, FRAME, PACKETS, ROUNDS = 100, 80, 1 << 20, 5
NAT, LOCAL, PEER = 80, 81, 82
NODE_MAC = "02:00:00:00:00:11"
XDP_PASS, XDP_TX, TC_PASS, TC_REDIRECT = 2, 3, -1, 7


@dataclass(frozen=True)
class Case:
    name: str
    flows: int = 1024
    max_flows: int = 262144
    port: int = NAT
    vip: str = VIP
    udp: bool = False
    is_reply: bool = False
    is_first: bool = False
    programs: tuple[tuple[str, int], ...] = (("xdp", XDP_TX),)
    """Those that the packet goes through, each with the verdict that it must give."""


CASES = (
    Case("IPv4 TCP"),
    Case("IPv4 TCP", 65536),
    Case("IPv4 TCP", 524288, max_flows=1 << 20),
    Case("IPv4 UDP", udp=True),
    Case("IPv6 TCP", vip=VIP6),
    Case("reply", is_reply=True),
    Case("hand-off", port=PEER),
    Case("tc", programs=(("in", TC_REDIRECT),)),
    Case("local backend, XDP then tc", port=LOCAL, programs=(("xdp", XDP_PASS), ("in", TC_PASS))),
    Case("local backend's reply", port=LOCAL, is_reply=True, programs=(("out", TC_PASS),)),
    Case("first packet", 65536, is_first=True),
)


def start(lab, max_flows):
    site = Site(lab, pods=1)
    site.node.ip(f"link set eth0 address {NODE_MAC}")
    site.node.route("10.64.0.0/24", via=site.pods[0])
    neighbours = [
        f"{prefix}{n}" for prefix in ("198.18.0.", "fd00:18::") for n in (2, *range(100, 201))
    ]
    site.node.ip(
        *(f"neigh replace {each} lladdr 02:00:00:00:00:99 dev eth0" for each in neighbours)
    )
    key_file = lab.directory / "pool.key"
    key_file.write_text("the-benchmarks-own-key")
    backends = {
        NAT: lambda n: {"addresses": [f"198.18.0.{100 + n}", f"fd00:18::{100 + n}"]},
        LOCAL: lambda n: {"address": f"10.64.0.{1 + n}"},
        PEER: lambda n: {"address": f"10.65.0.{1 + n}", "node": "peer"},
    }
    services = [
        site.service(
            f"port-{port}",
            port=port,
            backends=[{"name": f"backend-{n}", **describe(n)} for n in range(BACKENDS)],
            policy={"healthCheck": {"type": "None"}},
        )
        for port, describe in backends.items()
    ]
    pool = {"keyFile": str(key_file), "peers": [{"name": "peer", "address": "198.18.0.200"}]}
    return site, site.start(*services, maxFlows=max_flows, pool=pool)


class Bench:
    def __init__(self, lab, daemon):
        directory = lab.bpffs / "benchmark"
        for name in ("maps", "progs"):
            (directory / name).mkdir(parents=True)
        asyncio.run(compile_into(directory, SOURCE_DIR / "benchmark", ["xdp,tc"]))
        pins = [*(directory / "progs").iterdir(), *(daemon.pin_dir / "progs").iterdir()]
        self.programs = {pin.name: Program(open_pin(pin)) for pin in pins}
        self.maps = Maps(directory / "maps")
        [self.feed] = self.maps.feeds.share()
        self.variations = self.maps.variations.as_numpy(self.maps.variations.share())
        bindings = Maps(daemon.pin_dir / "maps").bindings
        self.bindings = bindings.as_numpy(bindings.share())
        self.table = FlowTable(daemon.pin_dir, self.bindings)
        self.ifindex = socket.if_nametoindex("eth0")
        self.clients = 0

    def aim(self, case, source, destination, flags):
        network = (IPv6 if ":" in source else IP)(src=source, dst=destination)
        frame = Ether(src="02:00:00:00:00:99", dst=NODE_MAC) / network
        self.feed.ports_at = len(frame)
        self.feed.address_at = len(frame) - (20 if ":" in source else 8)
        frame /= UDP() if case.udp else TCP(flags=flags)
        self.frame = bytes(frame / bytes(FRAME - len(frame)))
        self.feed.frame[:] = struct.unpack(f"{FRAME // 8}Q", self.frame)
        self.feed.flows = case.flows

    def vary(self, addresses, source_ports, destination_ports):
        order = np.random.default_rng(0).permutation(len(addresses))
        ports = source_ports.astype(np.uint32) | np.uint32(destination_ports) << 16
        self.variations["address"][: len(order)] = addresses[order]
        self.variations["ports"][: len(order)] = ports[order]

    def aim_new_clients(self, case, flags):
        numbers = np.arange(self.clients, self.clients + case.flows, dtype=np.uint32)
        self.clients += case.flows
        addresses = int(ip_address("198.19.0.1")) + numbers // 256
        ports = (1024 + numbers % 256).astype(np.uint16)
        self.vary(addresses.byteswap(), ports.byteswap(), socket.htons(case.port))
        self.aim_requests(case, flags)

    def aim_requests(self, case, flags):
        self.aim(case, "2001:db8:1::1" if ":" in case.vip else "0.0.0.1", case.vip, flags)

    def aim_replies(self, case):
        """A local backend answers the client, and so these all come from one."""
        found = self.table.find(self.bindings["row"] > 0)
        found = found[found["flow"]["service_port"] == socket.htons(case.port)][: case.flows]
        backends = (
            self.bindings["backend"][found["flow"]["binding"], 12:].copy().view(np.uint32)[:, 0]
        )
        self.vary(backends, np.full(len(found), socket.htons(case.port)), found["flow"]["nat_port"])
        client = str(ip_address(found["client"][0, 12:].tobytes()))
        self.aim(case, "0.0.0.1", "198.18.0.11" if case.port == NAT else client, "A")

    def run(self, program, packets):
        """Nanoseconds for each packet, feeding included, and the last one's verdict."""
        hook = "tc" if program in ("in", "out", "tc_idle") else "xdp"
        subject = getattr(self.maps, f"{hook}_subject")
        subject.put(number_key(0), number_key(self.programs[program].fd))
        # struct xdp_md, and struct __sk_buff as far as its ifindex
        context = (0, FRAME, 0, self.ifindex, 0, 0) if hook == "xdp" else (*[0] * 10, self.ifindex)
        context = struct.pack(f"{len(context)}I", *context)
        began = time.thread_time_ns()
        verdict, _ = self.programs[f"{hook}_feeder"].run(
            self.frame, repeat=packets, context=context
        )
        return (time.thread_time_ns() - began) / packets, verdict

    def cost(self, program, packets, expected):
        spent, verdict = self.run(program, packets)
        if verdict != expected:
            raise SystemExit(f"{program} gave the verdict {verdict}, and not {expected}")
        return spent - self.run("tc_idle" if program in ("in", "out") else "xdp_idle", packets)[0]

    def open_flows(self, case):
        opener = "in" if case.port == LOCAL else "xdp"
        self.aim_new_clients(case, "S")
        if case.is_reply and case.port == LOCAL:
            self.variations["address"][: case.flows] = self.variations["address"][0]
            ports = (1024 + np.arange(case.flows, dtype=np.uint16)).byteswap()
            self.vary(self.variations["address"][: case.flows], ports, socket.htons(case.port))
        self.run(opener, case.flows)
        self.aim_requests(case, "A")
        self.run(opener, case.flows)
        if self.table.totals.held != case.flows:
            raise SystemExit(f"{self.table.totals.held} of {case.flows} flows were opened")

    def measure(self, case):
        """Ours and the yardstick's, in turns. The yardstick always has IPv4 TCP requests."""
        plain = replace(case, vip=VIP, udp=False)
        ours, theirs = [], []
        packets = case.flows if case.is_first else PACKETS
        if not case.is_first:
            self.open_flows(case)
            requests = self.variations[: case.flows].copy()
        for _ in range(3 if case.is_first else ROUNDS):
            if case.is_first:
                self.aim_new_clients(case, "S")
            else:
                self.variations[: case.flows] = requests
                self.aim_requests(plain, "A")
            theirs.append(self.cost("yardstick", packets, XDP_TX))
            if case.is_reply:
                self.aim_replies(case)
            elif not case.is_first:
                self.aim_requests(case, "A")
            ours.append(sum(self.cost(name, packets, verdict) for name, verdict in case.programs))
        return median(ours), median(theirs)


def measure(case):
    with Lab() as lab:
        site, daemon = start(lab, case.max_flows)
        with site.node.enter():
            return Bench(lab, daemon).measure(case)


def main(only: str = typer.Option("", help="Run the cases whose names contain this.")):
    numbers = (Column(name, justify="right") for name in ("flows", "ns", "yardstick", "ratio"))
    table = Table("packet", *numbers, box=None)
    for case in CASES:
        if only in case.name:
            ours, theirs = measure(case)
            table.add_row(
                case.name, f"{case.flows:,}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"
            )
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
