"""A site with a running daemon, on which each test puts a Service of its own."""

import itertools
import json
import os
import re
import socket
import struct
import threading
from contextlib import suppress

from dispatcher.datapath.libbpf import Program, call
from dispatcher.lab import VIP, VIP6, Echo, Site, wait_for

VIPS = {4: VIP, 6: VIP6}
FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
UNCHECKED = {"healthCheck": {"type": "None"}}
PATIENCE = 20
TC, XDP = 3, 6  # BPF_PROG_TYPE_*
XDP_PASS = 2
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def address_of(host, version):
    return host.addresses[version == 6]


def link_of(host, name="eth0"):
    return json.loads(host.run(f"ip -json -details link show {name}").stdout)[0]


def mac_of(host, name="eth0"):
    return bytes.fromhex(link_of(host, name)["address"].replace(":", ""))


def wire_of(host, name="eth0"):
    """A socket that sends whole frames."""
    wire = host.socket(socket.AF_PACKET, socket.SOCK_RAW)
    wire.bind((name, 0))
    return wire


def other_program(lab, kind, verdict):
    """The pin of a program that only returns `verdict`."""
    code = struct.pack("<BBhiBBhi", 0xB7, 0, 0, verdict, 0x95, 0, 0, 0)
    path = lab.bpffs / f"other{next(lab.numbers)}"
    Program(call("bpf_prog_load", kind, b"other", b"GPL", code, 2, None)).pin(path)
    return path


def answer_to(session):
    """Who answers, if anyone does soon. Earlier datagrams' answers are thrown away."""
    session.socket.setblocking(False)
    with suppress(OSError):
        while session.socket.recv(65536):
            pass
    session.socket.settimeout(0.2)
    with suppress(OSError):
        return session.who().name
    return None


class Rig(Site):
    def __init__(self, lab, attach, *, pods=2, hosts=2, routed=True, **options):
        super().__init__(lab, pods=pods, hosts=hosts, attach=attach, routed=routed, **options)
        self._ports = itertools.count(7000, 10)
        self.served = []
        self.take_xdp_frames(self.lan)

    def take_xdp_frames(self, lan):
        """Before Linux 5.13, a veth takes them only if it has an XDP program of its own."""
        if self.attach == "xdp" and KERNEL < (5, 13):
            program = other_program(self.lab, XDP, XDP_PASS)
            lan.switch.ip(f"link set {lan.ports[self.node]} xdpdrv pinned {program}")

    def run(self, **settings):
        self.daemon = self.start(**settings)
        return self

    def of_kind(self, delivery):
        return self.pods if delivery == "local" else self.hosts

    def serve(self, backends, *, echo=True, **keys):
        self.served.append(Served(self, next(self._ports), backends, echo, keys))
        return self.served[-1]

    def withdraw(self):
        while self.served:
            self.served.pop().withdraw()

    def configure(self, **settings):
        self.daemon.write_config(self.daemon.config | settings)

    def status(self):
        return self.daemon.get("/v1/node")


class Served:
    def __init__(self, rig, port, backends, echo, keys):
        self.rig, self.port, self.name = rig, port, f"on-{port}"
        self.path = f"/v1/services/{self.name}"
        self.echoes = {host.name: Echo(host, port) for host in backends if echo}
        self.put(backends, **keys if echo else {"policy": UNCHECKED} | keys)

    def put(self, backends, **keys):
        service = self.rig.service(self.name, port=self.port, backends=backends, **keys)
        self.rig.daemon.put(self.path, service)
        # Pods share this machine, so when that is busy they are full, and take sessions anyway.
        wait_for(lambda: "down" not in self.states(), "the backends to be up")

    def states(self):
        return {each["state"] for each in self.rig.daemon.backends(self.name).values()}

    def withdraw(self):
        self.rig.daemon.request("DELETE", self.path)
        for echo in self.echoes.values():
            echo.close()

    def wait_for(self, backend, **wanted):
        def has_come():
            return wanted.items() <= self.rig.daemon.backends(self.name)[backend].items()

        wait_for(has_come, f"{backend} to have {wanted}")

    def tell(self, backend, subject, **body):
        self.rig.daemon.put(f"{self.path}/backends/{backend}/{subject}", body)

    def connect(self, version=4, **options):
        return self.rig.connect(VIPS[version], self.port, **{"timeout": PATIENCE} | options)

    def open(self, version=4, **options):
        """A confirmed session, with `backend` set."""
        session = self.connect(version, **options)
        session.first = session.who()
        session.backend = session.first.name
        assert session.who() == session.first
        return session

    def open_every_kind(self):
        return [self.open(version, udp=udp) for version in VIPS for udp in (False, True)]

    def listen(self, host, version, *, udp=False):
        """A backend's own socket, for a Service with no echo."""
        server = host.socket(FAMILIES[version], socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
        server.settimeout(PATIENCE)
        server.bind((address_of(host, version), self.port))
        if not udp:
            server.listen()
        return server

    def pair(self, host, version):
        """Both ends of one connection."""
        with self.listen(host, version) as server:
            client = self.connect(version).socket
            accepted = host.lab.enter_context(server.accept()[0])
        accepted.settimeout(PATIENCE)
        return client, accepted


def assert_unbroken(sessions):
    assert [each.who() for each in sessions] == [each.first for each in sessions]


class Chatter(threading.Thread):
    """Uses sessions all through a `with` block. One lost datagram fails it."""

    def __init__(self, sessions):
        super().__init__(daemon=True)
        self._sessions, self._done, self._error = sessions, threading.Event(), None

    def run(self):
        try:
            while not self._done.wait(0.002):
                assert_unbroken(self._sessions)
        except (OSError, AssertionError) as error:
            self._error = error

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._done.set()
        self.join()
        if self._error:
            raise self._error
        assert_unbroken(self._sessions)
