"""Real nodes on one LAN, the sessions that run through them, and the faults of their network."""

import contextlib
import socket
import struct
import threading
import time
from ipaddress import ip_address

from dispatcher.lab import Site, wait_for
from dispatcher.lab.pool import LAN_VIP, LAN_VIP6, Pool

LAN_VIPS = LAN_VIP, LAN_VIP6


class Rig(Pool):
    """Besides the VIPs on the LAN, each node is the only way in for two: see `entries`."""

    def __init__(self, lab, *, site=None, **options):
        super().__init__(site or Site(lab, **{"nodes": 3, "pods": 1, **options}))
        self.servers = self.site.serve_echo()
        self.observer = self.site.lan.add_host("observer", 50)
        self.macs = {mac_of(node): name for name, node in self.nodes.items()}
        self.entries = {
            name: (f"192.0.2.{20 + n}", f"2001:db8::{20 + n}") for n, name in enumerate(self.nodes)
        }
        self.vips = list(LAN_VIPS)
        if not site:
            for name, vips in self.entries.items():
                self.site.gateway.route(*vips, via=self.nodes[name])
                self.vips += vips

    def service(self, name="echo", *, policy=None, **keys):
        """Blind to load unless told otherwise, since other work may fill this machine."""
        policy = {"algorithm": "Random", **(policy or {})}
        return self.site.service(name, **{"vips": self.vips, "policy": policy, **keys})

    def config(self, name, *services, **settings):
        return super().config(name, *services or [self.service()], maxFlows=8192, **settings)

    def configure(self, *services, only=None, **settings):
        """Edit the nodes' files, and wait until they have acted on them."""
        marker = f"edit-{next(self.site.lab.numbers)}"
        empty = self.site.service(marker, vips=["203.0.113.1"], backends=[])
        daemons = {name: self.daemons[name] for name in only or self.daemons}
        for name, daemon in daemons.items():
            daemon.write_config(self.config(name, *services or [self.service()], empty, **settings))
        wait_for(lambda: all(marker in each.get("/v1/service-names") for each in daemons.values()))

    def wait_for_backends(self, service="echo"):
        def are_all_up():
            views = (daemon.backends(service).values() for daemon in self.daemons.values())
            return all(each["state"] in ("ready", "full") for view in views for each in view)

        wait_for(are_all_up, "every node to have heard of every backend")

    def wait_for_reports(self):
        """Until every node has had another from each of its peers."""
        since = time.monotonic()

        def are_all_new():
            elapsed = time.monotonic() - since
            peers = (each for daemon in self.daemons.values() for each in daemon.get("/v1/peers"))
            return all(each["state"] == "self" or each["reportAge"] < elapsed for each in peers)

        wait_for(are_all_new, "a new report from every node")

    def others(self, *names):
        return [name for name in self.nodes if name not in names]

    def pods(self, name):
        return [pod for pod in self.site.pods if self.home_of(pod.name) == name]

    def holder(self, answer):
        """The node that translates a session."""
        translators = (name for name, node in self.nodes.items() if answer.peer in node.addresses)
        return self.home_of(answer.name) or next(translators)

    def open(self, vip, **options):
        """A confirmed session, and who answered it."""
        session = self.site.connect(vip, **options)
        session.who()
        return session, session.who()

    def open_everywhere(self, vips=LAN_VIPS):
        """For each VIP and protocol, a session on every backend. Every node knows of them."""
        sessions = {}
        for vip in vips:
            for udp in (False, True):
                missing = {each.name for each in self.site.backends}
                deadline = time.monotonic() + 30
                while missing:
                    assert time.monotonic() < deadline, f"no session reaches {missing}"
                    session, answer = self.open(vip, udp=udp)
                    if answer.name in missing:
                        missing.remove(answer.name)
                        sessions[session] = answer
                    else:
                        session.close()
        self.wait_until_known(sessions)
        return sessions

    def flows(self, name):
        daemon, cursor, flows = self.daemons[name], 0, []
        while cursor is not None:
            page = daemon.get(f"/v1/flows?limit=1000&cursor={cursor}")
            flows, cursor = flows + page["flows"], page["next"]
        return {
            (each["vip"], each["protocol"], each["clientPort"]): each
            for each in flows
            if each["state"] != "closed"
        }

    def wait_until_known(self, sessions):
        keys = set(map(key_of, sessions))
        wait_for(lambda: all(keys <= self.flows(name).keys() for name in self.daemons), "flows")

    def drops(self, name, reason):
        return self.daemons[name].get("/v1/node")["drops"][reason]

    def answerers(self, vip, *, destination=None, seconds=0.15):
        """The nodes that answer when a host on the LAN asks for a VIP."""
        ask_for = _solicit if ":" in vip else _arp
        macs = ask_for(self.observer, ip_address(vip), destination, seconds)
        return sorted({self.macs[mac] for mac in macs})

    def wait_for_answerer(self, vip, among):
        def the_only():
            names = self.answerers(vip)
            return len(names) == 1 and names[0] in among and names[0]

        return wait_for(the_only, f"just one of {among} to answer for {vip}")

    @contextlib.contextmanager
    def dropping(self, *, sender=None, receiver=None, rule=""):
        """The switch drops frames from a node, to a node, or both."""
        lan, table = self.site.lan, f"bridge fault{next(self.site.lab.numbers)}"
        for key, name in (("iifname", sender), ("oifname", receiver)):
            if name:
                rule = f"{key} {lan.ports[self.nodes[name]]} {rule}"
        chain = f"chain forward {{ type filter hook forward priority 0; {rule} drop; }}"
        lan.switch.run("nft -f -", input=f"table {table} {{ {chain}; }}\n")
        try:
            yield
        finally:
            lan.switch.run(f"nft delete table {table}")

    @contextlib.contextmanager
    def partitioned(self, name):
        """It and its peers cannot reach each other, but all reach the client."""
        with contextlib.ExitStack() as faults:
            for other in self.others(name):
                faults.enter_context(self.dropping(sender=name, receiver=other))
                faults.enter_context(self.dropping(sender=other, receiver=name))
            yield

    @contextlib.contextmanager
    def unplugged(self, name):
        self.cut(name)
        try:
            yield
        finally:
            self.mend(name)

    @contextlib.contextmanager
    def drained(self, name):
        self.daemons[name].request("PUT", "/v1/node/drain")
        try:
            yield
        finally:
            self.daemons[name].request("DELETE", "/v1/node/drain")

    def assert_alive(self, sessions, *, but_on=()):
        expected = {
            s: answer for s, answer in sessions.items() if self.holder(answer) not in but_on
        }
        assert expected
        assert {session: ask(session) for session in expected} == expected


def is_udp(session):
    return session.socket.type == socket.SOCK_DGRAM


def key_of(session):
    protocol = "UDP" if is_udp(session) else "TCP"
    return session.socket.getpeername()[0], protocol, session.socket.getsockname()[1]


def mac_of(host):
    return bytes.fromhex(host.run("ip -brief link show eth0").stdout.split()[2].replace(":", ""))


def ask(session, seconds=30):
    """Who serves a session, allowing for datagrams that are lost while a VIP moves."""
    if is_udp(session):
        list(_received(session.socket, 0))  # late answers to earlier tries
        session.socket.settimeout(0.2)
        for _ in range(5 * seconds):
            with contextlib.suppress(TimeoutError):
                return session.who()
    session.socket.settimeout(seconds)
    return session.who()


@contextlib.contextmanager
def losing_nothing(sessions):
    """Keeps the UDP sessions talking. None retries, so one lost datagram is a failure."""
    talking = {session: answer for session, answer in sessions.items() if is_udp(session)}
    stop, faults = threading.Event(), []

    def talk():
        try:
            while not stop.wait(0.002):
                for session, answer in talking.items():
                    session.socket.settimeout(10)
                    assert session.who() == answer
        except (AssertionError, OSError) as error:
            faults.append(error)

    thread = threading.Thread(target=talk)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not faults


def _received(receiver, seconds):
    receiver.settimeout(seconds)
    with contextlib.suppress(TimeoutError, BlockingIOError):
        while True:
            yield receiver.recv(2048)


def _arp(host, vip, destination, seconds):
    with host.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as asker:
        asker.bind(("eth0", 0x0806))
        ours = asker.getsockname()[4] + ip_address(host.address).packed
        request = struct.pack("!HHBBH", 1, 0x0800, 6, 4, 1) + ours + bytes(6) + vip.packed
        asker.sendto(request, ("eth0", 0x0806, 0, 0, destination or b"\xff" * 6))
        replies = (each for each in _received(asker, seconds) if each[7] == 2)
        return [each[8:14] for each in replies if each[14:18] == vip.packed]


def _solicit(host, vip, destination, seconds):
    """With a `destination`, as a host asks when it is checking an entry that it has."""
    group = ip_address("ff02::1:ff00:0") + (int(vip) & 0xFFFFFF)
    if destination:
        host.ip(f"neigh replace {vip} lladdr {destination.hex(':')} dev eth0")
    with host.enter():
        ifindex = socket.if_nametoindex("eth0")
    with host.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as asker:
        for option in (socket.IPV6_MULTICAST_HOPS, socket.IPV6_UNICAST_HOPS):
            asker.setsockopt(socket.IPPROTO_IPV6, option, 255)
        request = struct.pack("!B7x", 135) + vip.packed + b"\1\1" + mac_of(host)
        asker.sendto(request, (str(vip if destination else group), 0, 0, ifindex))
        solicited = (each for each in _received(asker, seconds) if each[0] == 136 and each[4] & 64)
        return [each[26:32] for each in solicited if each[8:24] == vip.packed]
