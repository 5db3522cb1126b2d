"""The pool's key, and the way to each peer."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dispatcher.doctor.case import Case, Finding, failure, fine, warning
from dispatcher.model.errors import InvalidError
from dispatcher.model.pool import MAX_PEERS, Peer, Pool
from dispatcher.model.status import PeerStatus
from dispatcher.pool.keys import Keys

_CONNECT_SECONDS = 3


def peers(case: Case) -> Iterator[Finding]:
    pool = case.settings.pool
    if pool:
        yield _key(pool)
    if others := [each for each in case.peers if each.state != "self"]:
        yield from map(_as_the_daemon_sees, others)
    elif pool:
        listed = [each for each in pool.peers if each.name != case.settings.node]
        with ThreadPoolExecutor(MAX_PEERS) as threads:
            yield from threads.map(lambda peer: _knock(peer, pool.port), listed)
    else:
        yield fine("this node is in no pool")


def _key(pool: Pool) -> Finding:
    try:
        Keys().load(pool.key_file)
    except InvalidError as error:
        return failure(str(error), "put the same key there on every node")
    if pool.key_file.stat().st_mode & 0o004:
        return warning(f"anyone can read {pool.key_file}", f"run `chmod 600 {pool.key_file}`")
    return fine("the key is sound")


def _as_the_daemon_sees(peer: PeerStatus) -> Finding:
    label = f"{peer.name} ({peer.address})"
    if peer.state == "alive":
        return fine(f"{label} is alive, and takes hand-offs by {peer.handoff or 'no way yet'}")
    if peer.state == "silent":
        remedy = "start its daemon, and let the pool's TCP port through"
        return warning(f"{label} forwards, but sends no reports", remedy)
    remedy = "see that it runs Headroom with the same key, and let the pool's UDP ports through"
    return warning(f"{label} answers no probes", remedy)


def _knock(peer: Peer, port: int) -> Finding:
    label = f"{peer.name} ({peer.address})"
    try:
        socket.create_connection((str(peer.address), port), _CONNECT_SECONDS).close()
    except ConnectionRefusedError:
        return warning(f"{label} has no daemon on port {port}", "start `headroom run` there")
    except OSError as error:
        return warning(
            f"{label} cannot be reached: {error.strerror or 'timed out'}",
            f"check its address, and let TCP {port} and UDP {port}-{port + 1} through",
        )
    return fine(f"{label} listens on port {port}")
