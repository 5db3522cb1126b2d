"""The little that we keep of each Kubernetes object."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Generic, NamedTuple, Self

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import M, validate
from dispatcher.model.kubernetes import ADDRESS_POOL, DISPATCH_POLICY, GROUP
from dispatcher.model.service import Address
from dispatcher.sources.kubernetes.client import Json, Resource
from dispatcher.sources.kubernetes.mirror import key_of

SERVICES = Resource("v1", "services")
NODES = Resource("v1", "nodes")
PODS = Resource("v1", "pods")
SLICES = Resource("discovery.k8s.io/v1", "endpointslices")
POLICIES = Resource.of(DISPATCH_POLICY)
ADDRESS_POOLS = Resource.of(ADDRESS_POOL)

SERVICE_NAME_LABEL = "kubernetes.io/service-name"
_EXCLUDED_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"
_SOURCE_RANGES = "service.beta.kubernetes.io/load-balancer-source-ranges"
_TOPOLOGY = "openyurt.io/topologyKeys"
_ADDRESS_CONDITION = f"{GROUP}/Address"
_POOL_CONDITION = f"pool.{GROUP}/"
_GPU_RESOURCE = re.compile(r"nvidia\.com/.+|amd\.com/gpu|gpu\.intel\.com/(i915|xe)")


def address_condition(node_pool: str) -> str:
    """The type of the Service condition whose message lists a node pool's addresses.

    `status.loadBalancer` cannot say which address is whose, and a tenant can forge an annotation.
    """
    return _POOL_CONDITION + node_pool if node_pool else _ADDRESS_CONDITION


def is_our_condition(name: str) -> bool:
    return name.startswith((f"{GROUP}/", _POOL_CONDITION))


def granted_addresses(status: Json) -> dict[str, tuple[Address, ...]]:
    """What the controller has recorded, by node pool."""
    granted = {}
    for condition in status.get("conditions") or ():
        pool = condition["type"].removeprefix(_POOL_CONDITION).replace(_ADDRESS_CONDITION, "")
        if condition["type"] == address_condition(pool):
            granted[pool] = addresses_in(condition["message"].split(","))
    return granted


def ingress_addresses(status: Json) -> tuple[Address, ...]:
    ingress = status.get("loadBalancer", {}).get("ingress") or ()
    return addresses_in(each["ip"] for each in ingress if "ip" in each)


def addresses_in(texts: Iterable[str]) -> tuple[Address, ...]:
    """Those that are addresses. Older API servers let such as `010.0.0.1` through."""
    found = []
    for text in texts:
        try:
            found.append(ip_address(text.strip()))
        except ValueError:
            continue
    return tuple(found)


def is_gpu(resource_name: str) -> bool:
    return _GPU_RESOURCE.fullmatch(resource_name) is not None


class ServicePort(NamedTuple):
    name: str
    protocol: str
    port: int
    target: int | str

    @property
    def label(self) -> str:
        """Its name in a backend's `ports`. Kubernetes allows none, or one of digits alone."""
        return self.name if any(map(str.isalpha, self.name)) else f"{self.protocol}:{self.port}"


@dataclass(frozen=True, slots=True)
class LoadBalancer:
    """A Service that is ours to serve."""

    key: str
    namespace: str
    ports: tuple[ServicePort, ...]
    has_selector: bool
    affinity: str
    affinity_timeout: int | None
    source_ranges: tuple[str, ...]
    keeps_client_address: bool
    topology: str | None
    granted: Mapping[str, tuple[Address, ...]]
    ingress: tuple[Address, ...]

    @classmethod
    def parse(cls, raw: Json, lb_class: str | None) -> Self | None:
        meta, spec, status = raw["metadata"], raw["spec"], raw.get("status", {})
        if spec.get("type") != "LoadBalancer" or spec.get("loadBalancerClass") != lb_class:
            return None
        annotations = meta.get("annotations") or {}
        annotated = annotations.get(_SOURCE_RANGES, "").split(",")
        ranges = spec.get("loadBalancerSourceRanges") or annotated
        client_ip = spec.get("sessionAffinityConfig", {}).get("clientIP", {})
        return cls(
            key=key_of(meta["name"], meta["namespace"]),
            namespace=meta["namespace"],
            ports=tuple(
                ServicePort(p.get("name", ""), p["protocol"], p["port"], p["targetPort"])
                for p in spec.get("ports") or ()
            ),
            has_selector=bool(spec.get("selector")),
            affinity=spec.get("sessionAffinity", "None"),
            affinity_timeout=client_ip.get("timeoutSeconds"),
            source_ranges=tuple(_network(each.strip()) for each in ranges if each.strip()),
            keeps_client_address=spec.get("externalTrafficPolicy") == "Local",
            topology=annotations.get(_TOPOLOGY),
            granted=granted_addresses(status),
            ingress=ingress_addresses(status),
        )

    def vips(self, node_pool: str) -> tuple[Address, ...]:
        if self.granted or node_pool:
            return self.granted.get(node_pool, ())
        return self.ingress  # Another allocator's, or one that the controller has yet to adopt.


def _network(text: str) -> str:
    try:
        return str(ip_network(text, strict=False))  # Kubernetes allows host bits.
    except ValueError:
        return text  # Leaving it out could open the Service to all. The model refuses it.


class Endpoint(NamedTuple):
    address: str
    node: str | None
    pod: str | None
    """None unless it is a pod of the Service's own namespace."""
    ready: bool
    serving: bool
    terminating: bool


@dataclass(frozen=True, slots=True)
class Slice:
    service: str
    ports: Mapping[tuple[str, str], int]
    """By the name and protocol of the Service's port."""
    endpoints: tuple[Endpoint, ...]

    @classmethod
    def parse(cls, raw: Json) -> Self | None:
        if raw["addressType"] == "FQDN":
            return None
        namespace = raw["metadata"]["namespace"]
        return cls(
            service=key_of(raw["metadata"]["labels"][SERVICE_NAME_LABEL], namespace),
            ports={
                (each.get("name", ""), each.get("protocol", "TCP")): each["port"]
                for each in raw.get("ports") or ()
                if 0 < (each.get("port") or 0) < 65536
            },
            endpoints=tuple(_endpoint(each, namespace) for each in raw.get("endpoints") or ()),
        )


def _endpoint(raw: Json, namespace: str) -> Endpoint:
    conditions, target = raw.get("conditions") or {}, raw.get("targetRef") or {}
    is_own_pod = target.get("kind") == "Pod" and target.get("namespace", namespace) == namespace
    ready = conditions.get("ready", True)
    return Endpoint(
        address=raw["addresses"][0],  # Kubernetes gives no meaning to the others.
        node=sys.intern(raw["nodeName"]) if "nodeName" in raw else None,
        pod=target.get("name") if is_own_pod else None,
        ready=ready,
        serving=conditions.get("serving", ready),
        terminating=conditions.get("terminating", False),
    )


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: Mapping[str, str]
    addresses: tuple[Address, ...]
    cordoned: bool

    @classmethod
    def parse(cls, raw: Json) -> Self:
        labels = raw["metadata"].get("labels") or {}
        listed = raw.get("status", {}).get("addresses") or ()
        return cls(
            name=raw["metadata"]["name"],
            labels={sys.intern(key): sys.intern(value) for key, value in labels.items()},
            addresses=addresses_in(a["address"] for a in listed if a["type"] == "InternalIP"),
            cordoned=raw.get("spec", {}).get("unschedulable", False),
        )

    @property
    def excluded(self) -> bool:
        return _EXCLUDED_LABEL in self.labels


@dataclass(frozen=True, slots=True)
class Pod:
    """Of a watch on metadata alone, only `key` and `labels` say anything."""

    key: str
    labels: Mapping[str, str]
    uid: str
    node: str | None
    started: bool
    ready: bool
    hopeful: bool
    """It runs, and its last run did not give up with an error."""
    wants_gpu: bool

    @classmethod
    def parse(cls, raw: Json) -> Self:
        meta, spec, status = raw["metadata"], raw.get("spec", {}), raw.get("status", {})
        containers = [*spec.get("containers", ()), *spec.get("initContainers", ())]
        limits = (name for c in containers for name in c.get("resources", {}).get("limits", ()))
        conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
        return cls(
            key=key_of(meta["name"], meta["namespace"]),
            labels=meta.get("labels") or {},
            # The kubelet knows a static pod by another UID than its mirror in the API.
            uid=(meta.get("annotations") or {}).get("kubernetes.io/config.mirror", meta["uid"]),
            node=spec.get("nodeName"),
            started="podIP" in status and status.get("phase") not in ("Succeeded", "Failed"),
            ready=conditions.get("Ready") == "True",
            hopeful=any(map(_is_hopeful, status.get("containerStatuses") or ())),
            wants_gpu=any(map(is_gpu, limits)),
        )


def _is_hopeful(container: Json) -> bool:
    last = container.get("lastState", {}).get("terminated", {})
    return "running" in container.get("state", {}) and last.get("exitCode") != 1


@dataclass(frozen=True, slots=True)
class Custom(Generic[M]):
    """One of our own resources: its `spec`, or the `error` in it."""

    key: str
    namespace: str
    created: str
    service: str
    """The key of the Service that it names, if any."""
    spec: M | None
    error: str | None
    raw: Json = field(repr=False)

    @staticmethod
    def parse(raw: Json, model: type[M]) -> "Custom[M]":
        meta, spec, error = trim(raw)["metadata"], None, None
        namespace = meta.get("namespace", "")
        try:
            spec = validate(model, raw.get("spec") or {})
        except InvalidError as fault:
            error = str(fault)
        return Custom(
            key=key_of(meta["name"], namespace),
            namespace=namespace,
            created=meta["creationTimestamp"],
            service=key_of((raw.get("spec") or {}).get("service", ""), namespace),
            spec=spec,
            error=error,
            raw=raw,
        )


def trim(raw: Json) -> Json:
    """Drop the bookkeeping that is most of an object's size."""
    meta = raw["metadata"]
    meta.pop("managedFields", None)
    (meta.get("annotations") or {}).pop("kubectl.kubernetes.io/last-applied-configuration", None)
    return raw
