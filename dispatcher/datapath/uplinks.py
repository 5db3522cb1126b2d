"""Which interfaces we are attached to, how, and why."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyroute2 import AsyncIPRoute, NetlinkError

from dispatcher.datapath import hooks
from dispatcher.datapath.host import Link
from dispatcher.datapath.libbpf import Program, open_pin
from dispatcher.datapath.maps import Map, number_key
from dispatcher.model.config import Attach
from dispatcher.model.status import Attachment

log = logging.getLogger(__name__)

_CLSACT_SIDES = 0xFFFFFFF2, 0xFFFFFFF3  # TC_H_MIN_INGRESS and TC_H_MIN_EGRESS


class Uplinks:
    def __init__(self, links: Map) -> None:
        self._map = links
        keys, values = links.read()
        self._records: dict[int, Any] = {
            int(key): links.value.from_buffer_copy(value.tobytes())
            for key, value in zip(keys, values, strict=True)
        }
        self.attachments: dict[int, Attachment] = {}
        self._refusals: dict[tuple[Link, int], str] = {}
        self._programs: dict[str, Program] = {}

    def use_programs(self, directory: Path) -> None:
        self._programs = {
            name: Program(open_pin(directory / name)) for name in ("xdp", "in", "out", "tunnel")
        }

    def takes_xdp(self, ifindex: int) -> bool:
        """A driver is sure to send XDP's frames only while it runs a program of its own."""
        in_xdp = [number for number, each in self.attachments.items() if each.mode == "xdp"]
        return ifindex in in_xdp or not in_xdp

    async def reconcile(
        self, links: Mapping[int, Link], uplinks: set[int], others: set[int], mode: Attach
    ) -> bool:
        """Attach to `uplinks`, and in tc to `others`; leave the rest. Whether any mode changed."""
        before, self.attachments = self.attachments, {}
        for ifindex in self._records.keys() - links.keys():
            del self._records[ifindex]
            self._map.discard(number_key(ifindex))
        for link in links.values():
            self._records.setdefault(link.ifindex, self._map.value())
            if link.ifindex in uplinks | others:
                wanted = mode if link.ifindex in uplinks else None
                self.attachments[link.ifindex] = self._attach(
                    link, wanted, before.get(link.ifindex)
                )
        for link in links.values():
            if link.ifindex not in self.attachments and self._records[link.ifindex].is_attached:
                await self._detach(link.ifindex)
            mac = type(self._records[link.ifindex].mac)(*link.mac)
            self._note(link.ifindex, mac=mac, mtu=link.mtu, takes_xdp=self.takes_xdp(link.ifindex))
        return before != self.attachments

    def attach_tunnel(self, ifindex: int) -> bool:
        """The device is ours alone, and takes its program with it when it goes."""
        try:
            hooks.add_qdisc(ifindex)
            hooks.set_tc(ifindex, hooks.INGRESS, self._programs["tunnel"])
        except OSError:  # it has been removed, and will be made again
            return False
        return True

    async def detach_all(self) -> None:
        for ifindex, record in self._records.items():
            if record.is_attached:
                await self._detach(ifindex)

    def _attach(self, link: Link, mode: Attach | None, before: Attachment | None) -> Attachment:
        try:
            self._note(link.ifindex, is_attached=True)
            if hooks.add_qdisc(link.ifindex):
                self._note(link.ifindex, made_qdisc=True)
            # Egress first, so that no flow starts whose replies would go untranslated.
            missing = [hooks.set_tc(link.ifindex, hooks.EGRESS, self._programs["out"])]
            hooks.require_two_sides(link.ifindex)
            missing.append(hooks.set_tc(link.ifindex, hooks.INGRESS, self._programs["in"]))
            if any(missing) and before and before.mode != "none":
                log.warning("our tc programs were removed from %s; attached again", link.name)
            against_xdp = self._attach_xdp(
                link, mode, was_xdp=bool(before and before.mode == "xdp")
            )
        except OSError as error:
            now = Attachment(interface=link.name, mode="none", reason=f"{error.strerror}")
        else:
            kind, reason = ("tc", against_xdp) if against_xdp else ("xdp", "the driver runs it")
            now = Attachment(interface=link.name, mode=kind, reason=reason)
        if now != before:
            log.info("%s: %s (%s)", link.name, now.mode, now.reason)
        return now

    def _attach_xdp(self, link: Link, mode: Attach | None, *, was_xdp: bool) -> str | None:
        """Returns the reason, if XDP is not to be had."""
        current, program = hooks.xdp_program(link.ifindex), self._programs["xdp"]
        reason = _reason_against_xdp(link, mode, current) or self._refusals.get((link, program.id))
        if not reason and (current is None or current.id != program.id):
            try:
                hooks.set_xdp(link.ifindex, program, replacing=current)
            except OSError as error:  # not tried again until the link changes
                reason = self._refusals[link, program.id] = f"XDP was refused: {error.strerror}"
            if was_xdp and current is None and not reason:
                log.warning("our XDP program was removed from %s; attached again", link.name)
        if reason and hooks.is_ours(current):
            hooks.set_xdp(link.ifindex, None, replacing=current)
        return reason

    async def _detach(self, ifindex: int) -> None:
        with contextlib.suppress(OSError, NetlinkError):  # the interface may have gone
            if hooks.is_ours(current := hooks.xdp_program(ifindex)):
                hooks.set_xdp(ifindex, None, replacing=current)
            for side in (hooks.INGRESS, hooks.EGRESS):
                hooks.remove_tc(ifindex, side)
            if self._records[ifindex].made_qdisc and not await _has_filters(ifindex):
                hooks.remove_qdisc(ifindex)
        self._note(ifindex, is_attached=False, made_qdisc=False)

    def _note(self, ifindex: int, **fields: Any) -> None:
        record = self._records[ifindex]
        before = bytes(record)
        for name, value in fields.items():
            setattr(record, name, value)
        if bytes(record) != before:
            self._map.put(number_key(ifindex), bytes(record))


def _reason_against_xdp(link: Link, mode: Attach | None, current: Program | None) -> str | None:
    if mode is None:
        return "a backend's replies come in here"
    if mode is Attach.TC:
        return "attach is set to tc"
    if mode is Attach.AUTO and link.kind == "veth":
        return "a veth's peer leaves checksums unfinished, which XDP cannot tell"
    if current and not hooks.is_ours(current):
        return f"another XDP program is attached (id {current.id})"
    return None


async def _has_filters(ifindex: int) -> bool:
    async with AsyncIPRoute() as netlink:
        for side in _CLSACT_SIDES:
            if [each async for each in await netlink.get_filters(index=ifindex, parent=side)]:
                return True
    return False
