"""The sample workload's backends: a renderer in each pod, under a CPU limit."""

import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dispatcher.lab.cgroup import Cgroup
from dispatcher.lab.host import Host
from dispatcher.lab.site import PORT, VIP, Site


class Worker:
    def __init__(self, pod: Host, cores: float) -> None:
        self.pod = pod
        self.name = pod.name
        self.cores = cores
        self.cgroup = Cgroup(pod.lab, f"{pod.name}-{next(pod.lab.numbers)}")
        renderer = Path(__file__).with_name("renderer.py")
        pod.spawn([sys.executable, "-IS", renderer, pod.name, PORT], cgroup=self.cgroup)
        pod.wait_for_port(PORT)
        self.cgroup.limit_cpu(cores)  # only now, or Python would take seconds to start
        self._readings = deque([(time.monotonic(), self.cgroup.cpu_seconds)], maxlen=4)

    def measure_usage(self) -> float:
        """The fraction of its limit that it has used over the last few calls."""
        then, used_then = self._readings[0]
        now, used = time.monotonic(), self.cgroup.cpu_seconds
        self._readings.append((now, used))
        return min(1, (used - used_then) / (now - then) / self.cores)


class Farm:
    """Gives each of the site's pods one of `sizes`, in cores."""

    def __init__(self, site: Site, sizes: Sequence[float], *, vip: str = VIP) -> None:
        self.site = site
        self.vip = vip
        self.workers = [Worker(pod, cores) for pod, cores in zip(site.pods, sizes, strict=True)]

    def service(self) -> dict[str, Any]:
        """Headroom is told where to read load, and nothing of sizes or costs."""
        backends = [
            self.site.backend(worker.pod, load={"cgroup": worker.cgroup.path})
            for worker in self.workers
        ]
        ports = [{"port": PORT}]
        return self.site.service("render", vips=[self.vip], ports=ports, backends=backends)
