"""Counts failovers that should not happen: no node fails, but life is hard.

    sudo .venv/bin/python -m benchmarks.pool_calm

Every core is kept busy, the switch drops 1% of all frames, and a daemon is killed and started
again every half minute. Pass --no-burn if the machine is saturated already.
"""

import os
import re
import time
from itertools import cycle

import psutil
import typer

from dispatcher.lab import Lab, Site
from tests.pool.pools import Rig, ask

RESTART_SECONDS = 30


def main(minutes: float = 10, burn: bool = True):
    with Lab() as lab:
        pool = Rig(lab, site=Site(lab, nodes=3, pods=1, hosts=1))
        pool.vips += [f"198.18.0.{n}" for n in range(201, 213)]  # so that every node owns some
        pool.start()
        sessions = pool.open_everywhere()
        time.sleep(3)
        runs = {daemon.process: len(daemon.log) for daemon in pool.daemons.values()}
        owned = [len(each.get("/v1/node")["vips"]) for each in pool.daemons.values()]
        for _ in range(os.cpu_count() * burn):
            pool.observer.spawn(["sh", "-c", "while :; do :; done"])

        psutil.cpu_percent()
        end, victims = time.monotonic() + 60 * minutes, cycle(pool.daemons.values())
        with pool.dropping(rule="numgen random mod 100 == 0"):
            while (now := time.monotonic()) < end:
                victim = next(victims)
                victim.kill()
                runs[victim.start().process] = 0
                while time.monotonic() < min(end, now + RESTART_SECONDS):
                    for session in sessions:
                        ask(session)
                    time.sleep(1)
        busy = psutil.cpu_percent()
        lost = sum(ask(session) != answer for session, answer in sessions.items())
        log = "".join(process.log[start:] for process, start in runs.items())

    events = re.findall(r"^.*(?:answering for|does not answer|is back).*$", log, re.MULTILINE)
    print("\n".join(sorted(events)))
    print(f"{minutes:g} minutes, {busy:.0f}% busy, load {os.getloadavg()[2]:.1f}")
    print(f"VIPs on each node: {owned}; restarts: {len(runs) - len(pool.daemons)}")
    print(f"VIPs that moved: {log.count(', after ')}")
    print(f"Peers taken for dead: {log.count('does not answer')}")
    print(f"Sessions lost: {lost} of {len(sessions)}")


if __name__ == "__main__":
    typer.run(main)
