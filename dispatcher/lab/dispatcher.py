"""A handle on a real `headroom run` in a lab's host."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx
import yaml

from dispatcher.lab.cgroup import Cgroup
from dispatcher.lab.host import Host
from dispatcher.lab.lab import Command, LabError, Process, arguments, wait_for


def installed_headroom() -> str:
    """The `headroom` command of the environment that we run in."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("headroom", path=path) or "headroom"


class Dispatcher:
    """A daemon with a socket, a state directory and pins of its own, which outlive restarts.

    `options` go to `headroom run`. With no `config` they must name another source.
    """

    process: Process

    def __init__(
        self,
        host: Host,
        config: Mapping[str, Any] | None,
        *,
        options: Command = (),
        env: Mapping[str, str] | None = None,
        executable: str | Path | None = None,
        cgroup: Cgroup | None = None,
    ) -> None:
        self.host = host
        self.cgroup = cgroup
        self.executable = executable or installed_headroom()
        name = f"{host.name}-{next(host.lab.numbers)}"
        self.directory = host.lab.directory / name
        self.directory.mkdir()
        self.config_file = self.directory / "headroom.yaml"
        self.socket = self.directory / "admin.sock"
        self.state_dir = self.directory / "state"
        self.pin_dir = host.lab.bpffs / name
        self.env = {
            "HEADROOM_SOCKET": str(self.socket),
            "HEADROOM_STATE_DIR": str(self.state_dir),
            "HEADROOM_PIN_DIR": str(self.pin_dir),
            **(env or {}),
        }
        self.options = arguments(options)
        if config is not None:
            self.write_config(config)
            self.options += ["--config", str(self.config_file)]
        transport = httpx.HTTPTransport(uds=str(self.socket), verify=False)
        self.api = httpx.Client(transport=transport, base_url="http://headroom", timeout=30)
        host.lab.callback(self.api.close)

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Replace the file. The daemon notices in its own time."""
        self.config = dict(config)
        draft = self.config_file.with_suffix(".draft")
        draft.write_text(yaml.safe_dump(self.config, sort_keys=False))
        draft.replace(self.config_file)

    def start(self, *, wait: bool = True) -> Self:
        command = [self.executable, "run", *self.options]
        self.process = self.host.spawn(
            command, cgroup=self.cgroup, env=self.env, cwd=self.directory
        )
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self) -> None:
        wait_for(self._is_ready, f"the dispatcher on {self.host.name}", timeout=90)

    def _is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise LabError(f"headroom run exited with {self.process.returncode}:\n{self.log}")
        try:
            return self.api.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    @property
    def log(self) -> str:
        """What the latest run has printed."""
        return self.process.log

    def cli(self, command: Command, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a `headroom` command, such as "drain web pod-1", against this daemon."""
        return self.host.run([self.executable, *arguments(command)], env=self.env, **options)

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Call REST and return the JSON. To see a refusal, use `api`."""
        response = self.api.request(method, path, json=body)
        if response.is_error:
            raise LabError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def get(self, path: str) -> Any:
        return self.request("GET", path)

    def put(self, path: str, body: object) -> Any:
        return self.request("PUT", path, body)

    def backends(self, service: str) -> dict[str, Any]:
        """The status of each of a Service's backends, by name."""
        return {each["name"]: each for each in self.get(f"/v1/services/{service}")["backends"]}
