"""Which backends may take sessions at all, and which are preferred outright."""

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.load import Gauge
from dispatcher.placement.columns import Columns, Flags, column
from dispatcher.placement.fleet import Fleet, Watched
from dispatcher.placement.readings import Readings

_TIERS_A_DEVICE = 4096
"""One for each backend that a Service may have."""
LAST_TIER = 0xFFFF


class Health(Columns):
    up = column(True, dtype=bool)
    last_resort = column(False, dtype=bool)
    """Is in a group with no healthy backend. The check is then likelier wrong than they all are."""

    def review(self, watched: Watched, willing: Flags) -> None:
        self.last_resort[watched.rows] = False
        for members in watched.roster.groups.values():
            rows = list(members)
            if not (self.up[rows] & willing[rows]).any():
                self.last_resort[rows] = True


def tiers(fleet: Fleet, readings: Readings, up: Flags) -> NDArray[np.uint16]:
    """By device, and then in `Squeeze`'s order. A backend with no accelerator counts as `cpu`."""
    gpu, vpu, cpu = fleet.preference
    has_gpu = readings.live[Gauge.GPU] | readings.missing[Gauge.GPU]
    has_vpu = readings.live[Gauge.VPU] | readings.missing[Gauge.VPU]
    device = np.select([has_gpu & has_vpu, has_gpu, has_vpu], [np.minimum(gpu, vpu), gpu, vpu], cpu)
    return np.where(up, device * _TIERS_A_DEVICE + fleet.turn, LAST_TIER).astype(np.uint16)


def first_choice(fleet: Fleet, has_room: Flags, tier: NDArray[np.uint16]) -> Flags:
    """The backends with room in the best tier of their Service that has any."""
    best = np.full(fleet.services, LAST_TIER, np.uint16)
    np.minimum.at(best, fleet.service[has_room], tier[has_room])
    first: Flags = has_room & (tier == best[fleet.service])
    return first
