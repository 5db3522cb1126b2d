"""From a Kubernetes Service and its EndpointSlices to one of ours. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.load import LoadSpec
from dispatcher.model.policy import Policy
from dispatcher.model.service import Address, Backend, Port, Service
from dispatcher.sources.kubernetes import policies
from dispatcher.sources.kubernetes.mirror import key_of
from dispatcher.sources.kubernetes.objects import (
    Endpoint,
    LoadBalancer,
    ServicePort,
    Slice,
    addresses_in,
)

_SAME_NODE = "kubernetes.io/hostname"
_TOPOLOGIES = (_SAME_NODE, "kubernetes.io/zone", "openyurt.io/nodepool")


class Surroundings(Protocol):
    """What a translation may ask about the rest of the cluster."""

    node: str

    def in_pool(self, node: str) -> bool: ...
    def is_peer(self, node: str) -> bool: ...
    def node_labels(self, node: str) -> Mapping[str, str]: ...
    def pod_labels(self, pod: str) -> Mapping[str, str]: ...
    def local_load(self, pod: str) -> LoadSpec | None: ...


@dataclass(slots=True)
class _Candidate:
    """One pod, gathered from the slices of both families and of every port."""

    endpoint: Endpoint
    addresses: dict[int, Address] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)


def translate(
    balancer: LoadBalancer,
    vips: Sequence[Address],
    slices: Iterable[Slice],
    policy: Policy,
    ranges: Sequence[Port],
    around: Surroundings,
    sites: Sequence[Backend],
) -> Service:
    """Raises InvalidError if the Service can't be served."""
    ports = policies.served(balancer, ranges)
    if not ports and not ranges:
        raise InvalidError("only TCP and UDP ports can be served")
    own_pods_only = policies.calls_backends(policy)
    candidates = {
        name: each
        for name, each in _gather(balancer, slices, vips).items()
        if _is_eligible(each.endpoint, balancer, around)
        and (each.endpoint.pod or not own_pods_only)
    }
    any_ready = any(each.endpoint.ready for each in candidates.values())
    keys = policies.label_keys(policy)
    service: dict[str, Any] = {
        "name": balancer.key,
        "vips": vips,
        "ports": [*(_port(port, candidates.values()) for port in ports), *ranges],
        "sessionAffinity": balancer.affinity,
        "affinityTimeout": balancer.affinity_timeout,
        "sourceRanges": balancer.source_ranges,
        "backends": [
            *(
                _backend(name, candidates[name], balancer.namespace, any_ready, keys, around)
                for name in sorted(candidates)
            ),
            *sites,
        ],
        "policy": policy,
    }
    return validate(Service, service)


def _gather(
    balancer: LoadBalancer, slices: Iterable[Slice], vips: Sequence[Address]
) -> dict[str, _Candidate]:
    families = {vip.version for vip in vips}
    entries = []
    for each in slices:
        ports = {
            port.label: number
            for port in balancer.ports
            if (number := each.ports.get((port.name, port.protocol)))
        }
        entries += [(endpoint, ports) for endpoint in each.endpoints]
    # A pod can be in two slices at once, as can its successor of the same name. The fitter leads.
    entries.sort(key=lambda entry: (not entry[0].ready, entry[0].terminating, entry[0].address))
    found: dict[str, _Candidate] = {}
    for endpoint, ports in entries:
        for address in addresses_in([endpoint.address]):
            if address.version in families and address not in vips:
                name = endpoint.pod or endpoint.address.lstrip(":")
                candidate = found.setdefault(name, _Candidate(endpoint))
                candidate.addresses.setdefault(address.version, address)
                candidate.ports = ports | candidate.ports
    return found


def _is_eligible(endpoint: Endpoint, balancer: LoadBalancer, around: Surroundings) -> bool:
    node = endpoint.node
    if node is None:
        return balancer.topology not in _TOPOLOGIES and not balancer.keeps_client_address
    if node == around.node:
        return True
    if balancer.topology == _SAME_NODE or not around.in_pool(node):
        return False
    # Local promises the client's address, and a node that delivers to its own pods. A hand-off
    # to a peer keeps both promises; full NAT keeps neither.
    return around.is_peer(node) if balancer.keeps_client_address else True


def _port(port: ServicePort, candidates: Iterable[_Candidate]) -> dict[str, Any]:
    """The slices say where pods listen: `targetPort` holds only while they all agree with it."""
    agreed = isinstance(port.target, int) and all(
        each.ports.get(port.label) == port.target for each in candidates
    )
    target = port.target if agreed else port.label
    return {"port": port.port, "protocol": port.protocol, "targetPort": target}


def _backend(
    name: str,
    candidate: _Candidate,
    namespace: str,
    any_ready: bool,
    label_keys: frozenset[str],
    around: Surroundings,
) -> dict[str, Any]:
    endpoint = candidate.endpoint
    pod = key_of(endpoint.pod, namespace) if endpoint.pod else None
    last_resort = not any_ready and endpoint.serving and endpoint.terminating
    backend: dict[str, Any] = {
        "name": name,
        "addresses": [address for _, address in sorted(candidate.addresses.items())],
        "node": endpoint.node,
        "drain": not (endpoint.ready or last_resort),
        "ready": endpoint.ready or endpoint.terminating,
        "ports": candidate.ports,
    }
    if label_keys:
        labels = {
            **(around.node_labels(endpoint.node) if endpoint.node else {}),
            **(around.pod_labels(pod) if pod else {}),
        }
        backend["labels"] = {key: labels[key] for key in sorted(label_keys & labels.keys())}
    if pod and endpoint.node == around.node:
        backend["load"] = around.local_load(pod)
    return backend
