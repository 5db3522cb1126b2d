"""Time a weighted Maglev table, beside the paper's loop, and count the slots that a change moves.

.venv/bin/python benchmarks/maglev.py
"""

import timeit

import numpy as np

from dispatcher.placement.maglev import maglev, name_hashes


def paper_maglev(hashes, size):
    """The unweighted algorithm as published, in plain Python."""
    walks = [[(each >> 32) % size, each % (size - 1) + 1] for each in hashes.tolist()]
    table = [-1] * size
    for turn in range(size):
        walk = walks[turn % len(walks)]
        while table[walk[0]] >= 0:
            walk[0] = (walk[0] + walk[1]) % size
        table[walk[0]] = turn % len(walks)
    return np.array(table)


def milliseconds(function, *arguments, repeat):
    return 1000 * np.median(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeat))


def main():
    print("backends  slots     ms  paper's ms  share error  moved by a removal (paper's; least)")
    for backends, size in [(10, 4093), (100, 4093), (100, 65537), (1000, 65537), (4096, 65537)]:
        hashes = name_hashes([f"pod-{number}" for number in range(backends)])
        weights = np.random.default_rng(1).uniform(1, 10, backends)
        shares = np.bincount(maglev(hashes, weights, size)) / size
        equal = np.ones(backends)
        moved = maglev(hashes, equal, size) != maglev(hashes[:-1], equal[:-1], size)
        paper_moved = paper_maglev(hashes, size) != paper_maglev(hashes[:-1], size)
        print(
            f"{backends:8} {size:6} {milliseconds(maglev, hashes, weights, size, repeat=51):6.2f}"
            f" {milliseconds(paper_maglev, hashes, size, repeat=3):11.1f}"
            f" {abs(shares - weights / weights.sum()).max():12.3%}"
            f"  {moved.mean():.2%} ({paper_moved.mean():.2%}; {1 / backends:.2%})"
        )


if __name__ == "__main__":
    main()
