"""AMD and Intel GPUs and NPUs, and whatever else is under /sys/class/drm or /sys/class/accel."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from dispatcher.load.gpu.fdinfo import Engines
from dispatcher.load.gpu.meters import Accelerator
from dispatcher.load.host import Host, read
from dispatcher.load.meter import ReadError, Reading, Value
from dispatcher.load.rate import Rates
from dispatcher.model.load import Gauge

_NODE = re.compile(r"(card|renderD|accel)\d+")


class AmdGpu:
    period = 0.1

    def __init__(self, folder: Path, engines: Engines) -> None:
        self.name = folder.name
        self._folder, self._engines = folder, engines

    def read(self, now: float) -> Reading:
        folder, reading = self._folder, Reading()
        # A sleeping GPU refuses these reads, or on older kernels is woken by them.
        asleep = read(folder / "power/runtime_status").strip() == b"suspended"
        reading.add(Gauge.GPU, 0 if asleep else int(read(folder / "gpu_busy_percent")) / 100)
        if total := int(read(folder / "mem_info_vram_total")):
            used = int(read(folder / "mem_info_vram_used"))
            # An APU has a token amount of its own, which is always full, and then uses the node's.
            if total > 2 << 30:
                reading.values[Gauge.GPU_MEMORY] = Value(used / total, total)
        if (video := folder / "vcn_busy_percent").exists():  # one engine does both
            busy = 0 if asleep else int(read(video)) / 100
            reading.add(Gauge.ENCODER, busy)
            reading.add(Gauge.DECODER, busy)
            return reading
        try:
            engines = self._engines.read(now).values
        except ReadError:
            return reading
        reading.values = engines | reading.values
        return reading


class IntelNpu:
    period = 1.0  # the driver warns that reading more often slows job submission

    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self._busy = folder / "npu_busy_time_us"
        self._rates = Rates()

    def read(self, now: float) -> Reading:
        reading = Reading()
        if rates := self._rates.update(now, (int(read(self._busy)) / 1e6,)):
            reading.add(Gauge.VPU, min(rates[0], 1))
        else:
            reading.refuse(Gauge.VPU, "measuring")
        return reading


class Drm:
    def __init__(self, host: Host, *, npus: bool = False) -> None:
        self._host = host
        self.name, self.gauge = ("accel", Gauge.VPU) if npus else ("drm", Gauge.GPU)
        self._class = host.sys / "class" / self.name

    def present(self) -> bool:
        # A card with no render node only drives a display.
        return any(self._class.glob("accel*")) or any(self._class.glob("renderD*"))

    def knows(self, name: str) -> bool:
        is_npu = (
            name.startswith("accel")
            or (self._host.sys / "bus/pci/devices" / name.lower() / "accel").exists()
        )
        return is_npu == (self.gauge is Gauge.VPU)

    def find(self, name: str) -> Accelerator:
        wanted = name.partition("-")[0]  # Intel's device plugin numbers the shares: card0-3
        for folder, nodes in self._devices().items():
            if wanted in nodes or wanted.lower() == folder.name:
                if is_nvidia(folder):
                    raise ReadError("name an NVIDIA GPU by its index or UUID")
                return self._open(folder, nodes)
        raise ReadError(f"no {name} in {self._class}")

    def used_by(self, pids: Sequence[int]) -> list[Accelerator]:
        opened = {number for pid in pids for _, number in self._host.open_devices(pid).values()}
        return [
            self._open(folder, nodes)
            for folder, nodes in (self._devices().items() if opened else ())
            if opened.intersection(nodes.values()) and not is_nvidia(folder)
        ]

    def _devices(self) -> dict[Path, dict[str, int]]:
        """The device number of each node of each device."""
        devices: dict[Path, dict[str, int]] = {}
        for node in self._class.glob("*"):
            if _NODE.fullmatch(node.name):
                major, minor = map(int, read(node / "dev").split(b":"))
                folder = (node / "device").resolve()
                devices.setdefault(folder, {})[node.name] = os.makedev(major, minor)
        return devices

    def _open(self, folder: Path, nodes: dict[str, int]) -> Accelerator:
        if (folder / "npu_busy_time_us").exists():
            return IntelNpu(folder)
        engines = Engines(self._host, folder.name, set(nodes.values()), self.gauge)
        return AmdGpu(folder, engines) if (folder / "gpu_busy_percent").exists() else engines


def is_nvidia(folder: Path) -> bool:
    """These are read through NVML, or as a Jetson, whose host1x driver is named just `drm`."""
    return (folder / "driver").resolve().name in ("nvidia", "nv_platform", "drm")
