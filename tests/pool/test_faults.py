"""Rounds of faults, drawn from a seed. Every kind comes up once in the default six.

For a longer run: FAULT_ROUNDS=100 FAULT_SEED=7 pytest tests/pool/test_faults.py
"""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import pytest

from dispatcher.lab import wait_for
from dispatcher.lab.pool import LAN_VIP
from tests.pool.pools import LAN_VIPS, Rig

ROUNDS, SEED = int(os.getenv("FAULT_ROUNDS", "6")), int(os.getenv("FAULT_SEED", "1"))


class Victims(Rig):
    """Each fault is a method, and lasts for a `with` block."""

    def env(self, name):
        """libfaketime gives a daemon a wall clock of its own."""
        [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        self.clock_of(name).write_text("+0")
        return {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self.clock_of(name)),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    def clock_of(self, name):
        return self.site.lab.directory / f"{name}.clock"

    def deaf(self, name):
        return self.dropping(receiver=name)

    def mute(self, name):
        return self.dropping(sender=name)

    def unheard_by_one(self, name):
        return self.dropping(sender=name, receiver=self.others(name)[0])

    @contextlib.contextmanager
    def killed(self, name):
        self.daemons[name].kill()
        yield
        self.daemons[name].start()

    @contextlib.contextmanager
    def paused(self, name):
        self.daemons[name].process.send_signal(signal.SIGSTOP)
        yield
        self.daemons[name].process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def rebooted(self, name):
        with self.killed(name), self.unplugged(name):
            self.daemons[name].cli("detach")
            yield

    @contextlib.contextmanager
    def stepped(self, name):
        """Its clock leaps a year ahead, and then back to a year ago."""
        self._step(name, +1)
        yield
        self._step(name, -1)

    def _step(self, name, years):
        daemon, seen = self.daemons[name], len(self.daemons[name].log)
        self.clock_of(name).write_text(f"{years:+}y")
        year = time.gmtime(time.time() + years * 365 * 86400).tm_year

        def has_stepped():
            daemon.request("DELETE", "/v1/node/drain")  # for the line that it logs
            return f"{year}-" in daemon.log[seen:]

        wait_for(has_stepped)


OFF_THE_LAN = ["unplugged", "rebooted", "deaf", "mute"]
SPLITTING = ["partitioned", "unheard_by_one"]
HARMLESS = ["killed", "paused", "stepped", "drained"]


def deal(chance, faults):
    while True:
        yield from chance.sample(faults, len(faults))


@pytest.mark.timeout(120 + 60 * ROUNDS)
def test_each_round_ends_with_one_owner_and_every_session_that_could_live(lab):
    pool, chance = Victims(lab, hosts=1, attach="tc").start(), random.Random(SEED)
    serious, harmless = deal(chance, OFF_THE_LAN + SPLITTING), deal(chance, HARMLESS)
    sessions = {}
    for number in range(ROUNDS):
        pool.wait_for_backends()
        sessions = dict(list(sessions.items())[-32:]) | pool.open_everywhere()
        victim = pool.owner() if chance.random() < 0.8 else chance.choice(list(pool.nodes))
        fault, other = next(serious), next(harmless)
        bystander = chance.choice(pool.others(victim))
        print(f"round {number}: {bystander} is {other}, and {victim} is {fault}")

        with getattr(pool, other)(bystander), getattr(pool, fault)(victim):
            time.sleep(chance.uniform(0.1, 1.5))
            if fault in OFF_THE_LAN:
                for vip in LAN_VIPS:
                    pool.wait_for_answerer(vip, pool.others(victim))
                pool.assert_alive(sessions, but_on=[victim])
        if fault == "rebooted":
            sessions = {s: each for s, each in sessions.items() if pool.holder(each) != victim}

        pool.wait_until_whole()
        for vip in LAN_VIPS:
            wait_for(
                lambda vip=vip: len(one := pool.answerers(vip)) == 1 and one == pool.owners(vip)
            )
        pool.assert_alive(sessions)
        assert_the_last_override_wins(pool, chance.choice([victim, bystander]), 2 + number % 2)
        assert pool.open(LAN_VIP)


def assert_the_last_override_wins(pool, writer, weight):
    pool.daemons[writer].put("/v1/services/echo/backends/host-1/override", {"weight": weight})
    views = pool.daemons.values()
    wait_for(lambda: {each.backends("echo")["host-1"]["weight"] for each in views} == {weight})
