"""The CustomResourceDefinitions."""

import pytest

from dispatcher.controller import crds
from dispatcher.lab import wait_for
from dispatcher.model.errors import InvalidError
from dispatcher.model.faults import validate
from dispatcher.model.kubernetes import DispatchPolicySpec
from tests.kubernetes.apiserver import CHART


def test_the_chart_has_the_current_definitions():
    stored = {path.name: path.read_text() for path in (CHART / "definitions").iterdir()}
    assert stored == crds.files(), "the model has changed: run scripts/crds"


def free_text(schema, path=""):
    if schema.get("type") == "string" and "enum" not in schema:
        yield path
    for name, inner in schema.get("properties", {}).items():
        yield from free_text(inner, f"{path}.{name}".lstrip("."))
    if "items" in schema:
        yield from free_text(schema["items"], path)


def test_a_tenant_can_name_no_file_host_or_command():
    """A new key of Policy is open to every tenant. List it here only if that is safe."""
    assert set(free_text(crds.structural_schema(DispatchPolicySpec))) == {
        "service",
        "target.metric",
        "rules.match.sources",
        *(f"distribution.{key}" for key in ("by", "order", "overrides.name")),
        # These are sent to the tenant's own pods.
        *(f"load.{key}" for key in ("orca.path", "agent.send", "prometheus.path")),
        "load.prometheus.metric",
        *(f"healthCheck.{key}" for key in ("path", "serverName", "grpcService", "send", "expect")),
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"load": {"cgroup": "/"}},
        {"load": {"pid": 1}},
        {"healthCheck": {"type": "HTTPS", "tlsFiles": {"ca": "/etc/ssl/ca.pem"}}},
    ],
)
def test_nodes_refuse_those_whatever_the_definition_allows(keys):
    with pytest.raises(InvalidError):
        validate(DispatchPolicySpec, {"service": "web"} | keys)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"algorithm": "Fastest"}, "spec.algorithm"),
        ({"limits": {"cpu": 85}}, "spec.limits.cpu"),
        ({"maxSessions": 0}, "spec.maxSessions"),
        ({"rebalance": {"after": "soon"}}, "spec.rebalance.after"),
        ({"rules": [{"match": {"sources": ["here"]}, "backends": {}}]}, "sources"),
        ({"portRanges": [{"port": 1, "endPort": 70000}]}, "endPort"),
        ({"service": "web.other-namespace"}, "spec.service"),
    ],
)
def test_the_api_server_refuses_bad_policies(world, keys, complaint):
    with pytest.raises(AssertionError, match=complaint):
        world.policy("web", **keys)


@pytest.mark.parametrize("addresses", [[], ["example.com"], ["192.0.2.0/"]])
def test_the_api_server_refuses_bad_address_pools(world, addresses):
    with pytest.raises(AssertionError, match=r"spec\.addresses"):
        world.address_pool("lan", *addresses)


def test_kubectl_explains_the_keys(api_server):
    # A definition's schema is published a moment after it is established.
    command = "explain", "dispatchpolicy.spec.limits"
    text = wait_for(lambda: api_server.kubectl(*command, check=False).stdout, "the schema")
    assert "past which a backend is full" in text
    assert "Default: 0.85." in text
