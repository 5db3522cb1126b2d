"""This node as a member of its pool, which may be a pool of one."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dispatcher.model.config import NodeSettings
from dispatcher.model.errors import HeadroomError
from dispatcher.model.load import Loads
from dispatcher.model.plan import Counts, Plan, Roster
from dispatcher.model.pool import Segment
from dispatcher.model.service import Address
from dispatcher.model.status import BackendState, PeerStatus
from dispatcher.pacing import Every
from dispatcher.pool.company import Company
from dispatcher.pool.kernel import Journal, Vips, Ways
from dispatcher.pool.keys import Keys
from dispatcher.pool.messages import Eviction, Message, Overrides, Report, State
from dispatcher.pool.overrides import Register
from dispatcher.pool.reports import Reports
from dispatcher.pool.steward import Steward


class PoolNode:
    def __init__(
        self, settings: NodeSettings, state_dir: Path, *, vips: Vips, journal: Journal, ways: Ways
    ) -> None:
        """Raises if the pool's key cannot be read: there is no pool without one."""
        self._settings, self._vips, self._journal, self._ways = settings, vips, journal, ways
        self.register = Register(state_dir)
        self.requests: asyncio.Queue[Overrides | Eviction] = asyncio.Queue(1024)
        """What operators have asked of our peers, for the daemon to do here too."""
        self._steward = Steward(settings.node, vips)
        self._keys = self._steward.ownership.keys = (
            Keys(settings.pool.key_file) if settings.pool else None
        )
        self._reports = Reports()
        self._rosters: dict[str, Roster] = {}
        self._company: Company | None = None
        self._state = State()
        self._healthy = np.zeros(0, np.bool_)
        self._faults: dict[str, str] = {}
        self._every = Every()
        self._is_live = False

    def watch(self, roster: Roster) -> None:
        former = self._rosters.get(roster.service.name)
        self._rosters[roster.service.name] = roster
        self._steward.serve(roster.service.vips, former.service.vips if former else ())
        self._reports.watch(roster)

    def forget(self, service: str) -> None:
        self._steward.serve((), self._rosters.pop(service).service.vips)
        self._reports.forget(service)

    @property
    def has_heard_all(self) -> bool:
        return self._company is None or self._company.is_introduced(time.monotonic())

    def go_live(self) -> None:
        """No VIP is taken before its packets can be forwarded."""
        self._is_live = True
        self.review()

    def close(self) -> None:
        if self._company:
            self._company.close()
            self._company = None

    async def keep_up(
        self, settings: NodeSettings, segments: tuple[Segment, ...], now: float
    ) -> None:
        """Follow the settings and the host. For each tick."""
        has_changed, self._settings = settings != self._settings, settings
        if settings.node != self._steward.name:
            self._rename(settings.node)
        is_due = self._every(1, now)
        if has_changed or is_due or not self._is_live:
            self._attempt("pool key", self._load_keys)
            await self._keep_company()
        await self._steward.fit(segments)
        if self._every(0.25, now) or has_changed:
            await self._vips.route(self._routed_vips(), settings.route_table)
            self._steer(now)
        if self._company and is_due:
            self._company.forget_long_dead(now)

    def review(self) -> None:
        """Act on whatever has changed about who should own what, and tell our peers."""
        now, steward = time.monotonic(), self._steward
        may_start = self._is_live and (self._company is not None or not self._ways.addresses)
        steward.review(self._company, wants_vips=self._wants_vips, may_start=may_start, now=now)
        if self._company:
            state = State.model_construct(
                wants_vips=self._wants_vips,
                draining=self.register.draining,
                networks=tuple(segment.network for segment in steward.reachable),
                claims=tuple(steward.ownership.claims.items()),
                tunnel_token=self._ways.token,
            )
            if state != self._state:
                self._state = state
                self._company.mesh.broadcast(state)

    def tell(self, message: Overrides | Eviction) -> None:
        if self._company:
            self._company.mesh.broadcast(message)

    def decide(
        self,
        place: Callable[[Counts, NDArray[np.bool_]], Plan],
        counts: Counts,
        loads: Loads,
        up: NDArray[np.bool_],
        now: float,
    ) -> Plan:
        """Have `place` plan for the whole pool, and give peers the last word on their backends."""
        company, reports = self._company, self._reports
        if not self._ways.addresses and not self.register.draining:
            plan = replace(place(counts, up), elsewhere=np.zeros_like(counts.sessions))
            self._healthy = plan.usable & up
            return plan
        everyone = set(self._ways.addresses)
        pool_counts, pool_up = reports.widen(
            counts, up, dead=company.failed(now) if company else ()
        )
        own_plan = place(pool_counts, pool_up)
        plan = reports.overlay(
            own_plan,
            silent=company.silent(now) if company else everyone,
            draining=company.draining() if company else (),
            is_draining=self.register.draining,
        )
        self._healthy = plan.usable & pool_up
        if (
            company
            and self._is_live
            and (
                report := reports.report(own_plan, counts, loads, up, peers=len(everyone), now=now)
            )
        ):
            company.mesh.broadcast(report)
        return plan

    def describe(self, row: int, node: str) -> dict[str, Any]:
        """What we know of a peer's backend, as fields of a BackendStatus."""
        company, now = self._company, time.monotonic()
        told = self._reports.describe(row)
        if company is None or told is None or node in company.silent(now):
            how = (
                "does not answer"
                if company and node in company.failed(now, after=0)
                else "is silent"
            )
            return {
                "state": BackendState.DOWN,
                "reason": f"its node, {node}, {how}",
                "health": "unknown",
            }
        age = now - (company.heard[node].reported or now)
        if node in company.draining():
            return told | {
                "state": BackendState.DRAINING,
                "reason": f"its node, {node}, is draining",
            }
        return told | {"reason": f"its node, {node}, decides its room", "load_age": round(age, 2)}

    @property
    def vips(self) -> tuple[str, ...]:
        return tuple(map(str, self._steward.ownership.claims))

    def peers(self) -> list[PeerStatus]:
        ours = PeerStatus(
            name=self._settings.node,
            address=str(self._ways.own_address or ""),
            state="self",
            draining=self.register.draining,
            report_age=None,
            handoff=None,
            vips=self.vips,
        )
        return sorted([ours, *self._other_peers()], key=lambda each: each.name)

    def problems(self) -> dict[str, str]:
        theirs = self._company.mesh.problems if self._company else {}
        state = {"pool state": self.register.problem} if self.register.problem else {}
        return self._faults | state | {f"peer {name}": text for name, text in theirs.items()}

    @property
    def _wants_vips(self) -> bool:
        return not (self._settings.cordoned or self.register.draining)

    def _other_peers(self) -> Iterator[PeerStatus]:
        if not (company := self._company):
            return
        now, latest = time.monotonic(), self._steward.ownership.latest
        dead, silent, draining = (
            company.failed(now, after=0),
            company.silent(now),
            company.draining(),
        )
        for name, heard in company.heard.items():
            held = () if name in dead else heard.claims.items()
            yield PeerStatus(
                name=name,
                address=str(company.liveness.pulses[name].address),
                state="dead" if name in dead else "silent" if name in silent else "alive",
                draining=name in draining,
                report_age=None if heard.reported is None else round(now - heard.reported, 2),
                handoff=self._ways.handoffs.get(name),
                vips=tuple(str(vip) for vip, claim in held if latest.get(vip) == claim),
            )

    def _rename(self, name: str) -> None:
        self.close()
        self._steward = Steward(name, self._vips)
        self._steward.ownership.keys = self._keys
        for roster in self._rosters.values():
            self._steward.serve(roster.service.vips, ())

    def _attempt(self, what: str, step: Callable[[], None]) -> None:
        try:
            step()
        except HeadroomError as error:
            self._faults[what] = str(error)
        else:
            self._faults.pop(what, None)

    def _load_keys(self) -> None:
        pool, ownership = self._settings.pool, self._steward.ownership
        if pool is None:
            self._keys = ownership.keys = None
            return
        if self._keys is None:
            self._keys = ownership.keys = Keys(pool.key_file)
        else:
            self._keys.path = pool.key_file
            if not self._keys.reload():
                return
        ownership.renew(ownership.claims.keys(), time.monotonic())

    async def _keep_company(self) -> None:
        pool, address = self._settings.pool, self._ways.own_address
        if self._company and (
            not pool or (self._company.address, self._company.port) != (address, pool.port)
        ):
            self.close()
        self._faults.pop("pool", None)
        if pool and address and self._keys and not self._company:
            try:
                company = Company(
                    self._settings.node,
                    self._keys,
                    address,
                    pool,
                    vips=self._vips,
                    journal=self._journal,
                    greeting=self._greeting,
                    receive=self._receive,
                    on_change=self._on_change,
                )
                await company.listen()
                self._company = company
            except HeadroomError as error:
                self._faults["pool"] = str(error)
        if (
            self._company
            and {n: p.address for n, p in self._company.liveness.pulses.items()}
            != self._ways.addresses
        ):
            self._company.set_peers(self._ways.addresses)

    def _on_change(self) -> None:
        self.review()
        self._steer(time.monotonic())

    def _steer(self, now: float) -> None:
        heard = self._company.heard.items() if self._company else ()
        tokens = {name: each.state.tunnel_token for name, each in heard if each.state}
        self._ways.steer(tokens, self._company.failed(now) if self._company else ())

    def _greeting(self) -> Iterator[Message]:
        self._reports.hurry()
        self.review()
        yield self._state
        yield Overrides(written=tuple(self.register.written.values()))

    def _receive(self, peer: str, message: Message) -> None:
        if isinstance(message, Report):
            self._reports.receive(peer, message)
        elif isinstance(message, Overrides | Eviction) and not self.requests.full():
            self.requests.put_nowait(message)

    def _routed_vips(self) -> set[Address]:
        if not (self._settings.route_table and self._wants_vips):
            return set()
        healthy = set(np.flatnonzero(self._healthy).tolist())
        return {
            vip
            for roster in self._rosters.values()
            if any(member.row in healthy for member in roster.members)
            for vip in roster.service.vips
        }
