"""What a real daemon makes of a host that is listed as its peer, and speaks well or badly."""

import contextlib
import hmac
import struct
import time

import msgpack
import pytest

from dispatcher.lab import Dispatcher, Session, wait_for
from dispatcher.lab.pool import LAN_VIP
from dispatcher.pool.messages import VERSION
from tests.pool.pools import Rig

PORT = 7952


@pytest.fixture(scope="module")
def pool(module_lab):
    pool = Rig(module_lab, nodes=1)
    pool.peers["observer"] = pool.observer.address
    pool.daemon = Dispatcher(pool.site.node, pool.config("node-1")).start()
    pool.daemons["node-1"] = pool.daemon
    return pool


class Caller:
    """The protocol, written out a second time."""

    def __init__(self, pool, *, host=None, key=None):
        self.pool, self.key = pool, (key or pool.key_file.read_text()).encode()
        self.socket = Session(host or pool.observer, pool.site.node.address, PORT).socket
        self.challenge, self.number = b"", 0
        with contextlib.suppress(ConnectionError):
            self.challenge = self.socket.recv(16)

    def frame(self, kind, fields):
        body = msgpack.packb([kind, fields])
        signed = b"frame" + self.challenge + self.number.to_bytes(8) + body
        self.number += 1
        return struct.pack("!I", len(body)) + hmac.digest(self.key, signed, "sha256") + body

    def send(self, *frames):
        self.socket.sendall(b"".join(frames))
        return self

    def hello(self, **fields):
        return self.frame(
            "Hello", {"node": "observer", "to": "node-1", "version": VERSION} | fields
        )

    def greet(self, **fields):
        return self.send(self.hello(**fields))

    def weigh(self, weight, **extra):
        """A message whose effect can be seen."""
        clock = next(self.pool.site.lab.numbers)
        written = {"service": "echo", "backend": "pod-1", "clock": clock, "node": "observer"}
        return self.frame(
            "Overrides", {"written": [written | {"override": {"weight": weight}}], **extra}
        )

    def assert_obeyed(self, weight):
        wait_for(lambda: weight_in(self.pool) == weight)

    def assert_refused(self, why):
        with contextlib.suppress(ConnectionError):
            assert self.socket.recv(1) == b""
        assert why in self.pool.daemon.get("/v1/node")["problems"]["peer observer"]
        assert weight_in(self.pool) != 99


def weight_in(pool):
    return pool.daemon.backends("echo")["pod-1"]["weight"]


def test_a_node_whose_peers_are_all_away_serves_and_does_not_complain_at_once(pool):
    assert pool.wait_for_answerer(LAN_VIP, ["node-1"])
    assert pool.open(LAN_VIP)[1].name == "pod-1"
    assert "does not answer" not in pool.daemon.log


def test_a_wrong_key_is_refused(pool):
    caller = Caller(pool, key="not-the-key-of-this-pool")
    caller.send(caller.hello(), caller.weigh(99)).assert_refused("not signed")


def test_a_changed_message_is_refused(pool):
    caller = Caller(pool).greet()
    caller.send(caller.weigh(98)[:-1] + bytes([99])).assert_refused("not signed")


def test_nothing_can_be_replayed(pool):
    caller = Caller(pool)
    recording = caller.hello(), caller.weigh(2)
    caller.send(*recording).assert_obeyed(2)
    caller.send(recording[1]).assert_refused("not signed")

    Caller(pool).greet().assert_obeyed(2)
    Caller(pool).send(*recording).assert_refused("not signed")


def test_a_message_that_was_left_out_is_noticed(pool):
    caller = Caller(pool).greet()
    caller.weigh(3)
    caller.send(caller.weigh(99)).assert_refused("not signed")


def test_an_oversized_message_is_refused_before_it_is_read(pool):
    Caller(pool).send(struct.pack("!I32x", 2000)).assert_refused("the limit is 1,024")
    Caller(pool).greet().send(struct.pack("!I32x", 2**31)).assert_refused("the limit is 4,194,304")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("State", {"claims": [["no address", 1]]}), ("Report", {"interval": -1}), (7, [])],
)
def test_nonsense_is_refused(pool, kind, fields):
    caller = Caller(pool).greet()
    caller.send(caller.frame(kind, fields)).assert_refused("makes no sense")


def test_a_peer_cannot_speak_as_another(pool):
    Caller(pool).greet(node="node-1").assert_refused("another name")


def test_a_host_that_is_not_listed_is_not_even_challenged(pool):
    assert Caller(pool, host=pool.site.client).challenge == b""


def test_adjacent_releases_work_together(pool):
    caller = Caller(pool).greet(version=VERSION + 1, novelty=True)
    caller.send(caller.frame("Novelty", {}), caller.weigh(4, novelty=True)).assert_obeyed(4)
    Caller(pool).greet(version=VERSION + 2).assert_refused("too far")


@pytest.mark.parametrize("byte", [b"\0", b"\6", b"\xff"])
def test_records_that_mean_nothing_do_no_harm(pool, byte):
    caller = Caller(pool).greet()
    report = caller.frame("Report", {"backends": byte * 999, "isEntry": True, "interval": 1})
    caller.send(report, caller.frame("Flows", {"flows": byte * 999}), caller.weigh(5 + byte[0] % 9))
    caller.assert_obeyed(5 + byte[0] % 9)
    assert pool.open(LAN_VIP)[1].name == "pod-1"
    assert "Traceback" not in pool.daemon.log


def test_a_flood_is_read_at_a_bounded_rate(pool):
    caller, began = Caller(pool).greet(), time.monotonic()
    caller.send(*(caller.frame("State", {}) for _ in range(1000)), caller.weigh(20))
    caller.assert_obeyed(20)
    assert time.monotonic() - began > 1  # 500 at once, then 500 a second


def test_streams_that_never_say_hello_are_few_and_displace_nobody(pool):
    caller = Caller(pool).greet()
    caller.send(caller.weigh(21)).assert_obeyed(21)
    idlers = [Caller(pool) for _ in range(20)]
    assert sum(bool(each.challenge) for each in idlers) < 10
    caller.send(caller.weigh(22)).assert_obeyed(22)
    for each in idlers:
        each.socket.close()


def test_a_vip_is_not_yielded_without_the_token(pool):
    pool.wait_for_answerer(LAN_VIP, ["node-1"])
    signals = Session(pool.observer, pool.site.node.address, PORT, udp=True)
    vip = bytes(10) + b"\xff\xff" + bytes(map(int, LAN_VIP.split(".")))
    for token in (0, 1):
        signals.socket.send(struct.pack("<QQ", 3, token) + vip)
    assert signals.echo(struct.pack("<QQ16x", 1, 7)) == struct.pack("<QQ16x", 2, 7)
    assert "no longer answering" not in pool.daemon.log
    assert pool.wait_for_answerer(LAN_VIP, ["node-1"])


def test_a_key_file_that_goes_bad_leaves_the_old_key_in_force(pool):
    key = pool.key_file.read_text()
    pool.key_file.write_text("short\n")
    problem = wait_for(lambda: pool.daemon.get("/v1/node")["problems"].get("pool key"))
    assert "16 characters or more" in problem

    caller = Caller(pool, key=key).greet()
    caller.send(caller.weigh(23)).assert_obeyed(23)
    assert key not in pool.daemon.log


def test_there_is_no_pool_without_a_key(pool):
    pool.daemon.stop()
    pool.key_file.unlink()
    assert pool.daemon.start(wait=False).process.wait(60) == 1
    assert "openssl rand" in pool.daemon.log
