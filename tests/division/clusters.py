"""Two real API servers with real controllers, and one test's workloads in both."""

import asyncio
import base64
import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from dispatcher.controller.scaler.scalers import run_scalers
from dispatcher.lab import wait_for
from dispatcher.sources.kubernetes.client import Api
from tests.division.manual import example
from tests.kubernetes.apiserver import ApiServer
from tests.kubernetes.world import Background, World

OURS = "headroom.internal/v1alpha1"
METRICS = "external.metrics.k8s.io"


def start_clusters(lab, controllers="deployment,replicaset,horizontalpodautoscaling"):
    """The first has the chart, and the second nothing of ours."""
    home, away = ApiServer(lab, "home"), ApiServer(lab, "away")
    for server in (home.wait(), away.wait()) if controllers else ():
        server.spawn(
            "kube-controller-manager",
            f"--controllers={controllers}",
            "--horizontal-pod-autoscaler-sync-period=500ms",
        )
    home.wait().install_chart("--set=scaler.enabled=true")
    return home, away.wait()


class Place(World):
    """A namespace in one cluster."""

    def __init__(self, server, directory, namespace=None):
        self._namespace = namespace
        super().__init__(server, directory)
        self.pods_path = f"/api/v1/namespaces/{self.namespace}/pods"
        self.room = 1000

    def new_namespace(self):
        if not self._namespace:
            return super().new_namespace()
        self.server.kubectl("create", "namespace", self._namespace)
        self.server.kubectl("create", "serviceaccount", "default", "-n", self._namespace)
        return self._namespace

    def collection(self, api_version, plural):
        return f"/apis/{api_version}/namespaces/{self.namespace}/{plural}"

    def deployment(self, name, replicas=0, plural="deployments"):
        labels = {"app": "render", "pool": name}
        template = {
            "metadata": {"labels": labels},
            "spec": {"containers": [{"name": "main", "image": "none"}]},
        }
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        return self.put(self.collection("apps/v1", plural), name, spec=spec)

    def replicas(self, name, plural="deployments"):
        return self.get(f"{self.collection('apps/v1', plural)}/{name}")["spec"]["replicas"]

    def autoscaler(self, name, api_version, kind, **spec):
        ref = {"apiVersion": api_version, "kind": kind, "name": name}
        collection = self.collection("autoscaling/v2", "horizontalpodautoscalers")
        return self.put(collection, name, spec={"scaleTargetRef": ref, "maxReplicas": 50} | spec)

    def pods(self):
        return self.get(self.pods_path)["items"]

    def run_pods(self):
        """Stands in for nodes, which have room for `room` pods. The rest stay Pending."""

        async def kubelet():
            while True:
                pods = self.pods()
                pending = [each for each in pods if each["status"]["phase"] == "Pending"]
                for each in pending[: max(self.room - len(pods) + len(pending), 0)]:
                    with contextlib.suppress(AssertionError):  # It has been deleted.
                        path = f"{self.pods_path}/{each['metadata']['name']}"
                        self.set_status(path, phase="Running")
                await asyncio.sleep(0.1)

        self.callback(Background(kubelet()).stop)


class Federation(contextlib.ExitStack):
    """The Secret `away` leads from `home` to `away`, with the rights that the manual gives."""

    def __init__(self, clusters, directory):
        super().__init__()
        self.home = self.enter_context(Place(clusters[0], directory))
        self.away = self.enter_context(Place(clusters[1], directory, self.home.namespace))
        self.namespace = self.home.namespace
        rights = example("kind: RoleBinding")
        clusters[1].kubectl("apply", "-n", self.namespace, "-f-", input=rights)
        token = clusters[1].account_token("headroom-scaler", self.namespace)
        self.link = clusters[1].link()
        self.kubeconfig = yaml.safe_load(self.link.kubeconfig.read_text())
        self.kubeconfig["users"][0]["user"] = {"token": token}
        self.secret("away", self.kubeconfig)

    def secret(self, name, kubeconfig):
        data = {"kubeconfig": base64.b64encode(yaml.safe_dump(kubeconfig).encode()).decode()}
        return self.home.put(f"/api/v1/namespaces/{self.namespace}/secrets", name, data=data)

    def start_scaler(self):
        """With the rights that the chart gives it."""
        link = self.home.server.link(account="headroom-scaler")

        async def run():
            async with Api.from_kubeconfig(str(link.kubeconfig)) as api:
                await run_scalers(api, period=0.3, timeout=3)

        running = Background(run())
        self.callback(running.stop)
        return running

    def scaler(self, replicas, *targets, name="render", **spec):
        spec = {"replicas": replicas, "targets": targets} | spec
        collection = self.home.collection(OURS, "poolscalers")
        return self.home.put(collection, name, apiVersion=OURS, kind="PoolScaler", spec=spec)

    def scale(self, replicas):
        where = f"--namespace={self.namespace}"
        self.home.server.kubectl("scale", "poolscaler/render", f"--replicas={replicas}", where)

    def expect(self, **wanted):
        """Deployments whose names start with `far` are in the other cluster."""
        found = {}

        def is_met():
            for name in wanted:
                found[name] = (self.away if name.startswith("far") else self.home).replicas(name)
            return found == wanted

        wait_for(is_met, Lazy(lambda: f"{wanted}, not {found}"))

    def condition(self, path, kind, reason):
        """Its message, once the latest spec has been given this reason."""

        def message():
            found = self.home.get(path)
            for each in found.get("status", {}).get("conditions", ()):
                is_current = each["observedGeneration"] == found["metadata"]["generation"]
                if is_current and (each["type"], each["reason"]) == (kind, reason):
                    return each["message"]
            return None

        return wait_for(message, Lazy(lambda: f"{reason}: {self.home.get(path).get('status')}"))


class Lazy:
    def __init__(self, describe):
        self._describe = describe

    def __str__(self):
        return self._describe()


def target(name, kind="Deployment", api_version="apps/v1", **keys):
    cluster = {"kubeconfigSecret": "away"} if name.startswith("far") else {}
    ref = {"apiVersion": api_version, "kind": kind, "name": name}
    return {"name": name, "ref": ref, **cluster, **keys}


def serve_external_metric(place, read):
    """A metrics adapter, as KEDA is one: every external metric has the value `read()`."""

    class Adapter(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = {"kind": "APIResourceList", "groupVersion": f"{METRICS}/v1beta1"}
            if "/namespaces/" in self.path:
                value = {"metricName": "demand", "value": f"{round(read() * 1000)}m"}
                reply = {"kind": "ExternalMetricValueList", "items": [value]}
                reply["apiVersion"] = f"{METRICS}/v1beta1"
            self.send_response(200 if METRICS in self.path else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    server = place.server
    with server.host.enter():
        adapter = place.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Adapter))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(server.credentials / "api.crt", server.credentials / "api.key")
    adapter.socket = tls.wrap_socket(adapter.socket, server_side=True)
    threading.Thread(target=adapter.serve_forever, args=[0.05]).start()
    place.callback(adapter.shutdown)
    services = f"/api/v1/namespaces/{place.namespace}/services"
    place.put(services, "adapter", spec={"type": "ExternalName", "externalName": "127.0.0.1"})
    spec = {
        "group": METRICS,
        "version": "v1beta1",
        "service": {"namespace": place.namespace, "name": "adapter", "port": adapter.server_port},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    place.put("/apis/apiregistration.k8s.io/v1/apiservices", f"v1beta1.{METRICS}", spec=spec)
