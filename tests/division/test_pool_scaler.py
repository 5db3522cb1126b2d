"""PoolScalers, against two real API servers and their controllers."""

import base64
import copy
import time

import pytest
import yaml

from dispatcher.controller.scaler.deletion_cost import COST, DeletionCosts
from dispatcher.lab import Dispatcher, Site, wait_for
from dispatcher.lab.dispatcher import installed_headroom
from dispatcher.sources.kubernetes.client import Api
from dispatcher.sources.kubernetes.objects import address_condition
from dispatcher.sources.kubernetes.options import read_settings
from tests.division.clusters import OURS, Federation, serve_external_metric, start_clusters, target
from tests.division.manual import example
from tests.kubernetes.apiserver import CHART
from tests.kubernetes.world import NODE, VIP, Background, endpoint

A_FEW_VISITS = 1.0


@pytest.fixture(scope="module")
def clusters(module_lab):
    return start_clusters(module_lab)


@pytest.fixture
def fleet(clusters, tmp_path):
    with Federation(clusters, tmp_path) as federation:
        yield federation


@pytest.fixture
def pair(fleet):
    fleet.home.deployment("near")
    fleet.away.deployment("far")
    return target("near"), target("far")


def test_kubectl_and_an_hpa_drive_the_manuals_example(fleet):
    home, server = fleet.home, fleet.home.server
    for place in (home, fleet.away):
        place.deployment("render")
    link = server.link(account="headroom-scaler")
    options = ["--namespace=headroom", f"--kubeconfig={link.kubeconfig}"]
    scaler = server.lab.spawn([installed_headroom(), "scaler", *options], name="scaler")
    fleet.callback(scaler.wait)
    fleet.callback(scaler.terminate)

    def kubectl(*words, **options):
        return server.kubectl(*words, "--namespace", fleet.namespace, **options).stdout

    def expect(*parts):
        wait_for(lambda: (home.replicas("render"), fleet.away.replicas("render")) == parts)

    kubectl("apply", "-f-", input=example("kind: PoolScaler\n"))
    fleet.callback(kubectl, "delete", "poolscalers,hpa", "--all")
    expect(3, 0)
    fleet.scale(11)
    expect(8, 3)
    row = ["render", "11", "11", "2", "True", "Scaled"]
    wait_for(lambda: kubectl("get", "poolscaler", "--no-headers").split()[:-1] == row)

    demand = 11
    serve_external_metric(home, lambda: demand)
    kubectl("apply", "-f-", input=example("kind: HorizontalPodAutoscaler"))
    expect(8, 6)
    at_once = '{"spec": {"behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}}}}'
    kubectl("patch", "hpa/render", "-p", at_once)
    demand = 3.1
    expect(4, 0)
    assert "Traceback" not in scaler.log


def test_a_cluster_joins_and_one_leaves(fleet, pair):
    fleet.home.deployment("other", plural="statefulsets")
    near, far, other = *pair, target("other", "StatefulSet")
    fleet.start_scaler()
    path = fleet.scaler(7, near, other)
    fleet.expect(near=4, far=0)
    fleet.condition(path, "Scaled", "Scaled")
    scale = fleet.home.get(f"{path}/scale")
    assert scale["status"]["selector"] == "app=render,pool in (near,other)"

    fleet.home.patch(path, spec={"targets": [far, near, other]})
    fleet.expect(near=3, far=2)
    wait_for(lambda: fleet.home.replicas("other", "statefulsets") == 2)
    wait_for(lambda: fleet.home.get(path)["status"]["clusters"] == 2)

    fleet.home.patch(path, spec={"targets": [near, other]})
    fleet.expect(near=4, far=2)
    wait_for(lambda: fleet.home.get(path)["status"]["clusters"] == 1)


def test_bounds_that_cannot_be_met_change_nothing(fleet, pair):
    fleet.start_scaler()
    path = fleet.scaler(6, *pair, balance={"type": "LimitRange", "limitRange": {"min": 2}})
    fleet.expect(near=3, far=3)
    fleet.scale(3)
    assert "needs 4, not 3" in fleet.condition(path, "Scaled", "BoundsUnmet")
    fleet.home.patch(path, spec={"replicas": 4, "balance": {"limitRange": {"max": 1}}})
    assert "at least min" in fleet.condition(path, "Accepted", "Invalid")
    fleet.expect(near=3, far=3)


def test_replicas_leave_a_cluster_with_no_room_and_return_only_once_they_run(fleet, pair):
    fleet.away.room = 1
    fleet.home.run_pods()
    fleet.away.run_pods()
    fleet.start_scaler()
    # The timeout outlasts a pause of our kubelets. Each pod is timed from when it is first seen.
    path = fleet.scaler(6, *pair, balance={"type": "None"}, pendingTimeout="4s")
    wait_for(lambda: "far: pods past the first 1" in fleet.condition(path, "Scaled", "NoRoom"))
    fleet.expect(near=3, far=3)

    fleet.home.patch(path, spec={"balance": None})
    fleet.expect(near=5, far=1)
    fleet.home.patch(path, spec={"retryAfter": "1s"})
    fleet.expect(near=5, far=3)
    fleet.expect(near=5, far=1)
    fleet.away.room = 10
    fleet.expect(near=3, far=3)
    fleet.condition(path, "Scaled", "Scaled")


def test_an_unreachable_cluster_is_not_taken_for_an_empty_one(fleet, pair):
    scaler = fleet.start_scaler()
    path = fleet.scaler(6, *pair)
    fleet.condition(path, "Scaled", "Scaled")
    fleet.link.cut()
    assert "far: cannot reach" in fleet.condition(path, "Scaled", "Unreachable")
    scaler.stop()
    fleet.start_scaler()
    time.sleep(A_FEW_VISITS)
    fleet.expect(near=3, far=3)

    fleet.link.restore()
    fleet.link.silence()
    fleet.scale(10)
    fleet.expect(near=7, far=3)
    fleet.scale(2)
    fleet.expect(near=1, far=3)
    fleet.link.restore()
    fleet.expect(near=1, far=1)


def test_a_target_that_refuses_to_grow_costs_the_others_no_pods(fleet, pair):
    read_only = '[{"op": "replace", "path": "/rules/0/verbs", "value": ["get"]}]'
    role = "role/headroom-scaler", "--type=json", "-n", fleet.namespace
    fleet.away.server.kubectl("patch", *role, "-p", read_only)
    near = f"{fleet.home.collection('apps/v1', 'deployments')}/near"
    # A PUT could conflict with its controller's first writes.
    generation = fleet.home.patch(near, spec={"replicas": 6})["metadata"]["generation"]
    fleet.start_scaler()
    assert "cannot patch" in fleet.condition(fleet.scaler(6, *pair), "Scaled", "Unreachable")
    time.sleep(A_FEW_VISITS)
    assert fleet.home.get(near)["metadata"]["generation"] == generation


def test_what_cannot_or_must_not_be_scaled_is_refused(fleet, pair):
    fleet.away.deployment("far-hpa", 0)  # An HPA rests while its target is at 0.
    fleet.away.autoscaler("far-hpa", "apps/v1", "Deployment")
    fleet.away.server.kubectl("apply", "-f", CHART / "definitions/poolscalers.yaml")
    fleet.away.server.kubectl("wait", "--for=condition=Established", "crd", "--all")
    uid = fleet.away.get(fleet.away.deployment("far-own"))["metadata"]["uid"]
    spec = {"replicas": 0, "targets": [target("theirs")]}
    scalers = fleet.away.collection(OURS, "poolscalers")
    theirs = fleet.away.put(scalers, "theirs", apiVersion=OURS, kind="PoolScaler", spec=spec)
    fleet.away.set_status(theirs, targets=[{"name": "theirs", "state": "Scaled", "uid": uid}])
    runs = copy.deepcopy(fleet.kubeconfig)
    runs["users"][0]["user"] = {"exec": {"command": "true"}}
    fleet.secret("runs", runs)
    refused = {
        "has no scale subresource": target("set", "DaemonSet"),
        "has no kind Widget": target("widget", "Widget", "example.com/v1"),
        "there is no Deployment absent": target("absent"),
        "HorizontalPodAutoscaler far-hpa already": target("far-hpa"),
        "PoolScaler theirs already": target("far-own"),
        "exec runs a command": target("runs", kubeconfigSecret="runs"),
        "there is no Secret lost": target("lost", kubeconfigSecret="lost"),
    }
    fleet.start_scaler()
    path = fleet.scaler(4, *refused.values(), *pair)
    message = fleet.condition(path, "Accepted", "NotScalable")
    assert [each for each in refused if each not in message] == []
    fleet.expect(near=2, far=2, **{"far-hpa": 0, "far-own": 0})


def test_the_first_pool_scaler_keeps_a_workload_whatever_way_leads_there(fleet, pair):
    fleet.secret("alias", fleet.kubeconfig)
    scaler = fleet.start_scaler()
    older = fleet.scaler(1, target("near"), name="a")
    first = fleet.scaler(2, target("far"), name="b")
    fleet.condition(first, "Scaled", "Scaled")
    spec = {"replicas": 10, "targets": [pair[0], target("far", kubeconfigSecret="alias")]}
    scaler.stop()
    fleet.home.patch(older, spec=spec)
    fleet.start_scaler()
    assert "PoolScaler b" in fleet.condition(older, "Accepted", "AlreadyScaled")
    fleet.expect(near=10, far=2)
    fleet.home.delete(first)
    fleet.expect(near=5, far=5)


def test_a_shrinking_deployment_ends_the_pods_with_the_fewest_sessions(fleet, lab):
    home = fleet.home
    deployment = home.deployment("near", 4)
    names = wait_for(
        lambda: len(pods := home.pods()) == 4 and [p["metadata"]["name"] for p in pods]
    )
    home.patch(f"{home.pods_path}/{names[3]}", metadata={"annotations": {COST: "-7"}})

    site = Site(lab, pods=4)
    site.serve_echo()
    backends = [
        site.backend(pod, name=name, labels={"pod": name})
        for pod, name in zip(site.pods, names, strict=True)
    ]
    weights = [{"name": n, "weight": w} for n, w in zip(names, (1, 4, 2, 3), strict=True)]
    policy = {
        "algorithm": "Random",  # Blind to this machine's other work. The groups make it exact.
        "distribution": {"by": "pod", "type": "Weighted", "overrides": weights},
    }
    service = site.service(home.key("near"), backends=backends, policy=policy)
    Dispatcher(site.node, site.config(service), options="--metrics :9180").start()
    sessions = [site.connect() for _ in range(20)]
    assert len({each.who().name for each in sessions}) == 4

    ports = [{"name": "metrics", "containerPort": 9180}]
    spec = {"containers": [{"name": "main", "image": "none", "ports": ports}]}
    path = home.put(home.pods_path, "dispatcher", {"labels": {"app": "dispatcher"}}, spec=spec)
    home.set_status(path, podIP=site.node.address)
    link = home.server.link(site.client, account="headroom-scaler")

    async def mark():
        async with Api.from_kubeconfig(str(link.kubeconfig)) as api:
            options = {"namespace": home.namespace, "selector": "app=dispatcher", "period": 0.2}
            await DeletionCosts(api, **options).run()

    def costs():
        metas = (each["metadata"] for each in home.pods())
        return {m["name"]: m.get("annotations", {}).get(COST) for m in metas if m["name"] in names}

    with site.client.enter():
        fleet.callback(Background(mark()).stop)
    wait_for(lambda: costs() == dict(zip(names, ("2", "8", "4", "-7"), strict=True)))
    home.patch(f"{deployment}/scale", spec={"replicas": 2})
    wait_for(lambda: costs().keys() == {names[1], names[2]})


def test_the_charts_values_give_a_service_a_site_and_node_labels_give_it_groups(fleet, tmp_path):
    home, values = fleet.home, tmp_path / "values.yaml"
    values.write_text(example("sitesSecret").replace("render.default", home.key("render")))
    rendered = home.server.helm("template", "headroom", CHART, "-f", values).stdout
    assert "--tokens=/etc/headroom-sites/tokens.yaml" in rendered
    secrets = (each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "Secret")
    [settings] = filter(None, (each["data"].get("settings.yaml") for each in secrets))
    values.write_bytes(base64.b64decode(settings))

    home.node(NODE, pool="east", labels={"rack": "r1"})
    path = home.service("render")
    granted = {"type": address_condition("east"), "message": VIP, "reason": "Assigned"}
    when = {"status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    home.set_status(path, conditions=[granted | when])
    home.slice("render", endpoint("render-1", "10.244.0.5"))
    home.policy("render", distribution={"by": "rack"})
    follower = home.follow(overflow=read_settings(values, NODE).overflow)
    backends = follower.backends(home.key("render"), "render-1", "west")
    assert backends["render-1"].labels == {"rack": "r1"}
    assert backends["west"].site.urls == ("https://198.19.0.11:9443",)

    home.patch(path, spec={"externalTrafficPolicy": "Local"})
    follower.backends(home.key("render"), "render-1")
