"""A real etcd behind the recipe's VIP, with TLS and client certificates."""

import itertools
import json
import threading
import time

from dispatcher.lab import VIP, Dispatcher, Site, wait_for
from tests.recipes.page import recipe


class Etcd:
    def __init__(self, lab):
        self.site = Site(lab, pods=3)
        self.cert, self.key = lab.directory / "etcd.pem", lab.directory / "etcd.key"
        self.addresses = [pod.address for pod in self.site.pods]
        self.site.client.route(*self.addresses, via=self.site.node)
        names = ",".join(f"IP:{each}" for each in [VIP, "127.0.0.1", *self.addresses])
        lab.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=lab "
            f"-addext subjectAltName=DNS:etcd.internal,{names} -out {self.cert} -keyout {self.key}"
        )
        self.members = {pod: self._start_member(pod) for pod in self.site.pods}
        wait_for(lambda: not self.ctl("endpoint health", self.addresses).returncode, "etcd")
        config = recipe("etcd")
        files = {"ca": str(self.cert), "cert": str(self.cert), "key": str(self.key)}
        config["services"][0]["policy"]["healthCheck"]["tlsFiles"] = files
        self.dispatcher = Dispatcher(self.site.node, config).start()

    def _start_member(self, pod):
        peers = {each: f"http://{each.address}:2380" for each in self.site.pods}
        cluster = ",".join(f"{each.name}={url}" for each, url in peers.items())
        return pod.spawn(
            f"etcd --name {pod.name} --data-dir {pod.lab.directory / pod.name} "
            f"--initial-cluster {cluster} --listen-peer-urls {peers[pod]} "
            f"--initial-advertise-peer-urls {peers[pod]} "
            f"--listen-client-urls https://{pod.address}:2379 "
            f"--advertise-client-urls https://{pod.address}:2379 --client-cert-auth "
            f"--cert-file {self.cert} --key-file {self.key} --trusted-ca-file {self.cert}",
            env={"ETCD_UNSUPPORTED_ARCH": "arm64"},
        )

    def ctl(self, command, addresses=(VIP,), *, timeout=5):
        endpoints = ",".join(f"https://{address}:2379" for address in addresses)
        return self.site.client.run(
            f"etcdctl --endpoints {endpoints} --cacert {self.cert} --cert {self.cert} "
            f"--key {self.key} --dial-timeout {timeout}s --command-timeout {timeout}s {command}",
            check=False,
        )

    def leader(self):
        for pod in self.site.pods:
            status = json.loads(self.ctl("endpoint status -w json", [pod.address]).stdout)[0]
            if status["Status"]["leader"] == status["Status"]["header"]["member_id"]:
                return pod
        return None

    def keys(self):
        return set(self.ctl("get --prefix --keys-only key-").stdout.split())


class Writer(threading.Thread):
    """Writes new keys until it is stopped. `put` says whether a write was acknowledged."""

    def __init__(self, put):
        super().__init__(daemon=True)
        self._put = put
        self._stopping = threading.Event()
        self.acknowledged = {}
        """When, by key."""
        self.failures = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def run(self):
        for number in itertools.count():
            if self._stopping.wait(0.01):
                return
            key = f"key-{self.name}-{number}"
            if self._put(key):
                self.acknowledged[key] = time.monotonic()
            else:
                self.failures += 1

    def wait_for_writes(self, count):
        goal = len(self.acknowledged) + count
        wait_for(lambda: len(self.acknowledged) >= goal, f"{count} more writes")
