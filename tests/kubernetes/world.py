"""One test's objects in the API server, and Headroom's parts running against them."""

import asyncio
import contextlib
import json
import threading

from dispatcher.controller import controller
from dispatcher.lab import wait_for
from dispatcher.model.config import NodeSettings
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.mirror import Pace
from dispatcher.sources.kubernetes.options import Options
from dispatcher.sources.kubernetes.source import KubernetesSource

CLASS = "headroom.internal/xdp"
POOL_LABEL = "apps.openyurt.io/nodepool"
NODE = "edge-a"
VIP = "192.0.2.10"
QUICK = Pace(retry=0.3, absent=0.3)
_OURS = "/apis/headroom.internal/v1alpha1"


class Background:
    """A coroutine on a thread of its own."""

    def __init__(self, coroutine):
        self.error = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(coroutine)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        try:
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        except Exception as error:
            self.error = error
        self._loop.run_until_complete(self._loop.shutdown_default_executor())

    def stop(self):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._task.cancel)
            self._thread.join()
            self._loop.close()


class Follower(Background):
    """A running source, and all that it has published."""

    def __init__(self, link, options):
        self.link, self.options, self.published = link, options, []
        source = KubernetesSource(Api.from_kubeconfig(str(link.kubeconfig)), options)
        super().__init__(source.follow(self.published.append))

    def until(self, condition=lambda desired: True, what=""):
        """The latest Desired, once it meets `condition`."""

        def met():
            if self.error:
                raise self.error
            return next((each for each in self.published[-1:] if condition(each)), None)

        return wait_for(met, what or condition.__qualname__)

    def service(self, key, condition=lambda service: True):
        desired = self.until(lambda d: key in d.services and condition(d.services[key]))
        return desired.services[key]

    def backends(self, key, *names):
        """A Service's backends by name, once they are exactly these."""
        service = self.service(key, lambda s: {each.name for each in s.backends} == set(names))
        return {each.name: each for each in service.backends}


def endpoint(pod, address, node=NODE, **conditions):
    return {
        "addresses": [address],
        "conditions": conditions,
        **({"nodeName": node} if node else {}),
        **({"targetRef": {"kind": "Pod", "name": pod}} if pod else {}),
    }


def owner_of(vip, client, nodes):
    """The node that the client sends the VIP's packets to."""
    entry = client.run(f"ip neighbour show {vip}").stdout
    for node in nodes:
        if json.loads(node.run("ip -json link show eth0").stdout)[0]["address"] in entry:
            return node
    return None


class World(contextlib.ExitStack):
    """Each method that makes an object returns its path. All are deleted at the end."""

    def __init__(self, server, directory):
        super().__init__()
        self.server, self.directory = server, directory
        self._paths = {}
        self.callback(self._delete_all)
        self.namespace = self.new_namespace()

    def new_namespace(self):
        name = f"test-{next(self.server.lab.numbers)}"
        self.server.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
        self.server.request("POST", accounts, {"metadata": {"name": "default"}})
        return name

    def key(self, name):
        return f"{name}.{self.namespace}"

    def get(self, path):
        return self.server.request("GET", path)

    def patch(self, path, **body):
        return self.server.request("PATCH", path, body)

    def set_status(self, path, **status):
        return self.patch(f"{path}/status", status=status)

    def delete(self, path):
        self.server.http.delete(path, params={"gracePeriodSeconds": 0})
        self._paths.pop(path, None)

    def _delete_all(self):
        for path in list(self._paths):
            self.delete(path)

    def put(self, collection, name, meta=None, **body):
        """Make the object, or replace the one of that name."""
        path, body = f"{collection}/{name}", body | {"metadata": {"name": name, **(meta or {})}}
        if path in self._paths:
            wait_for(lambda: self._replace(path, body), f"{path} to be replaced")
        else:
            self.server.request("POST", collection, body)
        self._paths[path] = None
        return path

    def _replace(self, path, body):
        """False if a controller wrote the object's status between our read and our write."""
        if "endpointslices" not in path:
            body["metadata"]["resourceVersion"] = self.get(path)["metadata"]["resourceVersion"]
        response = self.server.http.put(path, json=body)
        assert response.is_success or response.status_code == 409, f"PUT {path}: {response.text}"
        return response.is_success

    def service(self, name, *, vips=(), namespace=None, annotations=None, **spec):
        """With `vips`, as if they had been assigned."""
        spec = {
            "type": "LoadBalancer",
            "loadBalancerClass": CLASS,
            "allocateLoadBalancerNodePorts": False,
            "selector": {"app": name},
            "ports": [{"port": 80, "targetPort": 8080}],
        } | spec
        collection = f"/api/v1/namespaces/{namespace or self.namespace}/services"
        path = self.put(collection, name, {"annotations": annotations}, spec=spec)
        if vips:
            self.set_status(path, loadBalancer={"ingress": [{"ip": each} for each in vips]})
        return path

    def slice(self, service, *endpoints, name=None, family="IPv4", ports=({"port": 8080},)):
        return self.put(
            f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices",
            name or service,
            {"labels": {"kubernetes.io/service-name": service}},
            addressType=family,
            ports=ports,
            endpoints=endpoints,
        )

    def node(self, name, address=None, *, pool=None, labels=None):
        labels = (labels or {}) | ({POOL_LABEL: pool} if pool else {})
        addresses = [{"type": "InternalIP", "address": address}] if address else []
        return self.put("/api/v1/nodes", name, {"labels": labels}, status={"addresses": addresses})

    def pod(self, name, *, node=NODE, labels=None, limits=None, namespace=None):
        """One that runs and is ready."""
        container = {"name": "main", "image": "none", "resources": {"limits": limits}}
        path = self.put(
            f"/api/v1/namespaces/{namespace or self.namespace}/pods",
            name,
            {"labels": labels},
            spec={"nodeName": node, "containers": [container]},
        )
        ready = [{"type": "Ready", "status": "True"}]
        self.set_status(path, phase="Running", podIP="10.244.0.1", conditions=ready)
        return path

    def dispatcher(self, node):
        return self.pod(f"dispatcher-{node}", node=node, labels={"app": "dispatcher"})

    def policy(self, name, **spec):
        collection = f"{_OURS}/namespaces/{self.namespace}/dispatchpolicies"
        return self._custom(collection, "DispatchPolicy", name, {"service": name} | spec)

    def address_pool(self, name, *addresses, **spec):
        spec = {"addresses": addresses} | spec
        return self._custom(f"{_OURS}/addresspools", "AddressPool", name, spec)

    def _custom(self, collection, kind, name, spec):
        return self.put(collection, name, apiVersion=_OURS[6:], kind=kind, spec=spec)

    def follow(self, *, link=None, settings=None, **options):
        """Start a source, with the rights that the chart gives it."""
        pool = {"keyFile": self.directory / "pool.key"} if "peer_selector" in options else None
        options = {
            "settings": NodeSettings(**{"node": NODE, "pool": pool} | (settings or {})),
            "state_dir": self.directory / "state",
            "lb_class": CLASS,
            "pool_label": POOL_LABEL,
            "namespace": self.namespace,
            "cgroup_root": self.directory / "cgroup",
            "kubelet_socket": self.directory / "kubelet.sock",
            "pace": QUICK,
        } | options
        link = link or self.server.link(account="headroom-dispatcher")
        follower = Follower(link, Options(**options))
        self.callback(follower.stop)
        return follower

    def control(self, **options):
        """Start a controller, with the rights that the chart gives it."""
        link = self.server.link(account="headroom-controller")
        options = {"lb_class": CLASS, "pool_label": POOL_LABEL, "pace": QUICK} | options

        async def run():
            async with Api.from_kubeconfig(str(link.kubeconfig)) as api:
                await controller.Controller(api, controller.Options(**options)).run()

        running = Background(run())
        running.link = link
        self.callback(running.stop)
        return running

    def addresses(self, path):
        ingress = self.get(path).get("status", {}).get("loadBalancer", {}).get("ingress", [])
        return [each["ip"] for each in ingress]

    def assigned(self, path):
        return wait_for(lambda: self.addresses(path), f"an address for {path}")

    def verdict(self, path, reason):
        """The message of the object's Accepted condition, once it has this reason."""

        def message():
            for each in self.get(path).get("status", {}).get("conditions", []):
                if each["type"].endswith("Accepted") and each["reason"] == reason:
                    return each["message"]
            return None

        return wait_for(message, f"{path} to be {reason}")
