"""Stands in for NVIDIA's driver, behind the real pynvml's names and errors."""

import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

GIB = 1 << 30


@dataclass(eq=False)
class Gpu:
    uuid: str
    minor: int = 0
    busy: int | None = 0
    encoder: int | None = 0
    decoder: int | None = 0
    used: int = 0
    total: int = 16 * GIB
    pids: tuple[int, ...] = ()
    instances: list["Gpu"] = field(default_factory=list)
    error: int | None = None
    hang: threading.Event | None = None

    def get(self, name):
        if self.hang:
            self.hang.wait()
        if self.error or (value := getattr(self, name)) is None:
            raise pynvml.NVMLError(self.error or pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value


def install(monkeypatch, gpus):
    def by_uuid(uuid):
        for gpu in (each for whole in gpus for each in [whole, *whole.instances]):
            if gpu.uuid == uuid:
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def item(items, index, error):
        if index >= len(items):
            raise pynvml.NVMLError(error)
        return items[index]

    functions = {
        "Count": lambda: len(gpus),
        "HandleByIndex": lambda index: item(gpus, index, pynvml.NVML_ERROR_INVALID_ARGUMENT),
        "HandleByUUID": by_uuid,
        "UUID": lambda gpu: gpu.uuid,
        "MinorNumber": lambda gpu: gpu.minor,
        "UtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=gpu.get("busy")),
        "EncoderUtilization": lambda gpu: [gpu.get("encoder"), 100_000],
        "DecoderUtilization": lambda gpu: [gpu.get("decoder"), 100_000],
        "MemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(
            total=gpu.total, used=gpu.get("used"), free=gpu.total - gpu.used
        ),
        "MaxMigDeviceCount": lambda gpu: 7 if gpu.instances else 0,
        "MigDeviceHandleByIndex": lambda gpu, slot: item(
            gpu.instances, slot, pynvml.NVML_ERROR_NOT_FOUND
        ),
        "ComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.pids],
        "GraphicsRunningProcesses": lambda gpu: [],
    }
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)
