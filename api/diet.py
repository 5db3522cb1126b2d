"""Keeps the daemon small. These choices bind the whole process, so only `run` makes them."""

import asyncio
import ctypes
import gc
import os

_M_ARENA_MAX = -8  # malloc.h
_TRIM_SECONDS = 5
_libc = ctypes.CDLL(None)


def begin() -> None:
    """Call before the daemon is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy starts a thread for each core
    _libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps a heap of its own


async def keep_giving_back() -> None:
    """Return to the kernel what starting, or a large reply, has left free."""
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        _libc.malloc_trim(0)


def freeze() -> None:
    """Call once all is imported: full collections need not walk it again."""
    gc.collect()
    gc.freeze()
