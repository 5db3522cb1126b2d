"""Settings that are valid, but cannot be what their author meant."""

import pytest

from dispatcher.lab import Dispatcher, Site, wait_for
from dispatcher.lab.lab import LabError


def test_a_missing_cgroup_and_a_rule_for_nobody_are_shown(lab):
    site = Site(lab, pods=1, attach="tc")
    backend = site.backend(site.pods[0], load={"cgroup": "/no-such-cgroup"})
    rules = [{"backends": {"tier": "gold"}}]
    daemon = site.start(site.service(backends=[backend], policy={"rules": rules}), maxFlows=1024)
    wait_for(lambda: "no-such-cgroup" in daemon.cli("status").stdout)
    assert "rule 1 selects no backend" in daemon.cli("status").stdout

    daemon.write_config(site.config(site.service(), maxFlows=1024))
    wait_for(lambda: not daemon.get("/v1/node")["problems"])


def test_a_backend_behind_an_unknown_node_is_shown(lab):
    site = Site(lab, pods=0, hosts=1, attach="tc")
    stray = site.service(backends=[site.backend(site.hosts[0], node="nod-1")])
    daemon = site.start(stray, maxFlows=1024)
    assert "host-1 has `node: nod-1`" in daemon.get("/v1/node")["problems"]["the backends of echo"]

    daemon.write_config(site.config(site.service(), maxFlows=1024))
    wait_for(lambda: not daemon.get("/v1/node")["problems"])


def test_a_node_that_its_peers_know_by_another_name_does_not_start(lab):
    site = Site(lab, pods=0, attach="tc")
    pool = {"keyFile": "/dev/null", "peers": [{"name": "edge-a", "address": site.node.address}]}
    with pytest.raises(LabError, match="set `node: edge-a`"):
        site.start(pool=pool)


def test_a_node_with_no_uplink_is_not_ready_and_a_wrong_pin_dir_is_not_detached(lab):
    site = Site(lab, pods=0, hosts=1, attach="tc")
    config = site.config(site.service(), interfaces=["eht0"], maxFlows=1024)
    daemon = Dispatcher(site.node, config).start(wait=False)
    wait_for(lambda: "eht0" in daemon.log, timeout=90)
    wait_for(lambda: daemon.cli("status", check=False).returncode == 0)
    assert daemon.api.get("/readyz").status_code == 503

    daemon.write_config(config | {"interfaces": ["eth0"]})
    daemon.wait_until_ready()
    daemon.stop()
    wrong = daemon.cli(["detach", "--pin-dir", lab.bpffs / "typo"], check=False)
    assert wrong.returncode and "attached to eth0" in wrong.stderr
    assert [daemon.cli("detach").stdout for _ in range(2)] == [
        "Detached.\n",
        "Nothing was attached.\n",
    ]
