"""What other balancers do. Unlike Headroom, they are told each backend's capacity."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dispatcher.simulation.workload import Client, Workload
from dispatcher.simulation.world import World

Scores = NDArray[np.float64]


class Rival(ABC):
    """Gives each session to the ready backend with the highest score, and ties by chance."""

    world: World

    def __init__(self, workload: Workload) -> None:
        self.capacity = (workload.capacity / workload.pods)[workload.machine]
        self._random = np.random.default_rng([1, *workload.seeds])

    def observe(self, world: World) -> None:
        self.world = world

    def open(self, client: Client) -> tuple[int, Callable[[], object]]:
        scores = self.scores(client) + self._random.random(len(self.capacity)) * 1e-9
        return int(np.where(self.world.ready[client.site], scores, -np.inf).argmax()), lambda: None

    @abstractmethod
    def scores(self, client: Client) -> Scores: ...


class Random(Rival):
    def scores(self, client: Client) -> Scores:
        return np.zeros(len(self.capacity))


class LeastConnections(Rival):
    def scores(self, client: Client) -> Scores:
        return -self.world.sessions[client.site, :]


class WeightedLeastConnections(Rival):
    def scores(self, client: Client) -> Scores:
        scores: Scores = -(self.world.sessions[client.site] + 1) / self.capacity
        return scores


class LoadWeightedRoundRobin(Rival):
    """Smooth round robin on idle capacity, as HAProxy does with an agent's weights."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._credit = np.zeros((len(workload.seeds), len(self.capacity)))

    def open(self, client: Client) -> tuple[int, Callable[[], object]]:
        idle = np.maximum(1 - self.world.readings[client.site], 0.01)
        weights = idle * self.capacity * self.world.ready[client.site]
        self._credit[client.site] += weights / weights.sum()
        backend, close = super().open(client)
        self._credit[client.site, backend] -= 1
        return backend, close

    def scores(self, client: Client) -> Scores:
        return self._credit[client.site, :]


class Oracle(Rival):
    """Sees the true load and each session's cost, but not the future."""

    def scores(self, client: Client) -> Scores:
        world, workload = self.world, self.world.workload
        used = world.promised[client.site] + workload.neighbours(world.tick)[client.site]
        room: Scores = (workload.capacity - used - client.cost) / np.sqrt(workload.capacity)
        return room[workload.machine]


RIVALS: dict[str, type[Rival]] = {
    "Random": Random,
    "Least conn.": LeastConnections,
    "Weighted least conn.": WeightedLeastConnections,
    "Load weighted round robin": LoadWeightedRoundRobin,
}
ORACLE = "Oracle"
