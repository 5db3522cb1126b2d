"""Settings that are valid, but cannot be what their author meant."""

import pytest

from dispatcher.lab import Site, wait_for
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


def test_a_node_that_its_peers_know_by_another_name_does_not_start(lab):
    site = Site(lab, pods=0, attach="tc")
    pool = {"keyFile": "/dev/null", "peers": [{"name": "edge-a", "address": site.node.address}]}
    with pytest.raises(LabError, match="set `node: edge-a`"):
        site.start(pool=pool)
