"""Machines that do the work of sessions, and report it late and roughly."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dispatcher.simulation.scenario import TICK
from dispatcher.simulation.workload import Client, Workload

_RETRY_TICKS = round(2 / TICK)


class Balancer(Protocol):
    def observe(self, world: "World") -> None:
        """Called each tick, before its clients arrive."""

    def open(self, client: Client) -> tuple[int, Callable[[], object]] | None:
        """The backend that gets the session, and how to end it. None if the client must wait."""


class Score(NamedTuple):
    """Each array has an entry for each seed."""

    overloaded: NDArray[np.float64]
    """The percentage of session time spent on an overloaded machine."""
    unplaced: NDArray[np.int64]
    """Clients still waiting at the end."""
    longest_wait: NDArray[np.float64]
    fullest: NDArray[np.float64]
    """The load of the fullest machine at the end."""


class World:
    """Arrays are by site, and then by backend or machine."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tick = 0
        machines = workload.ready_at.shape
        self.sessions = np.zeros((machines[0], len(workload.machine)))
        self.ready = np.zeros(self.sessions.shape, bool)
        self.readings = np.zeros(self.sessions.shape)
        self.promised = np.zeros(machines)
        """The work of each machine's sessions once all have ramped up. Only an oracle knows it."""
        self._working = np.zeros(machines)
        self._smoothed = np.zeros(machines)
        delay = round(workload.scenario.readings.delay / TICK)
        self._in_transit = deque([self._smoothed], delay + 1)
        self._ramping: dict[int, list[tuple[Client, int]]] = defaultdict(list)
        self._ending: dict[int, list[tuple[Client, int, Callable[[], object]]]] = defaultdict(list)
        self._retrying: dict[int, list[tuple[Client, int]]] = defaultdict(list)
        self._longest_wait = np.zeros(machines[0])
        self._random = np.random.default_rng(list(workload.seeds))

    def run(self, balancer: Balancer) -> Score:
        workload, scenario = self.workload, self.workload.scenario
        suffered, served = np.zeros((2, len(workload.seeds)))
        for self.tick in range(scenario.ticks):
            self._advance_sessions()
            load = (self._working + workload.neighbours(self.tick)) / workload.capacity
            if self.tick * TICK >= scenario.warm_up:
                served += self.sessions.sum(1)
                suffered += (self.sessions * (load > 1 + 1e-9)[:, workload.machine]).sum(1)
            self._report(load)
            balancer.observe(self)
            self._admit(balancer)
        waiting = [client.site for due in self._retrying.values() for client, _ in due]
        return Score(
            overloaded=100 * suffered / np.maximum(served, 1),
            unplaced=np.bincount(np.array(waiting, np.int64), minlength=len(served)),
            longest_wait=self._longest_wait,
            fullest=load.max(1),
        )

    def _advance_sessions(self) -> None:
        for client, machine in self._ramping.pop(self.tick, ()):
            self._working[client.site, machine] += client.cost
        for client, backend, close in self._ending.pop(self.tick, ()):
            machine = self.workload.machine[backend]
            self._working[client.site, machine] -= client.cost
            self.promised[client.site, machine] -= client.cost
            self.sessions[client.site, backend] -= 1
            close()

    def _report(self, load: NDArray[np.float64]) -> None:
        workload = self.workload
        noise = self._random.normal(0, workload.scenario.readings.noise, load.shape)
        self._smoothed = (self._smoothed + (load + noise).clip(0, 1)) / 2
        self._in_transit.append(self._smoothed)
        self.readings = self._in_transit[0][:, workload.machine]
        self.ready = (workload.ready_at <= self.tick * TICK)[:, workload.machine]

    def _admit(self, balancer: Balancer) -> None:
        spec = self.workload.scenario.sessions
        ramp = max(round(spec.ramp / TICK), 1)
        arrivals = [(client, self.tick) for client in self.workload.arrivals.get(self.tick, ())]
        for client, since in self._retrying.pop(self.tick, []) + arrivals:
            placed = balancer.open(client) if self.ready[client.site].any() else None
            if placed is None:
                self._retrying[self.tick + _RETRY_TICKS].append((client, since))
                continue
            backend, close = placed
            machine = self.workload.machine[backend]
            self.sessions[client.site, backend] += 1
            self.promised[client.site, machine] += client.cost
            self._ramping[self.tick + ramp].append((client, machine))
            self._ending[self.tick + max(client.ticks, ramp)].append((client, backend, close))
            waited = (self.tick - since) * TICK
            self._longest_wait[client.site] = max(self._longest_wait[client.site], waited)
