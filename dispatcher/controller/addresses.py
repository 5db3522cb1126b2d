"""Gives each Service its addresses, and records them in its status."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dispatcher.controller.allocator import Allocator, Grants, Range, Request
from dispatcher.controller.requests import read_request, requested_addresses
from dispatcher.controller.status import Finding, write_status
from dispatcher.controller.view import POOL_SERVICES, Service, View
from dispatcher.model.errors import ConflictError, InvalidError, NoRoomError
from dispatcher.model.kubernetes import GROUP
from dispatcher.model.service import Address, Port, Protocol
from dispatcher.sources.kubernetes import objects, policies
from dispatcher.sources.kubernetes.client import Api, Json
from dispatcher.sources.kubernetes.objects import LoadBalancer, ingress_addresses

ACCEPTED = f"{GROUP}/Accepted"

_REASONS = {InvalidError: "Invalid", ConflictError: "AddressInUse", NoRoomError: "NoAddress"}


class Addresses:
    def __init__(self, api: Api, view: View) -> None:
        self.allocator = Allocator()
        self.waiting: set[str] = set()
        """The Services that lack something, which another may free."""
        self._api, self._view = api, view
        self._node_pools: list[str] = []

    def survey(self, ranges: list[Range], node_pools: set[str]) -> None:
        """Learn what there is to give, and who has what. The oldest Service wins a clash."""
        self.allocator.ranges = ranges
        named = {pool for each in ranges for pool in each.spec.node_pools}
        self._node_pools = sorted(node_pools | named)
        services = self._view.services.items.values()
        for service in sorted(services, key=lambda s: s.raw["metadata"]["creationTimestamp"]):
            if service.balancer:
                self._recall(service, self._request(service, service.balancer))

    async def reconcile(self, key: str) -> bool:
        """Returns whether others may now fare better."""
        service = self._view.services.items.get(key)
        grants: Grants = {}
        self.waiting.discard(key)
        if service and service.balancer:
            grants, complaints = self._decide(service, service.balancer)
            if complaints:
                self.waiting.add(key)
            await self._record(service, grants, complaints)
        elif service and not service.is_anothers:  # No longer a LoadBalancer.
            await write_status(
                self._api, objects.SERVICES, service.raw, [], owns=objects.is_our_condition
            )
        # Only now that no status shows an address may another Service have it.
        return self.allocator.keep_only(key, grants)

    def _request(self, service: Service, balancer: LoadBalancer) -> Request:
        ranges: Sequence[Port] = ()
        if found := policies.ruling(self._view.policies.group(service.key)):
            with contextlib.suppress(InvalidError):
                _, ranges = policies.accept(found, balancer)
        return read_request(service.raw, balancer, ranges)

    def _recall(self, service: Service, request: Request) -> None:
        if not self.allocator.node_pools_of(service.key):
            recorded = objects.granted_addresses(service.raw["status"])
            self.allocator.hold(request, recorded or self._inherited(service))

    def _inherited(self, service: Service) -> Grants:
        """What another balancer gave the Service, as far as our AddressPools have it."""
        if service.has_pool_services:
            shown = [
                (address, [each.node_pool])
                for each in self._view.pool_services.group(service.key)
                for address in ingress_addresses(each.raw.get("status") or {})
            ]
        else:
            shown = [(each, self._node_pools) for each in ingress_addresses(service.raw["status"])]
        grants: dict[str, list[Address]] = {}
        for address, node_pools in shown:
            ranges = [each for each in self.allocator.ranges if address in each]
            for pool in [p for p in node_pools if any(r.spec.serves(p) for r in ranges)][:1]:
                grants.setdefault(pool, []).append(address)
        return grants

    def _node_pools_for(self, service: Service) -> list[str]:
        if service.has_pool_services:
            return sorted(each.node_pool for each in self._view.pool_services.group(service.key))
        held = self.allocator.node_pools_of(service.key)
        return [
            pool
            for pool in self._node_pools
            if pool in held or any(each.spec.serves(pool) for each in self.allocator.ranges)
        ]

    def _decide(
        self, service: Service, balancer: LoadBalancer
    ) -> tuple[dict[str, list[Address]], list[Finding]]:
        request = self._request(service, balancer)
        self._recall(service, request)
        grants, complaints = {}, []
        node_pools = self._node_pools_for(service)
        for pool in node_pools:
            try:
                asked = replace(request, addresses=requested_addresses(service.raw))
                self._check_replaceable(service, asked)
                grants[pool] = self.allocator.assign(asked, pool)
            except (InvalidError, ConflictError, NoRoomError) as error:
                grants[pool] = self.allocator.keep(request, pool)
                where = f"node pool {pool}: " if pool else ""
                complaints.append(_complaint(_REASONS[type(error)], f"{where}{error}"))
        if not node_pools and service.has_pool_services:
            complaints.append(_complaint("NoAddress", "OpenYurt has made no PoolService for it"))
        elif not node_pools:
            complaints.append(_complaint("NoAddress", "no AddressPool serves the cluster's nodes"))
        return grants, [*complaints, *_unservable(balancer)]

    def _check_replaceable(self, service: Service, request: Request) -> None:
        """Clients know the address that another balancer gave, and its AddressPool may be next."""
        status = service.raw["status"]
        if request.addresses or request.address_pool or objects.granted_addresses(status):
            return
        shown = () if service.has_pool_services else ingress_addresses(status)
        if shown and not any(a in each for a in shown for each in self.allocator.ranges):
            raise NoRoomError(
                f"it has {_listed(shown)} from another balancer: add that to an AddressPool,"
                " or ask for another address"
            )

    async def _record(self, service: Service, grants: Grants, complaints: list[Finding]) -> None:
        everywhere = list(dict.fromkeys(each for found in grants.values() for each in found))
        verdict = Finding(ACCEPTED, True, "Assigned", f"assigned {_listed(everywhere)}")
        if complaints:
            verdict = complaints[0]._replace(message="; ".join(c.message for c in complaints))
        findings = [verdict] + [
            Finding(objects.address_condition(pool), True, "Assigned", _listed(found), False)
            for pool, found in grants.items()
            if found
        ]
        # Until we have an address to put in its place, another balancer's stays.
        is_ours = everywhere or objects.granted_addresses(service.raw["status"])
        fields = _load_balancer(everywhere) if is_ours and not service.has_pool_services else {}
        owns = objects.is_our_condition
        await write_status(self._api, objects.SERVICES, service.raw, findings, fields, owns=owns)
        for each in self._view.pool_services.group(service.key) if is_ours else ():
            fields = _load_balancer(grants.get(each.node_pool, ()))
            await write_status(self._api, POOL_SERVICES, each.raw, [], fields, owns=owns)


def _unservable(balancer: LoadBalancer) -> Iterator[Finding]:
    for port in balancer.ports:
        if port.protocol not in tuple(Protocol):
            message = f"{port.protocol} port {port.port} is not served: only TCP and UDP are"
            yield _complaint("UnsupportedProtocol", message)
    try:
        policies.check_service(balancer, ())
    except InvalidError as error:
        yield _complaint("Invalid", str(error))


def _complaint(reason: str, message: str) -> Finding:
    return Finding(ACCEPTED, False, reason, message)


def _listed(addresses: Sequence[Address]) -> str:
    return ", ".join(map(str, addresses))


def _load_balancer(addresses: Sequence[Address]) -> Json:
    ingress = [{"ip": str(each), "ipMode": "VIP"} for each in addresses]
    return {"loadBalancer": {"ingress": ingress} if ingress else None}
