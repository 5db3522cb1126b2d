"""Where the load of this node's own pods is read."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from dispatcher.model.errors import HostError
from dispatcher.model.load import LoadSpec
from dispatcher.sources.kubernetes.cgroups import PodCgroups
from dispatcher.sources.kubernetes.objects import Pod


class LocalPods:
    """Calls `changed(pod)` when a pod's LoadSpec differs, and `wake()` when `problem` may."""

    def __init__(
        self,
        *,
        cgroup_root: Path,
        kubelet_socket: Path,
        retry: float,
        changed: Callable[[str], None],
        wake: Callable[[], None],
    ) -> None:
        self.problem: str | None = None
        self.settled = True
        """False while we have yet to ask the kubelet about some pod."""
        self._cgroups, self._socket, self._retry = PodCgroups(cgroup_root), kubelet_socket, retry
        self._changed, self._wake = changed, wake
        self._started: dict[str, Pod] = {}
        self._found: dict[str, str | None] = {}
        self._gpus: dict[str, tuple[str, ...]] = {}
        self._wanted = asyncio.Event()

    def update(self, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.started and new.uid == old.uid):
            for known in (self._started, self._found, self._gpus):
                known.pop(old.key, None)
            self._changed(old.key)
        if new and new.started and new.key not in self._started:
            self._started[new.key] = new
            self._changed(new.key)
            if new.wants_gpu:
                self.settled = False
                self._wanted.set()

    def load(self, key: str) -> LoadSpec | None:
        if key not in self._started:
            return None
        cgroup = self._found.get(key) or self._cgroups.find(self._started[key].uid)
        self._found[key] = cgroup
        gpus = self._gpus.get(key, ())
        return LoadSpec(cgroup=cgroup, gpu=gpus) if cgroup or gpus else None

    @property
    def lost(self) -> list[str]:
        """The backends whose cgroup could not be found."""
        return [key for key, cgroup in self._found.items() if cgroup is None]

    async def run(self) -> None:
        while await self._wanted.wait():
            self._wanted.clear()
            asked = {key: pod for key, pod in self._started.items() if pod.wants_gpu}
            try:
                listed = await asyncio.to_thread(self._ask_kubelet) if asked else {}
            except HostError as error:
                self.problem, self.settled = str(error), True
                self._wake()
                await asyncio.sleep(self._retry)
                self._wanted.set()
                continue
            for key, pod in asked.items():
                if self._started.get(key) is pod and self._gpus.get(key) != listed.get(key, ()):
                    self._gpus[key] = listed.get(key, ())
                    self._changed(key)
            self.problem, self.settled = None, not self._wanted.is_set()
            self._wake()

    def _ask_kubelet(self) -> dict[str, tuple[str, ...]]:
        from dispatcher.sources.kubernetes.pod_resources import list_gpus

        return list_gpus(self._socket)
