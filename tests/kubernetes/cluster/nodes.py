"""A whole cluster in a lab: a control plane, and nodes with kubelet, containerd and kube-proxy."""

import json
import os
from functools import partial
from pathlib import Path

import psutil
import yaml

from dispatcher.lab import Lan, wait_for
from tests.kubernetes.apiserver import CHART, ROOT, SCRIPTS, ApiServer

LAN = "198.18.0"
ADDRESSES = f"{LAN}.200-{LAN}.209"
_CAP_SYS_RESOURCE = 24


class Node:
    def __init__(self, cluster, host, number):
        self.host, self.name, self._number, self._cluster = host, host.name, number, cluster
        self.data = host.lab.directory / self.name
        self.data.mkdir()
        host.sysctl("net.ipv4.conf.all.rp_filter", 1)
        host.lab.callback(self.power_off)

    def power_on(self):
        env = {
            "CREDENTIALS": self._cluster.server.credentials,
            "DATA": self.data,
            "IMAGES": ROOT / ".venv/images",
            "LAN": LAN,
            "NODES": str(len(self._cluster.nodes)),
            "POD_NETWORK": os.environ.get("POD_NETWORK", "vxlan"),
            "PROXY_MODE": os.environ.get("PROXY_MODE", "iptables"),
        }
        cgroup = f"{self.host.lab.directory.name}-{self.name}"
        sandbox = [SCRIPTS / "sandbox", self.name, self.data, cgroup]
        self.process = self.host.spawn([*sandbox, SCRIPTS / "node", self._number], env=env)

    def power_off(self):
        self.process.kill()  # Its PID 1 dies with it, and every other process with that.
        self.process.wait()
        for cgroup in (self.data / "cgroups").read_text().splitlines():
            wait_for(partial(self._remove, cgroup), f"{cgroup} to empty")

    def _remove(self, cgroup):
        self.host.lab.run(["find", cgroup, "-depth", "-type", "d", "-delete"], check=False)
        return not Path(cgroup).exists()

    def run(self, *command, **options):
        """With the node's own files, processes and cgroups."""
        [init] = psutil.Process(self.process.pid).children()
        unified = Path((self.data / "cgroups").read_text().splitlines()[-1])
        cgroup = next(unified.glob("init"), unified)
        join = ["sh", "-ec", f'echo $$ >{cgroup}/cgroup.procs; exec "$@"', "sh"]
        enter = [*join, "nsenter", "--target", init.pid, "--all"]
        return self.host.run([*enter, *command], **options).stdout


class Cluster:
    """The client is on the nodes' LAN, and is their default gateway."""

    def __init__(self, lab, nodes=3):
        self.lan = Lan(lab)
        self.client = self.lan.add_host("client", 2)
        names = [f"edge-{number}" for number in range(1, nodes + 1)]
        self.server = ApiServer(lab, host=self.lan.add_host("control-plane", 10), nodes=names)
        self.server.wait()
        self.server.spawn("kube-controller-manager")
        self.server.spawn("kube-scheduler")
        self.nodes = {}
        for number, name in enumerate(names, 1):
            host = self.lan.add_host(name, 10 + number, forwarding=True)
            host.route_default(via=self.client)
            self.nodes[name] = Node(self, host, number)
        for node in self.nodes.values():
            node.power_on()
        wait_for(self._has_every_node, "the nodes", timeout=400)

    def _has_every_node(self):
        for node in self.nodes.values():
            assert node.process.poll() is None, node.process.log
        return len(self.server.request("GET", "/api/v1/nodes")["items"]) == len(self.nodes)

    def install(self, *flags):
        values = yaml.safe_load((CHART / "values.yaml").read_text())
        capabilities = values["dispatcher"]["capabilities"]
        status = Path("/proc/self/status").read_text()
        if not int(status.split("CapBnd:")[1].split()[0], 16) >> _CAP_SYS_RESOURCE & 1:
            capabilities.remove("SYS_RESOURCE")  # A pod can't have what the machine lacks.
        flags = [*flags, f"--set-json=dispatcher.capabilities={json.dumps(capabilities)}"]
        env = {"KUBECONFIG": self.server.kubeconfig, "HOME": self.server.directory}
        self.server.host.run([SCRIPTS / "install", ADDRESSES, *flags], env=env, timeout=700)

    def kubectl(self, command, *more, **options):
        return self.server.kubectl(*command.split(), *more, timeout=400, **options).stdout

    def pods(self, selector, namespace="default"):
        """The names of the pods that are not terminating, by node."""
        path = f"/api/v1/namespaces/{namespace}/pods"
        pods = self.server.request("GET", path, params={"labelSelector": selector})["items"]
        return {
            each["spec"].get("nodeName"): each["metadata"]["name"]
            for each in pods
            if "deletionTimestamp" not in each["metadata"]
        }

    def headroom(self, node, command):
        """Run a command in a node's dispatcher."""
        pod = self.pods("app.kubernetes.io/component=dispatcher", "headroom")[node]
        return self.kubectl(f"exec -n headroom {pod} -- headroom {command}")
