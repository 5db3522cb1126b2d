"""The daemon rewrites a next hop while packets read it, and may be preempted at any point."""

import ctypes

from dispatcher.datapath.bindings import Hop, NextHops

UNRESOLVED, READY = 0, 3
MACS = bytes(range(1, 13))


class Watched:
    """A binding's hop, which notes what a packet would see before each write."""

    def __init__(self):
        vars(self).update(hop=self, macs=(ctypes.c_uint32 * 3)(), state=UNRESOLVED, seen=set())

    def __setattr__(self, name, value):
        self.seen.add((self.state, bytes(self.macs)))
        vars(self)[name] = value


def test_a_hop_is_never_ready_without_its_macs():
    record, address = Watched(), bytes(16)
    hops = NextHops([record])
    hops.add(address, 0)
    for macs, state in [(MACS, READY), (bytes(12), UNRESOLVED), (MACS, READY)]:
        hops.set_hop(address, Hop(macs, 2, 1500, state))
        assert record.state == state
    assert {macs for state, macs in record.seen if state == READY} == {MACS}
