import json
from collections import Counter

import pytest

from dispatcher.lab import VIP, Dispatcher, Site, wait_for
from tests.recipes.page import code, recipe


@pytest.fixture
def arenas(lab):
    site = Site(lab, pods=0, hosts=2)
    site.serve_echo(7777)
    dispatcher = Dispatcher(site.node, recipe("A game server")).start()
    # A pause can fail a first check, and that server would return while the other was filling.
    wait_for(lambda: all(each["state"] == "ready" for each in dispatcher.backends("game").values()))
    return site, dispatcher


def join(site):
    player = site.connect(VIP, 7777, udp=True)
    assert player.echo(b"hello") == b"hello"
    return player.who().name


def test_players_fill_one_server_then_the_next_and_are_then_refused(arenas):
    site, _ = arenas

    assert list(Counter(join(site) for _ in range(16)).values()) == [16]
    assert list(Counter(join(site) for _ in range(16)).values()) == [16]
    with pytest.raises(ConnectionRefusedError):
        join(site)


def test_a_matchmaker_is_told_where_to_send_a_player(arenas):
    site, dispatcher = arenas
    command = code("A game server", "sh").replace(
        "/run/headroom/admin.sock", str(dispatcher.socket)
    )

    answer = json.loads(site.node.run(command).stdout)

    assert answer["address"] in [host.address for host in site.hosts]
    assert answer["port"] == 7777
