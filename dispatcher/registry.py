"""Which Services are being served, and bringing that in line with what is wanted."""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping

from dispatcher.datapath import Datapath
from dispatcher.model.claims import Claims
from dispatcher.model.errors import HeadroomError, NotFoundError
from dispatcher.model.plan import Delivery, Member, Roster
from dispatcher.model.service import Service
from dispatcher.steering import Steering


class Registry:
    """Its coroutines expect one caller at a time."""

    def __init__(self, datapath: Datapath, steering: Steering, *, knows_every_node: bool) -> None:
        self._datapath, self._steering = datapath, steering
        self._knows_every_node = knows_every_node
        """Not so in a cluster, where a pod's node may have no dispatcher."""
        self._claims = Claims()
        self.served: dict[str, Service] = {}
        self.refused: dict[str, str] = {}
        self.doubts: dict[str, str] = {}

    def roster(self, service: str) -> Roster:
        if service not in self.served:
            raise NotFoundError(f"there is no Service named {service}")
        return self._datapath.catalog.listings[service].roster

    def member(self, service: str, backend: str) -> Member:
        for member in self.roster(service).members:
            if member.backend.name == backend:
                return member
        raise NotFoundError(f"Service {service} has no backend named {backend}")

    async def reconcile(
        self, wanted: Mapping[str, Service], *, again: Collection[str] = ()
    ) -> None:
        """A Service that cannot be served as it is now keeps its last form."""
        for name in self.served.keys() - wanted.keys():
            self._withdraw(name)
        changed = [
            each
            for name, each in wanted.items()
            if name in again or each is not self.served.get(name)
        ]
        for service in changed:  # all first, since two Services may be swapping their ports
            self._claims.remove(service.name)
        self.refused = {}
        for service in changed:
            try:
                await self.serve(service)
            except HeadroomError as error:
                self.refused[f"Service {service.name}"] = str(error)
            await asyncio.sleep(0)

    async def serve(self, service: Service) -> None:
        try:
            self._claims.add(service)
            self._steering.watch(await self._datapath.put(service))
        except HeadroomError:
            self._keep_former(service.name)
            raise
        self.served[service.name] = service
        self._review(service.name)

    def _review(self, name: str) -> None:
        service = self.served.get(name)
        roster = self.roster(name) if service and service.backends else None
        self._doubt(f"the policy of {name}", _doubts_about(roster.service) if roster else ())
        strays = _strays(roster) if roster and self._knows_every_node else ()
        self._doubt(f"the backends of {name}", strays)

    def _doubt(self, place: str, doubts: Iterable[str]) -> None:
        if text := "; ".join(doubts):
            self.doubts[place] = text
        else:
            self.doubts.pop(place, None)

    def _keep_former(self, name: str) -> None:
        self._claims.remove(name)
        if former := self.served.get(name):
            try:
                self._claims.add(former)
            except HeadroomError:  # another Service has its ports by now
                self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        del self.served[name]
        self._claims.remove(name)
        self._datapath.remove(name)
        self._steering.forget(name)
        self._review(name)


def _doubts_about(service: Service) -> Iterator[str]:
    """Labels that no backend has. That is valid, since backends come and go, but may be a typo."""
    labels = [each.labels for each in service.backends]
    for number, rule in enumerate(service.policy.rules, 1):
        if not any(map(rule.selects, labels)):
            yield f"rule {number} selects no backend, so its clients are refused"
    division = service.policy.distribution
    if division and not any(division.by in each for each in labels):
        yield f"no backend has the label {division.by}, so `distribution` has no effect"


def _strays(roster: Roster) -> Iterator[str]:
    for member in roster.members:
        if (node := member.backend.node) and member.delivery is Delivery.NAT:
            yield (
                f"{member.backend.name} has `node: {node}`, which is neither this node nor a peer,"
                " so it gets full NAT"
            )
            return  # there may be thousands
