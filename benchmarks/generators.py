"""Traffic for the forwarding benchmark. Each `send` is one round, and returns how much it moved.

Where it can, one thread plays both client and server, so that little but the path is timed.
"""

import ctypes
import json
import socket
import struct
from pathlib import Path

import numpy as np
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from dispatcher.lab import LabError

_libc = ctypes.CDLL(None, use_errno=True)


def _mac(host):
    return json.loads(host.run("ip -json link show eth0").stdout)[0]["address"]


def _listen(path, port):
    listener = path.server.socket()
    listener.bind(("", port))
    listener.listen(128)
    return listener


def _connect(path, port):
    with path.client.enter():
        return socket.create_connection((path.address, port))


class Packets:
    """64-byte UDP packets of established flows, by `sendmmsg` on a packet socket."""

    port = 7001
    flows = 1024

    def __init__(self, path):
        self._path = path
        self._sink = path.server.socket(kind=socket.SOCK_DGRAM)
        self._sink.bind(("", self.port))
        self._sink.settimeout(5)
        link = Ether(src=_mac(path.client), dst=_mac(path.node))
        ip = IP(src=path.client.address, dst=path.address)
        frames = []
        for source_port in range(20000, 20000 + self.flows):
            self._establish(source_port)
            frames.append(bytes(link / ip / UDP(sport=source_port, dport=self.port) / bytes(22)))
        self._frames = np.array(frames, "S64")
        # struct iovec and struct mmsghdr, as rows of 64-bit words
        self._vectors = np.full((self.flows, 2), 64, np.uint64)
        self._vectors[:, 0] = self._frames.ctypes.data + 64 * np.arange(self.flows)
        self._messages = np.zeros((self.flows, 8), np.uint64)
        self._messages[:, 2] = self._vectors.ctypes.data + 16 * np.arange(self.flows)
        self._messages[:, 3] = 1
        self._wire = path.client.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._wire.bind(("eth0", 0))

    def _establish(self, source_port):
        with self._path.client.socket(kind=socket.SOCK_DGRAM) as client:
            client.settimeout(5)
            client.bind((self._path.client.address, source_port))
            for _ in range(2):
                client.sendto(b"x", (self._path.address, self.port))
                self._sink.sendto(*self._sink.recvfrom(1))
                client.recv(1)

    def _arrived(self):
        """The sink is never read, so packets are counted as its buffer refuses them."""
        with self._path.server.enter():
            lines = Path("/proc/thread-self/net/snmp").read_text().splitlines()
        names, counts = (line.split() for line in lines if line.startswith("Udp:"))
        return int(counts[names.index("RcvbufErrors")])

    def send(self):
        before, batches = self._arrived(), 200
        for _ in range(batches):
            _libc.sendmmsg(self._wire.fileno(), self._messages.ctypes, self.flows, 0)
        arrived, sent = self._arrived() - before, batches * self.flows
        if arrived < 0.95 * sent:
            raise LabError(f"only {arrived} of {sent} packets arrived")
        return arrived


class Connections:
    """Connect, one byte each way, close; 32 at a time."""

    port = 7002

    def __init__(self, path):
        self._path = path
        self._listener = _listen(path, self.port)
        # These time out in the kernel, which costs no extra system calls.
        self._patience = socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 10, 0)
        self._listener.setsockopt(*self._patience)

    def send(self):
        batches, size = 100, 32
        with self._path.client.enter():
            for _ in range(batches):
                self._exchange([socket.socket() for _ in range(size)])
        return batches * size

    def _exchange(self, clients):
        for client in clients:
            client.setsockopt(*self._patience)
            client.connect((self._path.address, self.port))
            client.send(b"x")
        for _ in clients:
            with self._listener.accept()[0] as server:
                server.send(server.recv(1))
        for client in clients:
            with client:
                if client.recv(1) != b"x":
                    raise LabError("a connection got no reply")


class Bulk:
    """One TCP upload, by iperf3. Counted in kilobytes."""

    port = 7003

    def __init__(self, path):
        self._path = path
        path.server.spawn(f"iperf3 --server --port {self.port}", cgroup=path.cgroup)
        path.server.wait_for_port(self.port)

    def send(self):
        command = f"iperf3 --json --bytes 400M --client {self._path.address} --port {self.port}"
        report = json.loads(self._path.client.run(self._path.cgroup.wrap(command)).stdout)
        return report["end"]["sum_received"]["bytes"] / 1000


class RoundTrips:
    """One byte there and back, on one TCP connection."""

    port = 7004

    def __init__(self, path):
        listener = _listen(path, self.port)
        self._client = path.client.lab.enter_context(_connect(path, self.port))
        self._server = path.client.lab.enter_context(listener.accept()[0])

    def send(self):
        trips = 10_000
        for _ in range(trips):
            self._client.send(b"x")
            self._server.send(self._server.recv(1))
            self._client.recv(1)
        return trips
