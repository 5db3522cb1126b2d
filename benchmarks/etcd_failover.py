"""What an etcd client sees when a member fails: through a VIP, and with its own list of members.

    sudo .venv/bin/python -m benchmarks.etcd_failover

Two loops of `etcdctl put`, with a timeout of 1 s, write to one cluster at once.
"""

import time
from itertools import pairwise, product
from statistics import median

import typer
from rich.console import Console
from rich.table import Table

from dispatcher.lab import VIP, Lab, wait_for
from tests.recipes.etcd import Etcd, Writer

FAULTS = {
    "killed": lambda etcd, pod: etcd.members[pod].kill(),
    "cut off": lambda etcd, pod: pod.ip("link set eth0 down"),
}


def fail(role, fault):
    """The longest gap, failed writes and lost writes: through the VIP, then client-side."""
    with Lab() as lab:
        etcd = Etcd(lab)

        def writer(addresses):
            return Writer(lambda key: not etcd.ctl(f"put {key} 1", addresses, timeout=1).returncode)

        leader = wait_for(etcd.leader)
        follower = next(pod for pod in etcd.site.pods if pod is not leader)
        with writer([VIP]) as through_vip, writer(etcd.addresses) as client_side:
            time.sleep(1)
            FAULTS[fault](etcd, leader if role == "leader" else follower)
            time.sleep(6)
        stored = wait_for(etcd.keys)
    return [
        (
            max(later - earlier for earlier, later in pairwise(each.acknowledged.values())),
            each.failures,
            len(each.acknowledged.keys() - stored),
        )
        for each in (through_vip, client_side)
    ]


def main(rounds: int = 3):
    table = Table("Fault", "Client", "Longest gap, s", "Failed writes", "Lost writes")
    for role, fault in product(["follower", "leader"], FAULTS):
        runs = zip(*(fail(role, fault) for _ in range(rounds)), strict=True)
        for client, results in zip(["VIP", "client-side"], runs, strict=True):
            gaps, failures, lost = zip(*results, strict=True)
            figures = f"{median(gaps):.2f}", f"{median(failures):g}", str(sum(lost))
            table.add_row(f"{role} {fault}", client, *figures)
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
