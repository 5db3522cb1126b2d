"""The integrated GPU of an NVIDIA Jetson, for which NVML has no utilisation."""

from collections.abc import Sequence
from pathlib import Path

from dispatcher.load.gpu.meters import Accelerator
from dispatcher.load.host import Host, read
from dispatcher.load.meter import ReadError, Reading
from dispatcher.model.load import Gauge

# JetPack 6 calls it "gpu"; earlier releases name the chip.
_CHIPS = {".gpu", ".ga10b", ".gv11b", ".gp10b"}
_NODES = ("/dev/nvgpu/", "/dev/nvhost-gpu", "/dev/nvhost-ctrl-gpu")


class Jetson:
    """Both the driver and its one device. Its memory is the node's."""

    name = "tegra"
    gauge = Gauge.GPU
    period = 0.1

    def __init__(self, host: Host) -> None:
        self._host = host
        self._load: Path | None = None

    def present(self) -> bool:
        files = self._host.sys.glob("class/devfreq/*/device/load")
        self._load = next((file for file in files if file.parents[1].suffix in _CHIPS), None)
        return self._load is not None

    def knows(self, name: str) -> bool:
        if self._load is None:
            return name == self.name
        return name in (self.name, "0") or name.startswith("GPU-")

    def find(self, name: str) -> Accelerator:
        return self

    def used_by(self, pids: Sequence[int]) -> list[Accelerator]:
        paths = (path for pid in pids for path, _ in self._host.open_devices(pid).values())
        return [self] if any(path.startswith(_NODES) for path in paths) else []

    def read(self, now: float) -> Reading:
        if self._load is None:
            raise ReadError("this node has no Jetson GPU")
        reading = Reading()
        reading.add(Gauge.GPU, int(read(self._load)) / 1000)
        return reading
