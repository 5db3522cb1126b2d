"""Dividing sessions and replicas: shares, spill and return, `kubectl scale`, and a packet's cost.

sudo .venv/bin/python -m benchmarks.scaler [--only NAME]

`spill` needs a machine that is otherwise idle, since a busy node counts as full.
"""

import time
from collections import Counter
from statistics import median

import typer

from benchmarks import packets
from dispatcher.lab import Cgroup, Lab, Site, wait_for
from dispatcher.lab.dispatcher import installed_headroom
from tests.division.clusters import Federation, start_clusters, target
from tests.division.sites import TwoSites

ROUNDS = 5
SPIN = "sh -c 'while :; do :; done'"
WEIGHTS = {"a": 60, "b": 30, "c": 10}
WEIGHTED = {
    "by": "rack",
    "type": "Weighted",
    "overrides": [{"name": name, "weight": weight} for name, weight in WEIGHTS.items()],
}


def spread(seconds):
    return f"median {median(seconds):.2f} s, worst {max(seconds):.2f} s of {len(seconds)}"


def shares(lab):
    site = Site(lab, pods=0, hosts=7)
    site.serve_echo()
    racks = dict(zip((each.name for each in site.hosts), "abbcccc", strict=True))
    backends = [site.backend(each, labels={"rack": racks[each.name]}) for each in site.hosts]
    site.start(site.service(backends=backends, policy={"distribution": WEIGHTED}))
    for kind in ("short", "held"):
        found = Counter()
        for _ in range(1000):
            session = site.connect()
            found[racks[session.who().name]] += 1
            if kind == "short":
                session.close()
        error = max(abs(found[name] / 10 - weight) for name, weight in WEIGHTS.items())
        print(f"1,000 {kind} sessions at 60:30:10: {dict(found)}, off by {error:.1f} points")


def spill(lab):
    sites = TwoSites(lab, pods=True)
    sites.serve_echo()
    east = sites.east
    cgroups = {pod: Cgroup(lab, pod.name, cpu=0.1) for pod in east.servers}
    east.loads = {pod.name: {"cgroup": cgroup.path} for pod, cgroup in cgroups.items()}
    sites.start().join(west={"algorithm": "Hash"})  # Or this machine's load would fill both.

    def seconds_until(*, away):
        def lands_there():
            with east.connect() as session:
                return session.who().name.startswith("west") == away

        began = time.monotonic()
        wait_for(lands_there)
        return time.monotonic() - began

    spills, returns = [], []
    for _ in range(ROUNDS):
        time.sleep(2)
        seconds_until(away=False)
        spinners = [pod.spawn(SPIN, cgroup=cgroup) for pod, cgroup in cgroups.items()]
        spills.append(seconds_until(away=True))
        time.sleep(1)
        for each in spinners:
            each.kill()
        returns.append(seconds_until(away=False))
    print(f"every local pod's CPU fills, until sessions spill: {spread(spills)}")
    print(f"it empties, until they come home: {spread(returns)}")


def scale(lab):
    with Federation(start_clusters(lab, controllers=""), lab.directory) as fleet:
        places = {"near": fleet.home, "far": fleet.away}
        names = [(f"{prefix}-{n}", place) for prefix, place in places.items() for n in range(50)]
        for name, place in names:
            place.deployment(name)
        link = fleet.home.server.link(account="headroom-scaler")
        command = [installed_headroom(), "scaler", "--namespace=headroom"]
        lab.spawn([*command, f"--kubeconfig={link.kubeconfig}"], name="scaler")
        path = fleet.scaler(100, *(target(name) for name, _ in names))
        fleet.condition(path, "Scaled", "Scaled")
        seconds = []
        for each in range(2, 2 + 2 * ROUNDS):
            time.sleep(1.3)
            began = time.monotonic()
            fleet.scale(100 * each)
            fleet.condition(path, "Scaled", "Scaled")
            seconds.append(time.monotonic() - began)
            assert all(place.replicas(name) == each for name, place in names)
        print(f"kubectl scale, until 100 targets in 2 clusters are set: {spread(seconds)}")


def packet(lab):
    site, daemon = packets.start(lab, 262144)
    divided = daemon.get(f"/v1/services/port-{packets.NAT}")["spec"]
    divided |= {"name": "divided", "ports": [{"port": 83}]}
    divided["policy"]["distribution"] = WEIGHTED
    for number, backend in enumerate(divided["backends"]):
        backend["labels"] = {"rack": "abc"[number % 3]}
    daemon.put("/v1/services/divided", divided)
    with site.node.enter():
        bench = packets.Bench(lab, daemon)
        requests, costs = {}, {}
        for port in (packets.NAT, 83):
            case = packets.Case("", port=port)
            bench.aim_new_clients(case, "S")
            for flags in "SA":
                bench.aim_requests(case, flags)
                bench.run("xdp", case.flows)
            requests[port], costs[port] = bench.variations[: case.flows].copy(), []
        for port in list(requests) * 3 * ROUNDS:
            bench.variations[: case.flows] = requests[port]
            costs[port].append(bench.cost("xdp", packets.PACKETS, packets.XDP_TX))
    plain, grouped = map(median, costs.values())
    print(f"an established packet: {plain:.1f} ns, and {grouped:.1f} ns with a distribution")


def main(only: str = typer.Option("", help="shares, spill, scale or packet.")):
    for measure in (shares, spill, scale, packet):
        if only in measure.__name__:
            with Lab() as lab:
                measure(lab)


if __name__ == "__main__":
    typer.run(main)
