"""Taking Headroom off a host."""

import asyncio
import contextlib
import socket
from pathlib import Path

from pyroute2 import AsyncIPRoute

from dispatcher.datapath import hooks
from dispatcher.datapath.build import PinDirectory, require_root
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.peers import remove_tunnel
from dispatcher.datapath.uplinks import Uplinks
from dispatcher.datapath.vips import Vips
from dispatcher.model.errors import NotFoundError


def detach(pin_dir: Path) -> bool:
    """Remove all that `run` installed. Whether there was anything."""
    require_root()
    if (pin_dir / "maps").exists() or any(pin_dir.glob("staging-*")):
        with contextlib.closing(PinDirectory(pin_dir)) as pins:
            if (pins.path / "maps").exists():
                asyncio.run(_undo(Maps(pins.path / "maps")))
            pins.remove()
        return True
    for ifindex, name in socket.if_nameindex():
        if hooks.tc_filter(ifindex, hooks.INGRESS):
            raise NotFoundError(
                f"Headroom is attached to {name}, but not pinned in {pin_dir}:"
                " give the --pin-dir that `run` was given"
            )
    return False


async def _undo(maps: Maps) -> None:
    async with AsyncIPRoute() as netlink:
        vips = Vips(maps, netlink)
        await vips.route((), None)
        await vips.place({})
        if maps.settings.share()[0].pool_port:
            await remove_tunnel(netlink)
    await Uplinks(maps.links).detach_all()
