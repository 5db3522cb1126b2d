"""Keeps a flood of sessions from wearing out the disk, or pushing out the history of others."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

RATE = 5
"""Events a second, shared by the Services that have drawn on their burst."""
BURST = 10_000
"""For each Service."""
RESERVE = 2_000
"""The end of the burst, kept for clients that have not had an event lately."""
_LATELY_SECONDS = 60


class Ration:
    def __init__(self) -> None:
        self._spent: dict[int, float] = {}
        self._served_lately: set[tuple[int, bytes, bool]] = set()
        self._since_cleared = 0.0

    def refill(self, seconds: float) -> None:
        part = seconds * RATE / max(len(self._spent), 1)
        self._spent = {key: spent - part for key, spent in self._spent.items() if spent > part}
        self._since_cleared += seconds
        if self._since_cleared >= _LATELY_SECONDS:
            self._served_lately, self._since_cleared = set(), 0

    def admit(self, service: int, flows: NDArray[Any]) -> NDArray[Any]:
        """Those of one Service's flows that are to be recorded, in order."""
        left = int(BURST - self._spent.get(service, 0))
        kept = list(range(min(len(flows), left - RESERVE)))
        if len(kept) < min(len(flows), left):
            rest = flows[len(kept) :][["client", "is_open"]].tolist()
            for index, (client, is_open) in enumerate(rest, len(kept)):
                if len(kept) < left and (service, client, is_open) not in self._served_lately:
                    self._served_lately.add((service, client, is_open))
                    kept.append(index)
        self._spent[service] = self._spent.get(service, 0) + len(kept)
        return flows[np.array(kept, np.intp)]
