import sys

import pytest

from dispatcher.lab import Cgroup, wait_for
from dispatcher.load import Host, process
from dispatcher.model.load import Gauge


def test_descendants_count_against_the_limits_of_their_cgroup(rig, lab):
    cgroup = Cgroup(lab, "tree", cpu=0.4, memory=128 << 20)
    child = f"{sys.executable} -Sc 'x = b\"x\" * (64 << 20)\nwhile True: pass'"
    parent = lab.spawn(cgroup.wrap(["sh", "-c", f"({child}; true); true"]), name="tree")
    wait_for(lambda: cgroup.cpu_seconds)
    rig.watch({"pid": parent.pid})
    loads = rig.until(lambda known: known["cpu"] > 0.5 and 0.5 < known["memory"] < 0.8)
    assert loads.size[0, [Gauge.CPU, Gauge.MEMORY]] == pytest.approx([0.4, 128 << 20])


@pytest.mark.parametrize("kernel_lists_children", [True, False])
def test_children_that_come_and_go_count_once(lab, monkeypatch, kernel_lists_children):
    monkeypatch.setattr(process, "_KERNEL_LISTS_CHILDREN", kernel_lists_children)
    script = """if True:
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        def step(name):
            print(name, flush=True)
            signal.sigwait([signal.SIGUSR1])
        def burn():
            if not (pid := os.fork()):
                while time.process_time() < 0.2: pass
                os._exit(0)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        step("started")
        burn(); step("seen")
        os.wait(); step("reaped")
        burn(); os.wait(); step("unseen")
    """
    parent = lab.spawn([sys.executable, "-Sc", script], name="parent")
    meter, seconds = process.ProcessMeter(Host(), parent.pid), []
    for now, step in enumerate(["started", "seen", "reaped", "unseen"]):
        wait_for(lambda step=step: step in parent.log)
        if cpu := meter.read(now).values.get(Gauge.CPU):
            seconds.append(cpu.usage * cpu.size)
        parent.send_signal(10)
    assert seconds == pytest.approx([0.2, 0, 0.2], abs=0.05)


def test_a_process_that_has_ended_is_unknown_not_idle(rig, lab):
    sleeper = lab.spawn("sleep 60", name="sleep")
    rig.watch({"pid": sleeper.pid})
    rig.until(lambda known: known["cpu"] == 0)
    sleeper.kill()
    loads = rig.problem("not running")
    assert not {"cpu", "memory"} & loads.known(0).keys()
    assert loads.expected[0, Gauge.CPU]
