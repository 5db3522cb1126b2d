"""Lookup tables whose slots are divided by weight: Maglev's, and a rotation."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.intp]

_MOST_BACKENDS = 2**14
# Each round fills about two thirds of the empty slots, so six leave one slot in four hundred.
_ROUNDS = 6


def table_size(backends: int) -> int:
    """A prime. A new size moves nearly every slot, so there are only two."""
    return 4093 if backends <= 128 else 65537


def name_hashes(names: Sequence[str]) -> NDArray[np.uint64]:
    """Hashes that are the same on every node and in every release."""
    digests = (blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), dtype="<u8")


def maglev(hashes: NDArray[np.uint64], weights: NDArray[np.float64], size: int) -> Indexes:
    """The index of the backend in each slot. `size` is prime, and some weight is positive.

    As in Maglev, each backend walks its own permutation of the slots and claims the empty ones.
    Here all walk at once, each as far as should meet its quota, so a round is a few array calls.
    """
    order = np.argsort(hashes)
    position = ((hashes[order] >> 32) % size).astype(np.intp)
    skip = ((hashes[order] & 0xFFFFFFFF) % (size - 1) + 1).astype(np.intp)
    owed = _quotas(weights[order], size)
    backends = np.arange(len(order))
    bids = np.full(size, np.iinfo(np.intp).max)
    empty = np.ones(size, bool)

    for _ in range(_ROUNDS):
        if not owed.any():
            break
        # All the walks of the round, end to end.
        steps = owed * size // owed.sum()
        first = steps.cumsum() - steps
        slots = _progressions(position, skip, steps)
        slots -= slots // size * size  # several times faster than %
        position = (position + steps * skip) % size

        found = np.flatnonzero(empty.take(slots))
        first_found = found.searchsorted(first)
        claims = np.minimum(np.diff(first_found, append=len(found)), owed)
        found = found.take(_progressions(first_found, np.ones_like(claims), claims))
        slots = slots.take(found)

        # Of two claims to a slot, the one earlier in its walk stands: that moves the fewest slots.
        # A bid has that time in its high bits, and the backend in its low ones.
        pace = (2**30 // np.maximum(steps, 1)) * _MOST_BACKENDS
        found *= pace.repeat(claims)
        found += (backends - first * pace).repeat(claims)
        np.minimum.at(bids, slots, found)
        empty[slots] = False
        won = np.flatnonzero(bids.take(slots) == found)
        owed -= np.diff(won.searchsorted(claims.cumsum()), prepend=0)

    bids &= _MOST_BACKENDS - 1
    bids[empty] = backends.repeat(owed)
    table: Indexes = order[bids]
    return table


def _progressions(starts: Indexes, steps: Indexes, lengths: Indexes) -> Indexes:
    """Several arithmetic progressions, end to end."""
    terms = np.arange(lengths.sum())
    terms *= steps.repeat(lengths)
    terms += (starts - (lengths.cumsum() - lengths) * steps).repeat(lengths)
    return terms


def rotation(weights: NDArray[np.float64], size: int) -> Indexes:
    """At most `size` turns, with each backend's spaced evenly."""
    takers = int(np.count_nonzero(weights))
    quotas = _quotas(weights, size // takers * takers)
    backend = np.repeat(np.arange(len(weights)), quotas)
    turn = np.arange(len(backend)) - (quotas.cumsum() - quotas)[backend]
    return backend[np.argsort((turn + 0.5) / quotas[backend], kind="stable")]


def _quotas(weights: NDArray[np.float64], size: int) -> Indexes:
    """Divide the slots by largest remainder."""
    exact = weights / weights.sum() * size
    quotas: Indexes = exact.astype(np.intp)
    quotas[np.argsort(quotas - exact, kind="stable")[: size - quotas.sum()]] += 1
    return quotas
