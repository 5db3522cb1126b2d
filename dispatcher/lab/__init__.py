"""Hosts in network namespaces: one builder for the demo, the tests and the benchmarks."""

from dispatcher.lab.cgroup import Cgroup
from dispatcher.lab.dispatcher import Dispatcher
from dispatcher.lab.echo import Answer, Echo, Session
from dispatcher.lab.host import Host
from dispatcher.lab.lab import Lab, LabError, Process, wait_for
from dispatcher.lab.network import Lan, add_pod
from dispatcher.lab.site import VIP, VIP6, Site

__all__ = [
    "VIP",
    "VIP6",
    "Answer",
    "Cgroup",
    "Dispatcher",
    "Echo",
    "Host",
    "Lab",
    "LabError",
    "Lan",
    "Process",
    "Session",
    "Site",
    "add_pod",
    "wait_for",
]
