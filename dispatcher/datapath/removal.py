"""Taking Headroom off a host."""

import asyncio
import contextlib
from pathlib import Path

from pyroute2 import AsyncIPRoute

from dispatcher.datapath.build import PinDirectory, require_root
from dispatcher.datapath.maps import Maps
from dispatcher.datapath.peers import remove_tunnel
from dispatcher.datapath.uplinks import Uplinks
from dispatcher.datapath.vips import Vips


def detach(pin_dir: Path) -> None:
    """Remove all that `run` installed."""
    require_root()
    if not pin_dir.exists():
        return
    with contextlib.closing(PinDirectory(pin_dir)) as pins:
        if (pins.path / "maps").exists():
            asyncio.run(_undo(Maps(pins.path / "maps")))
        pins.remove()


async def _undo(maps: Maps) -> None:
    async with AsyncIPRoute() as netlink:
        vips = Vips(maps, netlink)
        await vips.route((), None)
        await vips.place({})
        if maps.settings.share()[0].pool_port:
            await remove_tunnel(netlink)
    await Uplinks(maps.links).detach_all()
