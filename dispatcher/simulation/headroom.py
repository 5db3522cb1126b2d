"""Headroom itself: the real Placer steers the real C, which is handed each session's packets."""

from collections.abc import Callable
from ipaddress import IPv4Address
from itertools import count

import numpy as np

from dispatcher.datapath.sandbox import ACK, RST, SYN, Sandbox
from dispatcher.model.load import Gauge, Loads
from dispatcher.model.service import Backend, Port, Service
from dispatcher.placement import Placer
from dispatcher.simulation.scenario import TICK
from dispatcher.simulation.workload import Client, Workload
from dispatcher.simulation.world import World

_VIPS, _BACKENDS = IPv4Address("198.19.0.1"), IPv4Address("10.0.0.1")
_CLIENTS = int(IPv4Address("100.64.0.1"))
_CLIENT_PORT, _PORT = 40000, 554


class Headroom:
    """Each site is a Service. It is told which backends share a GPU, and no capacity or cost."""

    def __init__(self, workload: Workload, sandbox: Sandbox) -> None:
        self._sandbox, self._placer, self._clients = sandbox, Placer(), count(_CLIENTS)
        sites, size = len(workload.seeds), len(workload.machine)
        self._rows = np.zeros((sites, size), np.intp)
        for site in range(sites):
            backends = tuple(
                Backend(name=f"pod-{each}", addresses=(_BACKENDS + site * size + each,))
                for each in range(size)
            )
            service = Service(
                name=f"site-{site}",
                vips=(_VIPS + site,),
                ports=(Port(port=_PORT),),
                backends=backends,
                policy=workload.scenario.policy,
            )
            roster = sandbox.put(service)
            self._placer.watch(roster)
            self._rows[site] = [member.row for member in roster.members]
        self._backend_at = {int(row): each for (_, each), row in np.ndenumerate(self._rows)}

        self._up = np.zeros(self._rows.max() + 1, bool)
        self._loads = Loads.unknown(len(self._up))
        self._loads.expected[self._rows, Gauge.GPU] = True
        self._loads.device[self._rows, Gauge.GPU] = (
            np.arange(sites)[:, None] * size + workload.machine + 1
        )

    def observe(self, world: World) -> None:
        now, catalog = world.tick * TICK, self._sandbox.catalog
        self._sandbox.now = now
        self._up[self._rows] = world.ready
        self._loads.usage[self._rows, Gauge.GPU] = world.readings
        self._loads.taken[:, Gauge.GPU] = now  # it is not told how late they are
        catalog.publish(self._placer.tick(now, self._loads, catalog.rows.counts(), self._up))

    def open(self, client: Client) -> tuple[int, Callable[[], object]] | None:
        flow = (next(self._clients), _CLIENT_PORT, _VIPS + client.site, _PORT)
        row = self._sandbox.send(*flow, SYN)
        if row is None or self._sandbox.send(*flow, ACK) is None:
            return None
        return self._backend_at[row], lambda: self._sandbox.send(*flow, RST)
