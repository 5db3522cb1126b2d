"""Two CPUs at once. A race is lost only now and then, so each is run many times."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.datapath.bench import MAX_FLOWS, client
from tests.datapath.frames import ACK, SYN, Ends
from tests.datapath.racer import play

ROUNDS = 10


@pytest.fixture(scope="module")
def race():
    """Runs two lists of frames through XDP, each on a CPU of its own, and gives where they went."""

    def run(bench, *scripts):
        start = time.monotonic() + 0.01
        plays = [
            racers.submit(play, cpu, bench.sandbox.xdp.id, frames, start)
            for cpu, frames in zip((cpus[0], cpus[-1]), scripts, strict=True)
        ]
        outcomes = [list(map(Ends.of, each.result())) for each in plays]
        assert not bench.drops()
        return outcomes

    cpus = sorted(os.sched_getaffinity(0))
    # A fork can hang on a lock that one of gRPC's threads held.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as racers:
        list(racers.map(time.sleep, [0.1, 0.1]))  # starts both, before a test enters a namespace
        yield run


def disagreements(one, other):
    return [(this, that) for this, that in zip(one, other, strict=True) if this != that]


@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_two_cpus_racing_for_one_flow_agree(bench, race, affinity):
    flows = [bench.flow(client(n // 4)).ends for n in range(MAX_FLOWS // 2)]
    frames = [ends.frame(flags) for ends in flows for flags in (SYN, ACK)]
    for _ in range(ROUNDS):
        bench.serve(backends=8, sessionAffinity=affinity)
        one, other = race(bench, frames, frames)
        assert not disagreements(one, other)
        assert bench.totals.flows == bench.totals.held == len(flows)
        assert bench.count("attempts").total() == len(flows), "each is placed once"
        visits = {
            (ends.source, seen.destination) for ends, seen in zip(flows, one[::2], strict=True)
        }
        assert bench.count("sessions").total() == len(flows if affinity == "None" else visits)
        bench.empty()


def test_a_new_clients_flows_on_two_cpus_reach_one_backend(bench, race):
    scripts = [
        [bench.flow(client(n), port).ends.frame(SYN) for n in range(MAX_FLOWS // 4)]
        for port in (5004, 5005)
    ]
    for _ in range(ROUNDS):
        bench.serve(backends=8, sessionAffinity="ClientIP")
        one, other = ([seen.destination for seen in each] for each in race(bench, *scripts))
        assert not disagreements(one, other)
        bench.empty()
