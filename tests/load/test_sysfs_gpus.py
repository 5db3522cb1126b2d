"""Jetson, AMD and Intel devices, as trees of files in the layouts that their drivers document."""

import os

import pytest

from dispatcher.load import Host, monitor
from dispatcher.load.gpu.drm import Drm
from dispatcher.load.gpu.jetson import Jetson
from dispatcher.load.meter import ReadError
from dispatcher.model.load import Gauge
from tests.load.rig import Rig, write

NODE = "/dev/full"  # what clients have open, in place of /dev/dri/renderD128
ADDRESS = "0000:03:00.0"
GIB = 1 << 30


@pytest.fixture
def host(tmp_path):
    (tmp_path / "proc/self/ns").mkdir(parents=True)
    (tmp_path / "proc/self/ns/pid").symlink_to("pid:[4026531836]")
    return Host(proc=tmp_path / "proc", sys=tmp_path / "sys", dev=tmp_path)


def plug(host, *nodes, files=None):
    """A PCI device. Its last node is the one that clients open."""
    folder, number = host.sys / "devices/pci" / ADDRESS, os.stat(NODE).st_rdev  # noqa: PTH116
    write(folder, {"power/runtime_status": "active"} | (files or {}))
    for node in nodes:
        dev = f"{os.major(number)}:{os.minor(number)}" if node == nodes[-1] else "226:0"
        write(host.sys / "class", {f"{node}/dev": dev})
        (host.sys / "class" / node / "device").symlink_to(folder)
    return folder


def client(host, pid, fields):
    lines = [f"drm-{key}:\t{value}" for key, value in fields.items()]
    write(host.proc, {f"{pid}/fdinfo/4": "\n".join(["pos:\t0", *lines])})
    if not (folder := host.proc / f"{pid}/fd").exists():
        folder.mkdir()
        (folder / "4").symlink_to(NODE)


def usage(device, now):
    return {key.label: round(value.usage, 3) for key, value in device.read(now).values.items()}


AMD = {
    "gpu_busy_percent": 40,
    "mem_info_vram_used": 2 * GIB,
    "mem_info_vram_total": 8 * GIB,
}


@pytest.mark.parametrize("name", ["card1", "renderD128", "card1-3", ADDRESS])
def test_an_amd_gpu_by_any_name(rig, host, name):
    plug(host, "drm/card1", "drm/renderD128", files=AMD | {"vcn_busy_percent": 95})
    rig.watch({"gpu": name})
    expected = {"gpu": 0.4, "gpuMemory": 0.25, "encoder": 0.95, "decoder": 0.95}
    rig.until(lambda known: known.items() >= expected.items())


def test_an_older_amd_driver_gives_its_video_engines_by_client(host):
    plug(host, "drm/renderD128", files=AMD)
    gpu = Drm(host).find("renderD128")
    for now in (0, 1):
        client(host, 10, {"client-id": 1, "engine-gfx": "5 ns", "engine-dec": f"{now * 6}00000000"})
        reading = usage(gpu, now)
    assert reading == {"gpu": 0.4, "gpuMemory": 0.25, "decoder": 0.6}


def test_a_sleeping_amd_gpu_is_not_woken(host):
    folder = plug(host, "drm/renderD128", files=AMD | {"power/runtime_status": "suspended"})
    write(folder, {"gpu_busy_percent": "unreadable"})
    assert usage(Drm(host).find("renderD128"), 0)["gpu"] == 0


def test_a_read_that_blocks_stalls_nothing_else(rig, host):
    fifo = plug(host, "drm/renderD128", files=AMD) / "gpu_busy_percent"
    fifo.unlink()
    os.mkfifo(fifo)
    rig.watch({"gpu": "renderD128"}, {"pid": os.getpid()})
    loads = rig.until(lambda known: "cpu" in known and "nodeCpu" in known, row=1)
    assert "gpu" not in loads.known(0)
    assert loads.expected[0, Gauge.GPU]
    os.close(os.open(fifo, os.O_RDWR))  # lets the thread go


def test_i915_clients_add_up_and_a_shared_descriptor_counts_once(host):
    def i915(number, render, video):
        return {
            "client-id": number,
            "engine-render": f"{render * 10**7} ns",
            "engine-copy": f"{render * 10**8} ns",
            "engine-video": f"{video * 10**7} ns",
            "engine-capacity-video": 2,
        }

    plug(host, "drm/renderD128")
    gpu = Drm(host).find("renderD128")

    def step(now, first, second):
        for pid, fields in {10: i915(1, *first), 11: i915(1, *first), 12: i915(2, *second)}.items():
            client(host, pid, fields)
        return usage(gpu, now)

    assert step(0, (500, 0), (0, 0)) == {}
    assert step(1, (520, 100), (10, 80)) == {"gpu": 0.3, "encoder": 0.9, "decoder": 0.9}
    assert step(2, (515, 100), (20, 80))["gpu"] == 0.1  # a counter may dip
    assert step(3, (525, 100), (20, 80))["gpu"] == 0.05


def test_xe_counts_in_cycles_and_a_new_client_is_noticed(host):
    plug(host, "drm/renderD128")
    gpu = Drm(host).find("renderD128")
    assert usage(gpu, 0) == {"gpu": 0}
    for now in (1, 2):
        client(host, 10, {"client-id": 1, "cycles-ccs": 300 * now, "total-cycles-ccs": 400 * now})
        reading = usage(gpu, now)
    assert reading == {"gpu": 0.75}


def test_a_driver_without_client_statistics_is_unknown_not_idle(host):
    plug(host, "drm/renderD128")
    client(host, 10, {})
    with pytest.raises(ReadError, match="does not report"):
        Drm(host).find("renderD128").read(0)


def test_hidden_clients_are_unknown_not_idle(host):
    plug(host, "drm/renderD128")
    (host.proc / "self/ns/pid").unlink()
    (host.proc / "self/ns/pid").symlink_to("pid:[4026532301]")
    with pytest.raises(ReadError, match="PID namespace"):
        Drm(host).find("renderD128").read(0)


def test_an_intel_npu(host):
    folder = plug(host, "accel/accel0", files={"npu_busy_time_us": 7_000_000})
    npu = Drm(host, npus=True).find("accel0")
    assert usage(npu, 0) == {}
    write(folder, {"npu_busy_time_us": 7_650_000})
    assert usage(npu, 1) == {"vpu": 0.65}


def test_an_amd_npu_is_found_from_its_client(host):
    plug(host, "accel/accel0")
    client(host, 10, {"client-id": 1, "engine-npu-amdxdna": "0 ns"})
    assert Drm(host, npus=True).used_by([11]) == []
    (npu,) = Drm(host, npus=True).used_by([10])
    npu.read(0)
    client(host, 10, {"client-id": 1, "engine-npu-amdxdna": "500000000 ns"})
    assert usage(npu, 1) == {"vpu": 0.5}


def test_hardware_that_appears_later_is_found(host, monkeypatch):
    monkeypatch.setattr(monitor, "HARDWARE_PERIOD", 0.05)
    client(host, os.getpid(), {})
    rig = Rig(host)
    try:
        rig.watch({"pid": os.getpid()})
        assert not rig.sample().expected[0, Gauge.GPU]
        plug(host, "drm/renderD128", files=AMD)
        rig.until(lambda known: known["gpu"] == 0.4)
    finally:
        rig.close()


@pytest.mark.parametrize(("chip", "name"), [("ga10b", "tegra::1"), ("gpu", "0")])
def test_a_jetson_is_read_from_sysfs_not_nvml(host, chip, name):
    loads = {"15340000.vic": 999, f"17000000.{chip}": 350}
    write(host.sys, {f"class/devfreq/{each}/device/load": load for each, load in loads.items()})
    rig = Rig(host)
    try:
        rig.watch({"gpu": name})
        rig.until(lambda known: known["gpu"] == 0.35)
    finally:
        rig.close()


def test_a_missing_device_is_named(rig, host):
    assert not Jetson(host).present()
    rig.watch({"gpu": "card7"}, {"gpu": "accel0"}, {"gpu": "tegra"})
    assert rig.problem("no card7").expected[0, Gauge.GPU]
    assert rig.problem("no accel0", row=1).expected[1, Gauge.VPU]
    assert rig.problem("no Jetson", row=2).expected[2, Gauge.GPU]
