"""The gap that a client sees when a VIP's owner is cut off, beside keepalived in the same run.

    sudo .venv/bin/python -m benchmarks.failover

It needs keepalived installed.

Three nodes share three VIPs: Headroom's, and one for each setting of keepalived. A client asks
each every 2 ms. Each round drains Headroom's owner, and then cuts every owner's link in turn.
"""

import contextlib
import random
import socket
import threading
import time
from statistics import median

import typer
from rich.console import Console
from rich.table import Table

from dispatcher.lab import Lab, Site, wait_for
from dispatcher.lab.pool import LAN_VIP
from dispatcher.lab.site import PORT
from dispatcher.lab.stream import Stream
from tests.pool.pools import Rig, ask

KEEPALIVED = {
    "keepalived, defaults": ("198.18.0.201", ""),
    "keepalived, 100 ms adverts": ("198.18.0.202", "version 3\n advert_int 0.1"),
}


def start_keepalived(node):
    instances = (
        f"vrrp_instance v{number} {{\n interface eth0\n virtual_router_id {number}\n"
        f" nopreempt\n {setting}\n virtual_ipaddress {{\n {vip}/24\n }}\n}}\n"
        for number, (vip, setting) in enumerate(KEEPALIVED.values(), 1)
    )
    config = node.lab.directory / f"{node.name}.conf"
    config.write_text("".join(instances))
    pids = f"--pid {config}.pid --vrrp_pid {config}.vrrp.pid"
    node.spawn(f"keepalived --dont-fork --log-console --no-syslog --vrrp -f {config} {pids}")
    for vip, _ in KEEPALIVED.values():
        server = node.socket(kind=socket.SOCK_DGRAM)
        server.setsockopt(socket.IPPROTO_IP, 15, 1)  # IP_FREEBIND
        server.bind((vip, PORT))
        threading.Thread(target=echo, args=[server], daemon=True).start()


def echo(server):
    while server.fileno() >= 0:
        with contextlib.suppress(OSError):
            server.sendto(*server.recvfrom(64))


def cut_keepalived(pool, vip):
    def the_master():
        masters = [name for name, node in pool.nodes.items() if f"{vip}/" in node.ip("address")]
        return len(masters) == 1 and masters[0]

    master = wait_for(the_master)
    pool.site.client.ip(f"neigh flush to {vip}")
    with Stream(pool.site.connect(vip, udp=True).socket) as stream:
        time.sleep(random.random())  # anywhere between two adverts
        with pool.unplugged(master):
            stream.wait_for_answers()
    return stream.gap


def stream_through(pool, owner):
    """To a backend on another node."""
    while True:
        session, answer = pool.open(LAN_VIP, udp=True)
        if pool.holder(answer) != owner:
            pool.wait_until_known([session])
            return Stream(session.socket)


def cut_headroom(pool):
    """The gap; and of sessions whose backends live, how many there were and how many were lost."""
    owner = pool.owner()
    with stream_through(pool, owner) as stream:
        sessions = dict(pool.open(LAN_VIP, udp=bool(n % 2)) for n in range(100))
        time.sleep(0.1)
        with pool.unplugged(owner):
            stream.wait_for_answers()
            living = {s: answer for s, answer in sessions.items() if pool.holder(answer) != owner}
            lost = sum(not is_alive(session, answer) for session, answer in living.items())
    for session in sessions:
        session.close()
    return stream.gap, len(living), lost


def is_alive(session, answer):
    with contextlib.suppress(OSError):
        return ask(session, seconds=5) == answer


def drain_headroom(pool):
    owner = pool.owner()
    with stream_through(pool, owner) as stream, pool.drained(owner):
        pool.wait_for_answerer(LAN_VIP, pool.others(owner))
        time.sleep(0.5)
    return stream.sent, stream.lost


def settle(pool):
    pool.wait_until_whole()
    time.sleep(3)


def main(rounds: int = 5, nodes: int = 3):
    gaps = {name: [] for name in ("Headroom", *KEEPALIVED)}
    sessions = lost_sessions = datagrams = lost_datagrams = 0
    with Lab() as lab:
        pool = Rig(lab, site=Site(lab, nodes=nodes, pods=1)).start()
        for node in pool.nodes.values():
            start_keepalived(node)
        for _ in range(rounds):
            settle(pool)
            sent, lost = drain_headroom(pool)
            datagrams, lost_datagrams = datagrams + sent, lost_datagrams + lost
            gap, living, lost = cut_headroom(pool)
            gaps["Headroom"].append(gap)
            sessions, lost_sessions = sessions + living, lost_sessions + lost
            for name, (vip, _) in KEEPALIVED.items():
                settle(pool)
                gaps[name].append(cut_keepalived(pool, vip))

    table = Table("The owner's link is cut", "least", "median", "most", box=None)
    for name, each in gaps.items():
        table.add_row(name, *(f"{of(each) * 1000:,.0f} ms" for of in (min, median, max)))
    Console().print(table)
    print(f"Sessions lost, of those with living backends: {lost_sessions} of {sessions:,}")
    print(f"Datagrams lost in {rounds} planned hand-overs: {lost_datagrams} of {datagrams:,}")


if __name__ == "__main__":
    typer.run(main)
