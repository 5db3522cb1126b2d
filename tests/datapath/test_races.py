"""Two CPUs at once. A race is lost only now and then, so each is run many times."""

import multiprocessing
import os

import pytest

from tests.datapath.bench import MAX_FLOWS, client
from tests.datapath.frames import ACK, SYN, Ends

ROUNDS = 20
STRIDE = 16  # frames, after which the CPUs wait for each other


def race(bench, *scripts):
    """Run each script's frames through XDP on a CPU of its own, and return what became of them."""
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(2)

    def play(cpu, frames, result):
        os.sched_setaffinity(0, [cpu])
        sent = []
        for start in range(0, len(frames), STRIDE):
            together.wait(60)
            sent += map(bench.sandbox.xdp.run, frames[start : start + STRIDE])
        result.put([Ends.of(frame) for _, frame in sent])

    cpus, results = sorted(os.sched_getaffinity(0)), [fork.SimpleQueue() for _ in scripts]
    racers = [
        fork.Process(target=play, args=each, daemon=True)
        for each in zip((cpus[0], cpus[-1]), scripts, results, strict=True)
    ]
    for racer in racers:
        racer.start()
    outcomes = [each.get() for each in results]
    for racer in racers:
        racer.join()
    assert not bench.drops()
    return outcomes


def disagreements(one, other):
    return [(this, that) for this, that in zip(one, other, strict=True) if this != that]


@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_two_cpus_racing_for_one_flow_agree(bench, affinity):
    flows = [bench.flow(client(n // 4)).ends for n in range(MAX_FLOWS // 2)]
    frames = [ends.frame(flags) for ends in flows for flags in (SYN, ACK)]
    for _ in range(ROUNDS):
        bench.serve(backends=8, sessionAffinity=affinity)
        one, other = race(bench, frames, frames)
        assert not disagreements(one, other)
        assert bench.totals.flows == bench.totals.held == len(flows)
        visits = {
            (ends.source, seen.destination) for ends, seen in zip(flows, one[::2], strict=True)
        }
        assert bench.count("sessions").total() == len(flows if affinity == "None" else visits)
        bench.empty()


def test_a_new_clients_flows_on_two_cpus_reach_one_backend(bench):
    scripts = [
        [bench.flow(client(n), port).ends.frame(SYN) for n in range(MAX_FLOWS // 4)]
        for port in (5004, 5005)
    ]
    for _ in range(ROUNDS):
        bench.serve(backends=8, sessionAffinity="ClientIP")
        one, other = ([seen.destination for seen in each] for each in race(bench, *scripts))
        assert not disagreements(one, other)
        bench.empty()
