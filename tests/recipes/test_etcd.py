import ssl
from base64 import b64encode

import httpx

from dispatcher.lab import VIP, wait_for
from tests.recipes.etcd import Etcd, Writer


def test_no_acknowledged_write_is_lost_when_the_leader_is_killed(lab):
    etcd = Etcd(lab)
    tls = ssl.create_default_context(cafile=etcd.cert)
    tls.load_cert_chain(etcd.cert, etcd.key)
    http = lab.enter_context(httpx.Client(verify=tls, timeout=2, trust_env=False))

    def put_on_a_kept_connection(key):
        body = {"key": b64encode(key.encode()).decode()}
        try:
            with etcd.site.client.enter():
                return http.post(f"https://{VIP}:2379/v3/kv/put", json=body).is_success
        except httpx.TransportError:
            return False

    def put_on_a_new_connection(key):
        return not etcd.ctl(f"put {key} value", timeout=2).returncode

    def down():
        backends = etcd.dispatcher.backends("etcd").values()
        return [each["addresses"][0] for each in backends if each["state"] == "down"]

    with Writer(put_on_a_kept_connection) as kept, Writer(put_on_a_new_connection) as new:
        kept.wait_for_writes(20)
        new.wait_for_writes(5)
        wait_for(lambda: not down())
        leader = wait_for(etcd.leader)
        etcd.members[leader].kill()
        wait_for(lambda: down() == [leader.address])
        kept.wait_for_writes(20)
        new.wait_for_writes(10)

    assert {*kept.acknowledged, *new.acknowledged} <= wait_for(etcd.keys)
