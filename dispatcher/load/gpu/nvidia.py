"""NVIDIA GPUs and MIG instances, through NVML."""

import os
import re
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from dispatcher.load.gpu.meters import Accelerator
from dispatcher.load.host import Host
from dispatcher.load.meter import ReadError, Reading, Value
from dispatcher.model.load import Gauge

MAJOR = 195  # of /dev/nvidia0, and so on
CONTROL_MINORS = {254, 255}  # nvidia-modeset and nvidiactl

_starting = threading.Lock()


@cache  # a failure is not cached, so it is tried again
def _start() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise ReadError(f"NVML does not start: {error}") from None
    return pynvml


def _nvml() -> Any:
    with _starting:
        return _start()


class Gpu:
    """The whole device's figures. NVML's figures for each process are wrong on a shared GPU."""

    period = 0.1

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.name: str = _nvml().nvmlDeviceGetUUID(handle)

    def read(self, now: float) -> Reading:
        nvml, handle, reading = _nvml(), self._handle, Reading()
        for gauge in (Gauge.GPU, Gauge.GPU_MEMORY, Gauge.ENCODER, Gauge.DECODER):
            try:
                if gauge is Gauge.GPU:
                    reading.add(gauge, nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
                elif gauge is Gauge.ENCODER:
                    reading.add(gauge, nvml.nvmlDeviceGetEncoderUtilization(handle)[0] / 100)
                elif gauge is Gauge.DECODER:
                    reading.add(gauge, nvml.nvmlDeviceGetDecoderUtilization(handle)[0] / 100)
                elif (memory := nvml.nvmlDeviceGetMemoryInfo(handle)).total:
                    reading.values[gauge] = Value(1 - memory.free / memory.total, memory.total)
            except nvml.NVMLError as error:
                # MIG instances give no utilisation, and many GPUs have no encoder.
                absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT)
                if gauge is Gauge.GPU or error.value not in absent:
                    reading.refuse(gauge, f"NVML gives no {gauge.label} reading: {error}")
        return reading


class Nvidia:
    name = "NVIDIA"
    gauge = Gauge.GPU

    def __init__(self, host: Host) -> None:
        self._host = host

    def present(self) -> bool:
        return (self._host.dev / "nvidiactl").exists()

    def knows(self, name: str) -> bool:
        return name.isdigit() or name.startswith(("GPU-", "MIG-", "nvidia"))

    def find(self, name: str) -> Accelerator:
        nvml = _nvml()
        try:
            if name.isdigit():
                return Gpu(nvml.nvmlDeviceGetHandleByIndex(int(name)))
            if node := re.match(r"nvidia(\d+)", name):
                return Gpu(_by_minor()[int(node[1])])
            return Gpu(nvml.nvmlDeviceGetHandleByUUID(name))
        except (KeyError, nvml.NVMLError_NotFound, nvml.NVMLError_InvalidArgument):
            raise ReadError("NVML knows no such GPU") from None

    def used_by(self, pids: Sequence[int]) -> list[Accelerator]:
        opened = {pid: minors for pid in pids if (minors := self._open_minors(pid))}
        if not opened:
            return []
        minors = set().union(*opened.values())
        gpus = [handle for minor, handle in _by_minor().items() if minor in minors]
        handles = [part for handle in gpus for part in _instances(handle) or [handle]]
        # CUDA opens every GPU that it can see, so only NVML can say which of several is in use.
        # Its PIDs are the host's: in another namespace the same numbers mean other processes.
        if len(handles) > 1:
            if not self._host.sees_every_process():
                raise ReadError("can't tell which GPU is in use from this PID namespace; set gpu")
            handles = [handle for handle in handles if opened.keys() & _users(handle)]
        return [Gpu(handle) for handle in handles]

    def _open_minors(self, pid: int) -> set[int]:
        numbers = [number for _, number in self._host.open_devices(pid).values()]
        return {os.minor(each) for each in numbers if os.major(each) == MAJOR} - CONTROL_MINORS


def _by_minor() -> dict[int, Any]:
    nvml, handles = _nvml(), {}
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            handles[nvml.nvmlDeviceGetMinorNumber(handle)] = handle
        except nvml.NVMLError:
            continue  # lost, or not ours to see
    return handles


def _instances(handle: Any) -> list[Any]:
    """The GPU's MIG instances."""
    nvml, instances = _nvml(), []
    try:
        slots = nvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    except nvml.NVMLError_NotSupported:
        return []
    for slot in range(slots):
        try:
            instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
        except (nvml.NVMLError_NotFound, nvml.NVMLError_NotSupported):
            continue
    return instances


def _users(handle: Any) -> set[int]:
    nvml = _nvml()
    processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    try:
        graphics = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    except nvml.NVMLError_NotSupported:
        graphics = []
    return {process.pid for process in processes + graphics}
