"""The real programs, attached to nothing, on a clock of our own: for simulations and tests."""

import ctypes
import os
import struct
import tempfile
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from dispatcher.datapath.bindings import Hop
from dispatcher.datapath.build import PinDirectory, require_root
from dispatcher.datapath.catalog import Catalog, Reach
from dispatcher.datapath.flows import FlowTable
from dispatcher.datapath.layouts import pack_address
from dispatcher.datapath.libbpf import Program, open_pin
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.sessions import Sessions
from dispatcher.model.errors import HostError
from dispatcher.model.plan import Delivery, Roster
from dispatcher.model.service import Address, Service

NODE_ADDRESSES = {4: ip_address("198.18.0.11"), 6: ip_address("fd00::11")}
HOP_MACS = bytes.fromhex("020000000099 020000000011")
FIN, SYN, RST, ACK = 1, 2, 4, 16
_XDP_TX = 3
_LOOPBACK = 1  # where BPF_PROG_TEST_RUN's packets seem to arrive
_DETACH = 2  # MNT_DETACH


class Sandbox:
    """Needs root. It sends no packet, and keeps no pin."""

    def __init__(self, directory: Path) -> None:
        self.maps = Maps(directory / "maps")
        self.catalog = Catalog(self.maps)
        self.table = FlowTable(directory, self.catalog.bindings.array)
        self.sessions = Sessions(self.maps, self.catalog, self.table)
        self.xdp, self.ingress, self.egress = (
            Program(open_pin(directory / "progs" / name)) for name in ("xdp", "in", "out")
        )
        [self._simulation], [settings] = self.maps.simulation.share(), self.maps.settings.share()
        settings.first_nat_port, settings.nat_ports = 1024, 65536 - 1024
        self._rows: dict[Address, int] = {}

    @classmethod
    async def create(cls, *, max_flows: int = 65536, seed: int = 0) -> Self:
        require_root()
        libc = ctypes.CDLL(None, use_errno=True)
        with tempfile.TemporaryDirectory() as mount_point:
            if libc.mount(b"bpf", mount_point.encode(), b"bpf", 0, None):
                raise HostError(f"cannot mount bpffs: {os.strerror(ctypes.get_errno())}")
            try:
                pins = PinDirectory(Path(mount_point))
                staging = await pins.stage(max_flows, seed=seed)
                assert staging
                sandbox = cls(staging)
                sandbox.maps.open_all()
                pins.close()
            finally:
                libc.umount2(mount_point.encode(), _DETACH)
        sandbox.reseed(seed)
        return sandbox

    @property
    def now(self) -> float:
        return float(self._simulation.ticks / self.maps.constants["SECOND"])

    @now.setter
    def now(self, seconds: float) -> None:
        self._simulation.ticks = round(seconds * self.maps.constants["SECOND"])

    def reseed(self, seed: int) -> None:
        self._simulation.random = seed

    def put(self, service: Service, delivery: Delivery = Delivery.NAT) -> Roster:
        sources = NODE_ADDRESSES if delivery is Delivery.NAT else {}
        reaches = {
            backend.name: Reach(delivery, {a: sources.get(a.version) for a in backend.addresses})
            for backend in service.backends
        }
        roster = self.catalog.put(service, reaches)
        hop = Hop(HOP_MACS, _LOOPBACK, 1500, self.maps.constants["HOP_READY"])
        for member in roster.members:
            for address in member.backend.addresses:
                self._rows[address] = member.row
                self.catalog.bindings.nat.set_hop(pack_address(address), hop)
        return roster

    def send(
        self, client: int, client_port: int, vip: Address, port: int, flags: int
    ) -> int | None:
        """Run one IPv4 TCP segment through XDP, and return the row that it was sent to.

        SYN then ACK opens a session, and RST ends it. Each backend needs an address of its own.
        """
        frame = self._run(client, client_port, int(vip), port, flags)
        if frame is None:
            return None
        source, backend, source_port, backend_port = struct.unpack_from("!IIHH", frame, 26)
        if flags == SYN:  # or the flow would expire, as one that no backend has accepted
            self._run(backend, backend_port, source, source_port, SYN | ACK)
        return self._rows[ip_address(backend)]

    def _run(
        self, source: int, source_port: int, destination: int, port: int, flags: int
    ) -> bytes | None:
        ip = struct.pack("!BBHIBBHII", 0x45, 0, 40, 0, 64, 6, 0, source, destination)
        tcp = struct.pack("!HHIIBBHI", source_port, port, 0, 0, 0x50, flags, 0, 0)
        verdict, frame = self.xdp.run(bytes(12) + b"\x08\x00" + ip + tcp)
        return frame if verdict == _XDP_TX else None

    def sweep(self) -> None:
        """One whole pass."""
        self.table.totals.sweep_cursor = 0
        while self.table.totals.flows and self.table.totals.sweep_cursor < self.table.slots:
            self.table.sweep(1)
