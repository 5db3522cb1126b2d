import os
import sys
import threading

import pynvml
import pytest

from dispatcher.lab import wait_for
from dispatcher.load import Host, lanes
from dispatcher.load.gpu import nvidia
from dispatcher.load.gpu.meters import NameFinder
from dispatcher.load.meter import ReadError
from dispatcher.model.load import Gauge
from tests.load import fake_nvml
from tests.load.fake_nvml import GIB, Gpu

ASK = [sys.executable, "-c", "import dispatcher.load as l; print(l.Host().sees_every_process())"]


@pytest.fixture
def gpus(monkeypatch):
    gpus = [Gpu("GPU-aaaa", minor=5), Gpu("GPU-bbbb", minor=7)]
    fake_nvml.install(monkeypatch, gpus)
    monkeypatch.setattr(nvidia, "MAJOR", os.major(os.stat("/dev/zero").st_rdev))  # noqa: PTH116
    monkeypatch.setattr(NameFinder, "period", 0.1)
    nvidia._start.cache_clear()
    yield gpus
    nvidia._start.cache_clear()


@pytest.fixture
def host(gpus, tmp_path):
    (tmp_path / "nvidiactl").touch()
    return Host(dev=tmp_path, sys=tmp_path)


def user_of(lab, *nodes):
    """A real process with these open: /dev/zero stands for the first GPU, /dev/full the second."""
    opens = " ".join(f"{number}<{node}" for number, node in enumerate(nodes, 3))
    user = lab.spawn(["sh", "-c", f"exec {opens}; echo open; exec sleep 60"], name="user")
    wait_for(lambda: user.log)
    return user.pid


def test_a_full_encoder_shows_beside_an_easy_gpu(rig, gpus):
    vars(gpus[0]).update(busy=25, encoder=100, decoder=10, used=4 * GIB)
    rig.watch({"gpu": 0})
    loads = rig.until(lambda known: known["encoder"] == 1)
    assert loads.known(0).items() >= {"gpu": 0.25, "gpuMemory": 0.25, "decoder": 0.1}.items()
    assert loads.size[0, [Gauge.GPU, Gauge.GPU_MEMORY]].tolist() == [1, 16 * GIB]


def test_a_gpu_with_no_encoder_is_not_expected_to_report_one(rig, gpus):
    gpus[0].encoder = None
    rig.watch({"gpu": 0})
    assert not rig.until(lambda known: "gpu" in known).expected[0, Gauge.ENCODER]


def test_backends_that_share_a_gpu_share_its_number_whatever_they_call_it(rig):
    names = ["0", "GPU-aaaa", ["GPU-aaaa::0", "GPU-aaaa::3"], "nvidia5/vgpu1", "GPU-bbbb::0"]
    rig.watch(*({"gpu": name} for name in names))
    for row in range(len(names)):
        loads = rig.until(lambda known: "gpu" in known, row)
    *shared, other = loads.device[: len(names), Gauge.GPU]
    assert len(set(shared)) == 1
    assert 0 < shared[0] != other
    assert (loads.size[: len(names), Gauge.GPU] == 1).all()


def test_several_gpus_count_as_one_larger(rig, gpus):
    gpus[0].busy, gpus[1].busy = 80, 40
    rig.watch({"gpu": [0, 1]})
    assert rig.until(lambda known: known["gpu"] == 0.6).size[0, Gauge.GPU] == 2


def test_a_mig_instance_has_memory_and_an_unknown_utilisation(rig, gpus):
    instance = Gpu("MIG-cccc", busy=None, encoder=None, decoder=None, used=GIB, total=4 * GIB)
    gpus[0].instances = [instance]
    rig.watch({"gpu": "MIG-cccc"})
    loads = rig.problem("NVML gives no gpu reading: Not Supported")
    assert loads.known(0)["gpuMemory"] == 0.25
    assert "gpu" not in loads.known(0)
    assert loads.expected[0, Gauge.GPU]


def test_a_gpu_that_fails_is_unknown_until_it_recovers(rig, gpus):
    rig.watch({"gpu": 0})
    rig.until(lambda known: known["gpu"] == 0)
    gpus[0].error = pynvml.NVML_ERROR_GPU_IS_LOST
    assert "gpu" not in rig.problem("GPU is lost").known(0)
    gpus[0].error = None
    rig.until(lambda known: known["gpu"] == 0)


def test_a_gpu_that_hangs_goes_stale_and_the_rest_go_on(rig, gpus, monkeypatch):
    monkeypatch.setattr(lanes, "GRACE", 0.3)
    rig.watch({"gpu": 0}, {"gpu": 1})
    rig.until(lambda known: "gpu" in known)
    gpus[0].hang = threading.Event()
    try:
        loads = rig.until(lambda known: "gpu" not in known)
        assert loads.expected[0, Gauge.GPU]
        assert any("stale" in problem for problem in rig.problems(0))
        gpus[1].busy = 50
        rig.until(lambda known: known["gpu"] == 0.5 and "nodeCpu" in known, row=1)
    finally:
        gpus[0].hang.set()
    rig.until(lambda known: "gpu" in known)


def test_a_driver_that_is_loaded_late_is_picked_up(rig, monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    with monkeypatch.context() as patch:
        patch.setattr(pynvml, "nvmlInit", refuse)
        rig.watch({"gpu": 0}, {"gpu": 9})
        assert rig.problem("NVML does not start: Driver Not Loaded").expected[0, Gauge.GPU]
    rig.until(lambda known: "gpu" in known)
    rig.problem("gpu 9: NVML knows no such GPU", row=1)


def test_a_backend_gets_the_one_gpu_that_it_has_open(rig, gpus, lab):
    gpus[1].busy = 70
    rig.watch({"pid": user_of(lab)}, {"pid": user_of(lab, "/dev/full")})
    loads = rig.until(lambda known: known["gpu"] == 0.7, row=1)
    assert not loads.expected[0, Gauge.GPU]


def test_of_several_open_gpus_nvml_says_which_is_in_use(host, gpus, lab, monkeypatch):
    monkeypatch.setattr(Host, "sees_every_process", lambda _: True)
    pid = user_of(lab, "/dev/zero", "/dev/full")
    gpus[1].pids = (pid,)
    assert [gpu.name for gpu in nvidia.Nvidia(host).used_by([pid])] == ["GPU-bbbb"]


def test_pids_of_another_namespace_are_not_believed(host, gpus, lab, monkeypatch):
    monkeypatch.setattr(Host, "sees_every_process", lambda _: False)
    none, one = user_of(lab), user_of(lab, "/dev/zero")
    both = user_of(lab, "/dev/zero", "/dev/full")
    gpus[1].pids = (none, one, both)  # by chance, the numbers of the host's processes
    driver = nvidia.Nvidia(host)
    assert driver.used_by([none]) == []
    assert [gpu.name for gpu in driver.used_by([one])] == ["GPU-aaaa"]
    with pytest.raises(ReadError, match="PID namespace"):
        driver.used_by([both])


def test_a_pid_namespace_of_our_own_is_noticed(lab):
    assert lab.run(["unshare", "--pid", "--fork", *ASK]).stdout == "False\n"
