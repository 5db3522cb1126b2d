"""What a node makes of a peer's reports."""

from dataclasses import replace

import numpy as np

from dispatcher.model.plan import Counts, Delivery, Member
from dispatcher.pool.census import Census
from dispatcher.pool.messages import Report
from dispatcher.pool.reports import BACKEND
from tests.placement.bench import roster


def test_a_report_that_crosses_a_hand_off_does_not_uncount_it():
    theirs = roster([{"node": "peer"}])
    member = Member(1, theirs.service.backends[0], Delivery.PEER, identity=7)
    census, counts = Census(), Counts(*np.zeros((8, 2), np.int64))
    census.watch(replace(theirs, members=(member,)))

    def counted(*, handed_off, reported):
        counts.sessions[1] = handed_off
        backends = np.zeros(1, BACKEND)
        backends["identity"], backends["sessions"] = 7, reported
        report = Report(backends=backends.tobytes(), is_entry=False, interval=0.1)
        census.receive("peer", report, counts)
        return census.widen(counts, np.ones(2, bool), living=["peer"])[0].sessions[1]

    assert counted(handed_off=3, reported=2) == 3
    assert counted(handed_off=3, reported=5) == 5
    assert [counted(handed_off=3, reported=2) for _ in range(2)] == [3, 2]
