"""A real etcd and API server in a network namespace of their own. A lab can hold several."""

import asyncio
import contextlib
import os
import socket
import ssl
import threading
from pathlib import Path

import httpx
import pytest
import yaml

from dispatcher.lab import Host, wait_for

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv/kubernetes/bin"
SCRIPTS = ROOT / "scripts/cluster"
CHART = ROOT / "daemonset/chart"
PORT = 6443


def require_programs():
    if not (BIN.parent / "installed").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Kubernetes is not installed: put micromamba on the path, and run scripts/test")


class ApiServer:
    """It starts at once; `wait()` returns when it is ready. `host` needs an `address`."""

    def __init__(self, lab, name="control-plane", *, host=None, nodes=()):
        require_programs()
        self.lab = lab
        self.host = host or Host(lab, name)
        if host is None:
            self.host.address = "198.18.0.10"
            self.host.ip(f"address add {self.host.address} dev lo")
        self.directory = lab.directory / name
        self.credentials = self.directory / "credentials"
        lab.run([SCRIPTS / "credentials", self.credentials, self.host.address, *nodes])
        self.kubeconfig = self.credentials / "admin.kubeconfig"
        """For programs that run on `host`, or can reach it. Others need a `link`."""
        self.token = yaml.safe_load(self.kubeconfig.read_text())["users"][0]["user"]["token"]
        self.spawn("etcd")
        self.start()
        self.http = httpx.Client(
            base_url=self.link().url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=ssl.create_default_context(cafile=self.credentials / "api.crt"),
            timeout=60,
            trust_env=False,
        )
        lab.callback(self.http.close)

    def spawn(self, component, *flags):
        """Run a program of the control plane, such as "kube-controller-manager"."""
        env = {
            "CREDENTIALS": self.credentials,
            "DATA": self.directory,
            "ADDRESS": self.host.address,
        }
        return self.host.spawn([SCRIPTS / "component", component, *flags], env=env)

    def start(self):
        self.process = self.spawn("kube-apiserver")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def wait(self):
        wait_for(self._is_ready, "the API server", timeout=110)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.process.log[-3000:]
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def link(self, host=None, *, account=None):
        """A way here from `host`, or from this thread, as the admin or a ServiceAccount."""
        return Link(self, host, self.account_token(account) if account else self.token)

    def account_token(self, name, namespace="headroom"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def request(self, method, path, body=None, **options):
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.http.request(method, path, json=body, headers=headers, **options)
        assert response.is_success, f"{method} {path}: {response.text}"
        return response.json()

    def kubectl(self, *arguments, **options):
        return self._client("kubectl", arguments, options)

    def helm(self, *arguments, **options):
        return self._client("helm", arguments, options)

    def _client(self, program, arguments, options):
        env = {"KUBECONFIG": self.kubeconfig, "HOME": self.directory}
        return self.host.run([BIN / program, *arguments], env=env, **options)

    def install_chart(self, *flags):
        """As the release `headroom` in the namespace `headroom`. With no kubelet, no pod runs."""
        where = ["--namespace=headroom", "--create-namespace"]
        self.helm("upgrade", "--install", "headroom", CHART, *where, *flags)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")


class Link:
    """A TCP relay from a loopback port to the API server, which can fail as a WAN does."""

    def __init__(self, server, host, token):
        lab = host.lab if host else server.lab
        self._listener = host.socket() if host else lab.enter_context(socket.socket())
        self._listener.bind(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = f"https://127.0.0.1:{port}"
        self.kubeconfig = server.directory / f"link-{next(server.lab.numbers)}.kubeconfig"
        self.token_file = self.kubeconfig.with_suffix(".token")
        self.token_file.write_text(token)
        config = yaml.safe_load(server.kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = self.url
        config["users"][0]["user"] = {"tokenFile": str(self.token_file)}
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self._is_cut, self._is_silent = False, False
        self._writers, self._lost = set(), set()
        self._listener.listen(128)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        with server.host.enter():
            thread.start()
        for step in (self._loop.close, thread.join, self._close):
            lab.callback(step)

    def cut(self):
        """Reset connections, old and new."""
        self._is_cut = True
        self._loop.call_soon_threadsafe(self._abort)

    def silence(self):
        """Swallow everything. These connections never recover, as when a NAT forgets them."""
        self._is_silent = True
        self._lost |= self._writers

    def restore(self):
        self._is_cut = self._is_silent = False

    def _close(self):
        self._loop.call_soon_threadsafe(self._closing.set)

    def _abort(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self):
        async with await asyncio.start_server(self._relay, sock=self._listener):
            await self._closing.wait()
            self._abort()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    async def _relay(self, reader, writer):
        ends = {writer}
        with contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", PORT)
            ends.add(far_writer)
            self._writers |= ends
            self._lost |= ends if self._is_silent else set()
            if not self._is_cut and not self._closing.is_set():
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        self._writers -= ends
        for end in ends:
            end.transport.abort()

    async def _pump(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if writer not in self._lost:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._lost:
            writer.close()
