"""One side of a race. It runs in a process of its own, or the two would take turns at the GIL."""

import os
import time

from dispatcher.datapath.libbpf import Program

BEAT = 30e-6


def play(cpu, program_id, frames, start):
    """A frame on each beat of the clock. Neither side waits for the other, however late it is."""
    os.sched_setaffinity(0, [cpu])
    program, sent = Program.by_id(program_id), []
    for beat, frame in enumerate(frames):
        while time.monotonic() < start + beat * BEAT:
            pass
        sent.append(program.run(frame)[1])
    return sent
