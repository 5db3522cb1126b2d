import os
import sys
from pathlib import Path

import pytest

from dispatcher.lab import Cgroup
from dispatcher.load import Host
from dispatcher.load.cgroup import CgroupMeter
from dispatcher.model.load import Gauge
from tests.load.rig import write

ROOT = Host().cgroups
UNIFIED = (ROOT / "cgroup.controllers").exists()
SPIN = [sys.executable, "-Sc", "while True: pass"]
MIB = 1 << 20


def hold(mebibytes):
    return [sys.executable, "-Sc", f"import time; x = b'x' * ({mebibytes} << 20); time.sleep(60)"]


def family(lab, **limits):
    """A parent with these limits, and two children with looser ones."""
    parent = Cgroup(lab, "parent", **limits)
    if UNIFIED:
        Path(f"{ROOT}{parent.path}/cgroup.subtree_control").write_text("+cpu +memory")
    return [Cgroup(lab, f"parent/{name}", memory=1024 * MIB) for name in "ab"]


def join(lab, hierarchy, cgroup, settings=None):
    """Make the cgroup in one more hierarchy of version 1, and give its folder."""
    folder = Path(f"{ROOT}{'' if UNIFIED else '/' + hierarchy}{cgroup.path}")
    if not UNIFIED:
        lab.remove_cgroup_at_exit(folder)
        folder.mkdir()
    for name, value in (settings or {}).items():
        (folder / name).write_text(value)
    return folder


def test_a_cgroup_at_its_limit_is_full_on_an_idle_host(rig, lab):
    busy, idle = Cgroup(lab, "busy", cpu=0.1), Cgroup(lab, "idle", cpu=0.5)
    lab.spawn(busy.wrap(SPIN), name="spin")
    rig.watch({"cgroup": busy.path}, {"cgroup": idle.path})
    loads = rig.until(lambda known: known["cpu"] > 1.2)  # throttled, so more than full
    assert loads.size[0, Gauge.CPU] == pytest.approx(0.1)
    assert rig.until(lambda known: known["cpu"] == 0, row=1).size[1, Gauge.CPU] == 0.5


def test_part_of_a_limit_reads_as_that_part(rig, lab):
    paced = """if True:
        import time
        while True:
            end = time.process_time() + 0.004
            while time.process_time() < end: pass
            time.sleep(0.04 - time.monotonic() % 0.04)
    """
    cgroup = Cgroup(lab, "paced", cpu=0.2)
    lab.spawn(cgroup.wrap([sys.executable, "-Sc", paced]), name="paced")
    rig.watch({"cgroup": cgroup.path})
    rig.until(lambda known: 0.45 < known["cpu"] < 0.6)


def test_a_sibling_uses_up_the_quota_of_their_parent(rig, lab):
    quiet, noisy = family(lab, cpu=0.1, memory=512 * MIB)
    lab.spawn(noisy.wrap(SPIN), name="spin")
    rig.watch({"cgroup": quiet.path}, {"cgroup": noisy.path})
    rig.until(lambda known: "cpu" in known, row=1)
    loads = rig.until(lambda known: known["cpu"] >= 1)
    assert loads.size[0, Gauge.CPU] == pytest.approx(0.1)
    assert loads.device[0, Gauge.CPU] == loads.device[1, Gauge.CPU] > 0


def test_a_sibling_uses_up_the_memory_of_their_parent(rig, lab):
    quiet, noisy = family(lab, memory=64 * MIB)
    lab.spawn(noisy.wrap(hold(40)), name="hold")
    rig.watch({"cgroup": quiet.path})
    assert rig.until(lambda known: known["memory"] > 0.6).size[0, Gauge.MEMORY] == 64 * MIB


def test_page_cache_is_not_memory_in_use(rig, lab):
    cgroup, file = Cgroup(lab, "cache", memory=64 * MIB), f"/var/tmp/{lab.directory.name}"
    rig.watch({"cgroup": cgroup.path})
    fill = f"dd if=/dev/zero of={file} bs=1M count=50 conv=fsync; cat {file} {file} >/dev/null"
    try:
        lab.run(cgroup.wrap(["sh", "-ec", fill]))
        counter = f"{cgroup.path}/memory.current" if UNIFIED else None
        counter = counter or f"/memory{cgroup.path}/memory.usage_in_bytes"
        assert int(Path(f"{ROOT}{counter}").read_text()) > 45 * MIB
        assert CgroupMeter(Host(), cgroup.path).read(0).values[Gauge.MEMORY].usage < 0.2
        lab.spawn(cgroup.wrap(hold(40)), name="hold")
        rig.until(lambda known: 0.6 < known["memory"] < 0.85)
    finally:
        Path(file).unlink()


def test_a_neighbour_on_the_same_core_shows_as_pressure(rig, lab):
    core, cgroup = str(min(os.sched_getaffinity(0))), Cgroup(lab, "pinned")
    cpuset = join(lab, "cpuset", cgroup, {"cpuset.cpus": core, "cpuset.mems": "0"})
    victim = lab.spawn(cgroup.wrap(SPIN), name="victim")
    for folder in (cpuset, join(lab, "unified", cgroup)):
        (folder / "cgroup.procs").write_text(str(victim.pid))
    lab.spawn(["taskset", "-c", core, *SPIN], name="neighbour")
    rig.watch({"cgroup": cgroup.path})
    # It gets half of its one core, and waits for the other half.
    assert rig.until(lambda known: known["cpu"] > 0.9).size[0, Gauge.CPU] == 1


def test_a_cgroup_is_unknown_until_it_exists(rig, lab):
    rig.watch({"cgroup": f"{lab.directory.name}-late"})
    loads = rig.problem("not found")
    assert "cpu" not in loads.known(0)
    assert loads.expected[0, Gauge.CPU]
    Cgroup(lab, "late", cpu=0.5)
    rig.until(lambda known: known["cpu"] == 0)


def test_services_share_a_cgroup_however_they_spell_it(rig, lab):
    cgroup = Cgroup(lab, "shared", cpu=0.5)
    rig.watch({"cgroup": cgroup.path})
    rig.until(lambda known: "cpu" in known)
    rig.watch({"cgroup": cgroup.path[1:] + "//"}, name="other", first=1)
    loads = rig.sample()
    assert loads.known(1)["cpu"] == 0
    assert loads.device[0, Gauge.CPU] == loads.device[1, Gauge.CPU] > 0
    rig.call(rig.monitor.forget, "app")
    assert (rig.sample().known(0), rig.sample().known(1)["cpu"]) == ({}, 0)


def test_the_kernels_version_2_files_are_read(lab):
    cgroup = Cgroup(lab, "v2")
    folder = join(lab, "unified", cgroup)
    meter = CgroupMeter(Host(cgroups=folder.parent), cgroup.path)
    meter.read(0)
    burn = "import time\nwhile time.process_time() < 0.1: pass"
    lab.run(["sh", "-c", f'echo $$ >{folder}/cgroup.procs; exec {sys.executable} -Sc "{burn}"'])
    usage, cores, _ = meter.read(1).values[Gauge.CPU]
    assert usage * cores > 0.08


def test_version_2_limits_and_thrashing(tmp_path):
    """From files, because a host's controllers are all on one version or the other."""

    def pod(used, throttled, stalled):
        return {
            "a/pod/cpu.stat": f"usage_usec {used}\nnr_throttled 0\nthrottled_usec {throttled}",
            "a/pod/memory.pressure": f"some avg10=0 total={stalled}\nfull avg10=0 total={stalled}",
        }

    limits = {
        "cgroup.controllers": "cpu cpuset memory",
        "a/cpu.max": "max 100000",
        "a/cpuset.cpus.effective": "3",
        "a/pod/cpu.max": "150000 100000",
        "a/pod/memory.max": "max",
        "a/pod/memory.high": 1000,
        "a/pod/memory.current": 900,
        "a/pod/memory.stat": "anon 400\nfile_mapped 100\ninactive_file 200\nactive_file 300",
    }
    write(tmp_path, limits | pod(0, 0, 0))
    meter = CgroupMeter(Host(cgroups=tmp_path), "/a/pod")
    assert meter.read(0).values == {Gauge.MEMORY: (0.5, 1000, "/a/pod")}
    write(tmp_path, pod(500_000, 250_000, 250_000) | {"a/pod/memory.current": 950})
    assert meter.read(1).values == {
        Gauge.CPU: (0.75, 1, "/a/pod"),
        Gauge.MEMORY: (1.25, 1000, "/a/pod"),
    }
