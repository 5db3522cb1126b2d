"""Keeps the daemon small. These choices bind the whole process, so only `run` makes them."""

import asyncio
import ctypes
import gc
import importlib.util
import os
import sys

_M_ARENA_MAX = -8  # malloc.h
_TRIM_SECONDS = 5
_libc = ctypes.CDLL(None)


def begin() -> None:
    """Call before the daemon is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy starts a thread for each core
    _libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps a heap of its own
    # FastAPI would import all of it, only to learn that none of our models is one of its.
    sys.modules["pydantic.v1"] = None  # type: ignore[assignment]
    _import_rtnetlink_alone()


async def keep_giving_back() -> None:
    """Return to the kernel what starting, or a large reply, has left free."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        _libc.malloc_trim(0)


def freeze() -> None:
    """Call once all is imported: full collections need not walk it again."""
    gc.collect()
    gc.freeze()


def _import_rtnetlink_alone() -> None:
    """pyroute2's `__init__` imports every protocol that it speaks, and SQLite: 5 MB."""
    spec = importlib.util.find_spec("pyroute2")
    assert spec
    package = sys.modules["pyroute2"] = importlib.util.module_from_spec(spec)
    from pyroute2.iproute.linux import AsyncIPRoute
    from pyroute2.netlink.exceptions import NetlinkError

    vars(package).update(AsyncIPRoute=AsyncIPRoute, NetlinkError=NetlinkError)
