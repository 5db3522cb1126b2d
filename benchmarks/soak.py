"""Churns sessions, backends, files and daemons, and checks that nothing is lost or leaked.

    sudo scripts/soak [--minutes 30] [--seed 1]

Daemons are stopped and killed in the first third only: a leak shows in one that lives long.
"""

import random
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median

import httpx
import psutil
import typer

from dispatcher.lab import VIP, VIP6, Echo, Lab, Session, Site

PORTS = {"plain": 7000, "sticky": 7001}
CLIENTS = [(f"198.18.0.{n}", f"fd00:18::{n}") for n in range(200, 232)]
SESSIONS = 200
STEP_SECONDS = 0.1
UDP_LINGERS_SECONDS = 150
MEMORY_SLACK_MB, DESCRIPTOR_SLACK = 2, 2


@dataclass(eq=False)
class Call:
    session: Session
    service: str
    client: str
    is_udp: bool
    backend: str


class Crowd:
    """Clients that come and go, and that know which backend each session belongs on."""

    def __init__(self, site, chance):
        self.site, self.chance = site, chance
        self.calls, self.faults, self.tally = [], [], Counter()
        self.crashed = self.removed = None
        self.is_churning = True
        for four, six in CLIENTS:
            site.client.ip(f"addr add {four}/32 dev eth0", f"addr add {six}/128 dev eth0")

    def go_on(self, seconds, *, until=lambda: False):
        """Whether `until` came true in time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if until():
                return True
            if self.is_churning:
                self.arrive()
                if len(self.calls) > SESSIONS:
                    # Mostly the young, so that some sessions last the whole run.
                    self.leave(self.calls[-1 - int(self.chance.random() ** 4 * SESSIONS)])
            self.visit(self.chance.sample(self.calls, min(4, len(self.calls))))
            time.sleep(STEP_SECONDS)
        return False

    def arrive(self):
        service, is_udp = self.chance.choice(list(PORTS)), self.chance.random() < 0.3
        client, vip = self.chance.choice(
            list(zip(self.chance.choice(CLIENTS), (VIP, VIP6), strict=True))
        )
        try:
            session = self.site.connect(vip, PORTS[service], udp=is_udp, source=(client, 0))
            session.who()  # a UDP flow is confirmed by its second datagram
            self.calls.append(Call(session, service, client, is_udp, session.who().name))
            self.tally["sessions"] += 1
        except OSError as error:
            if not (self.crashed and isinstance(error, ConnectionRefusedError)):
                self.fault(f"{client} could not start on {service} (UDP: {is_udp}): {error!r}")

    def leave(self, call):
        self.calls.remove(call)
        call.session.close()

    def visit(self, calls):
        for call in list(calls):
            self.tally["exchanges"] += 1
            try:
                backend = call.session.who().name
            except OSError as error:
                self.fault(f"lost {call}: {error!r}")
                self.leave(call)
                continue
            if backend != call.backend and not (call.is_udp and call.backend == self.removed):
                self.fault(f"{call} moved to {backend}")
            call.backend = backend

    def counts(self):
        """Under affinity, all of a client's flows are one session."""
        sessions = {
            (each.service, each.backend, each.client if each.service == "sticky" else each)
            for each in self.calls
        }
        return Counter((service, backend) for service, backend, _ in sessions)

    def fault(self, text):
        self.faults.append(text)
        print(f"{time.strftime('%T')} FAULT {text}", flush=True)


class Soak:
    def __init__(self, lab, seed):
        self.chance = random.Random(seed)
        self.site = site = Site(lab, pods=4, hosts=2)
        self.echoes = site.serve_echo(*PORTS.values())
        self.crowd = Crowd(site, self.chance)
        self.daemon = site.start(*self.services())

    def services(self):
        """Weights, algorithms and a third Service differ each time."""
        hosts = [each for each in self.site.backends if each.name != self.crowd.removed]
        return [
            self.site.service(
                name,
                port=port,
                backends=[self.site.backend(h, weight=self.chance.randint(1, 4)) for h in hosts],
                sessionAffinity="ClientIP" if name == "sticky" else "None",
                policy={"algorithm": self.chance.choice(["Balance", "Hash", "RoundRobin"])},
            )
            for name, port in PORTS.items()
        ] + [self.passing_service(8000)]

    def passing_service(self, port):
        name = f"passing-{self.chance.getrandbits(32):x}"
        return self.site.service(name, ports=[{"port": port, "targetPort": PORTS["plain"]}])

    def edit_the_file(self):
        services = self.services()
        self.daemon.write_config(self.site.config(*services))
        self.expect(lambda: services[-1]["name"] in self.daemon.get("/v1/service-names"), "an edit")

    def break_the_file(self):
        self.daemon.config_file.write_text("services: [")
        self.expect(lambda: self.daemon.get("/v1/node")["problems"], "a report of the broken file")
        self.edit_the_file()

    def write_over_rest(self):
        service = self.passing_service(8001)
        with self.written(f"/v1/services/{service['name']}", service):
            self.crowd.go_on(1)

    def drain_a_backend(self):
        backend = self.chance.choice(self.site.backends).name
        with self.written(f"/v1/services/plain/backends/{backend}/override", {"drain": True}):
            self.crowd.go_on(3)

    def remove_a_backend(self):
        """Its TCP sessions must last. Its UDP flows may move."""
        self.crowd.removed = self.chance.choice(self.site.backends).name
        self.edit_the_file()
        self.crowd.go_on(3)
        removed, self.crowd.removed = self.crowd.removed, None
        services, self.crowd.removed = self.services(), removed
        self.daemon.write_config(self.site.config(*services))
        self.expect(lambda: removed in self.daemon.backends("sticky"), "a backend's return")
        self.crowd.visit(self.crowd.calls)
        self.crowd.removed = None

    def crash_a_backend(self):
        host = self.chance.choice(self.site.backends)
        self.crowd.crashed = host.name
        self.echoes[host.name].close()
        for call in [each for each in self.crowd.calls if each.backend == host.name]:
            self.crowd.leave(call)
        self.crowd.go_on(4)
        self.echoes[host.name] = Echo(host, *PORTS.values())
        self.crowd.crashed = None

    def look_at_everything(self):
        for path in ("/", "/metrics", "/v1/services", "/v1/flows", "/v1/history"):
            self.daemon.api.get(path).raise_for_status()

    def stop_the_daemon(self, how=signal.SIGTERM):
        self.daemon.stop(how)
        self.crowd.go_on(2)
        self.daemon.start(wait=False)
        self.expect(self.is_ready, "a restart")

    def kill_the_daemon(self):
        self.stop_the_daemon(signal.SIGKILL)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.daemon.api.get("/readyz").is_success

    @contextmanager
    def written(self, path, body):
        self.daemon.put(path, body)
        yield
        self.daemon.request("DELETE", path)

    def expect(self, condition, what, seconds=90):
        if not self.crowd.go_on(seconds, until=condition):
            self.crowd.fault(f"waited {seconds} s for {what}")

    def churn(self, seconds, *, restarts):
        """Yields the daemon's megabytes and descriptors after each event."""
        events = 4 * [
            self.edit_the_file,
            self.break_the_file,
            self.write_over_rest,
            self.drain_a_backend,
            self.look_at_everything,
        ] + [self.remove_a_backend, self.crash_a_backend]
        if restarts:
            events += [self.stop_the_daemon, self.kill_the_daemon]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            event = self.chance.choice(events)
            event()
            self.crowd.tally[event.__name__.replace("_", " ")] += 1
            self.crowd.go_on(1)
            process = psutil.Process(self.daemon.process.pid)
            yield process.memory_info().rss / 1e6, process.num_fds()

    def check_counts(self):
        def counted():
            return +Counter(
                {
                    (service, name): backend["sessions"]
                    for service in PORTS
                    for name, backend in self.daemon.backends(service).items()
                }
            )

        def are_exact():
            self.crowd.go_on(1)
            flows = self.daemon.get("/v1/node")["flows"]
            return counted() == self.crowd.counts() and flows == len(self.crowd.calls)

        self.expect(are_exact, "exact counts", UDP_LINGERS_SECONDS)
        wrong = dict((counted() - self.crowd.counts()) + (self.crowd.counts() - counted()))
        flows = self.daemon.get("/v1/node")["flows"]
        print(f"{len(self.crowd.calls)} flows open, {flows} counted; miscounted: {wrong or 'none'}")

    def check_flat(self, name, readings, slack):
        """The first quarter is left out: it fills the status page's five minutes."""
        quarter = max(len(readings) // 4, 1)
        early, late = median(readings[quarter : 2 * quarter]), median(readings[-quarter:])
        print(f"{name}: {early:.1f} in the second quarter, {late:.1f} in the last")
        if late > early + slack:
            self.crowd.fault(f"{name} grew")


def main(minutes: float = 30, seed: int = 1):
    with Lab() as lab:
        soak = Soak(lab, seed)
        crowd = soak.crowd
        list(soak.churn(minutes * 20, restarts=True))
        print(f"{time.strftime('%T')} the last daemon has started", flush=True)
        megabytes, descriptors = zip(*soak.churn(minutes * 40, restarts=False), strict=True)
        soak.check_flat("megabytes", megabytes, MEMORY_SLACK_MB)
        soak.check_flat("descriptors", descriptors, DESCRIPTOR_SLACK)
        crowd.is_churning = False
        soak.check_counts()
        for call in list(crowd.calls):
            crowd.leave(call)
        soak.check_counts()
        if "Traceback" in (logs := "".join(each.log for each in lab.processes)):
            crowd.fault(f"a daemon logged {logs[logs.index('Traceback') :][:2000]}")
        print(", ".join(f"{name} {number:,}" for name, number in crowd.tally.most_common()))
        print(f"{len(crowd.faults)} faults")
    raise typer.Exit(bool(crowd.faults))


if __name__ == "__main__":
    typer.run(main)
