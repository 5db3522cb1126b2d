"""A host: a network namespace that programs, threads and sockets can be put in."""

import ctypes
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dispatcher.lab.cgroup import Cgroup
from dispatcher.lab.lab import Command, Lab, Process, arguments, wait_for
from dispatcher.model.errors import HostError

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        reason = os.strerror(ctypes.get_errno())
        raise HostError(f"Can't use network namespaces ({reason}): a lab needs CAP_SYS_ADMIN.")


@contextmanager
def _returning_home() -> Iterator[None]:
    home = os.open(_OWN_NAMESPACE, os.O_RDONLY)
    try:
        yield
    finally:
        result = _libc.setns(home, _CLONE_NEWNET)
        os.close(home)
        _check(result)


class Host:
    """A machine with no links yet. With `forwarding`, it is a router or a node."""

    address: str
    """The IPv4 address of its first link."""
    address6: str

    def __init__(self, lab: Lab, name: str, *, forwarding: bool = False) -> None:
        self.lab = lab
        self.name = name
        with _returning_home():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        lab.callback(os.close, self._namespace)
        lab.empty_namespace_at_exit(self._namespace)
        for links in ("all", "default"):
            self.sysctl(f"net.ipv6.conf.{links}.accept_dad", 0)
            # A new namespace inherits the machine's IPv4 settings.
            self.sysctl(f"net.ipv4.conf.{links}.rp_filter", 0)
        self.sysctl("net.ipv4.ip_forward", int(forwarding))
        self.sysctl("net.ipv6.conf.all.forwarding", int(forwarding))
        self.ip("link set lo up")

    def __repr__(self) -> str:
        return f"<Host {self.name}>"

    @property
    def addresses(self) -> list[str]:
        return [self.address, self.address6]

    @property
    def namespace(self) -> Path:
        """For `ip link set ... netns` and `nsenter --net=`."""
        return Path(f"/proc/{os.getpid()}/fd/{self._namespace}")

    @contextmanager
    def enter(self) -> Iterator[None]:
        """Put the calling thread here. Sockets, threads and processes made meanwhile stay here."""
        with _returning_home():
            _check(_libc.setns(self._namespace, _CLONE_NEWNET))
            yield

    def run(self, command: Command, **options: Any) -> subprocess.CompletedProcess[str]:
        """As `Lab.run`."""
        with self.enter():
            return self.lab.run(command, **options)

    def spawn(
        self,
        command: Command,
        *,
        cgroup: Cgroup | None = None,
        env: Mapping[str, str] | None = None,
        **streams: Any,
    ) -> Process:
        """As `Lab.spawn`."""
        name = f"{self.name}.{Path(arguments(command)[0]).name}"
        with self.enter():
            command = cgroup.wrap(command) if cgroup else command
            return self.lab.spawn(command, name=name, env=env, **streams)

    def ip(self, *commands: str) -> str:
        """Run `ip` commands, such as "link set eth0 down"."""
        return self.run("ip -batch -", input="\n".join(commands) + "\n").stdout

    def route(self, *destinations: str, via: "Host") -> None:
        """Send addresses or prefixes, of either family, through a neighbour."""
        self.ip(
            *(
                f"route replace {each} via {via.address6 if ':' in each else via.address}"
                for each in destinations
            )
        )

    def route_default(self, *, via: "Host") -> None:
        self.route("0.0.0.0/0", "::/0", via=via)

    def sysctl(self, name: str, value: object) -> None:
        """Set one of this namespace's `net.*` settings."""
        with self.enter():
            Path("/proc/sys/net", *name.removeprefix("net.").split(".")).write_text(str(value))

    def wait_for_port(self, port: int) -> None:
        """Wait until something listens on a TCP or UDP port."""
        wait_for(lambda: self.run(f"ss -Hlntu sport = {port}").stdout, f"{self.name}:{port}")

    def socket(
        self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM, protocol: int = 0
    ) -> socket.socket:
        """A socket of this host's, closed with the lab."""
        with self.enter():
            return self.lab.enter_context(socket.socket(family, kind, protocol))
