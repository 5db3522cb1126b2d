"""What can be seen of the chart with no kubelet. `scripts/test-cluster` runs its pods."""

import json

import pytest
import yaml

from tests.kubernetes.apiserver import CHART


def arguments(api_server, *flags):
    """Those of each long-running container."""
    rendered = yaml.safe_load_all(api_server.helm("template", "headroom", CHART, *flags).stdout)
    workloads = (each for each in rendered if each and each["kind"] in ("DaemonSet", "Deployment"))
    return [each["spec"]["template"]["spec"]["containers"][0]["args"] for each in workloads]


def test_the_class_is_passed_only_when_it_is_set(api_server):
    dispatcher, controller = arguments(api_server)
    assert "--lb-class=headroom.internal/xdp" in set(dispatcher) & set(controller)
    assert "--lb-class" not in str(arguments(api_server, "--set=lbClass="))


@pytest.mark.parametrize(
    "value", ["lbclass=x", "addresses={lan}", "dispatcher.metricsPort=0", "logFormat=xml"]
)
def test_bad_values_are_refused(api_server, value):
    done = api_server.helm("template", CHART, "--set", value, check=False)
    assert done.returncode
    assert "schema" in done.stderr


def test_an_upgrade_keeps_the_key_and_updates_the_definitions(api_server):
    secret = "/api/v1/namespaces/headroom/secrets/headroom-pool"
    key = api_server.request("GET", secret)["data"]["key"]
    crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/addresspools.headroom.internal"
    older = [{"op": "remove", "path": "/spec/names/categories"}]
    api_server.kubectl(
        "patch", "crd", crd.rpartition("/")[2], "--type=json", "-p", json.dumps(older)
    )
    api_server.install_chart()
    assert api_server.request("GET", secret)["data"]["key"] == key
    assert api_server.request("GET", crd)["spec"]["names"]["categories"] == ["headroom"]


@pytest.mark.parametrize(
    ("account", "verb", "resource"),
    [
        ("dispatcher", "patch", "services"),
        ("dispatcher", "get", "secrets"),
        ("dispatcher", "patch", "daemonsets"),
        ("controller", "patch", "services"),
        ("controller", "get", "secrets"),
        ("controller", "list", "pods"),
    ],
)
def test_the_accounts_have_no_more_rights_than_they_need(api_server, account, verb, resource):
    user = f"--as=system:serviceaccount:headroom:headroom-{account}"
    done = api_server.kubectl("auth", "can-i", verb, resource, user, "-nheadroom", check=False)
    assert done.stdout.strip() == "no"
