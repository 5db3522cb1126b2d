"""What a file means, and what is said when it is wrong."""

import json
import re

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dispatcher.model.errors import InvalidError
from dispatcher.sources.document import MAX_BYTES
from dispatcher.sources.file import FileSource
from tests.sources.sample import TEXT, edited


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        path = tmp_path / "f.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return FileSource(path.relative_to(tmp_path)).read()

    return read


SAME = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "document marks": f"---\n{TEXT}---\n",
    "JSON": json.dumps(yaml.safe_load(TEXT), separators=(",", ":")),
    "JSON with tabs": json.dumps(yaml.safe_load(TEXT), indent="\t"),
    "key case": edited("targetPort", "TargetPort"),
    "snake case": edited("sessionAffinity", "session_affinity"),
    "word case": edited("ClientIP", "clientip"),
    "quoted number": edited("8080", '"8080"'),
    "leading zero": edited("port: 53", "port: 053"),
    "null": edited("algorithm: Hash", "algorithm: Hash\n      limits:\n      rules: ~"),
    "lone value": edited("[192.0.2.10]", "192.0.2.10"),
    "addresses": edited("address: 10.0.0.1", "addresses: [10.0.0.1]"),
    "merge": edited("weight: 2", "<<: {weight: 2, name: other}"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_spellings_mean_the_same(read, content):
    assert read(content) == read(TEXT)


def test_yaml_does_not_guess_types(read):
    desired = read("""
        services:
          - name: 007
            vips: [2001:0:0:0:0:0:0:10]
            ports: [{port: 010}]
            sessionAffinity: None
            backends:
              - {name: 1.10, address: 2001:0:0:0:0:0:0:11, drain: yes, labels: {no: no, v: 1.10}}
    """)
    service = desired.services["007"]
    assert (str(service.vips[0]), service.ports[0].port) == ("2001::10", 10)
    backend = service.backends[0]
    assert (backend.name, backend.drain, backend.labels) == (
        "1.10",
        True,
        {"no": "no", "v": "1.10"},
    )


FAULTS = [
    ("weight", "wieght", "11: services[0].backends[0].wieght: unknown key; did you mean weight?"),
    ("weight: 2", "weight: -2", "11: services[0].backends[0].weight: expected 0 or more"),
    ("weight: 2", "weight: .nan", "11: services[0].backends[0].weight: expected a number"),
    ("weight: 2", "name: x", "11: name is given twice"),
    ("weight: 2", "Name: x", "services[0].backends[0].name: name is given twice"),
    ("weight: 2", "addresses: [10.0.0.3]", "address: addresses is given twice"),
    ("weight: 2", f"labels: {{a: {'x' * 400}}}", "labels.a: expected at most 317 characters"),
    ("name: two", "name: one", "12: services[0].backends[1].name: one is listed twice"),
    ("name: dns", "name: web", "16: services[1].name: web is listed twice"),
    ("name: dns", 'name: "a\\e[2J"', r"starts with a letter or digit, not 'a\x1b[2J'"),
    ("10.0.0.2", "10.0.0.256", "13: services[0].backends[1].address: expected an IP address"),
    ("10.0.0.2", "127.0.0.1", "127.0.0.1 is a loopback address"),
    ("10.0.0.2", "224.0.0.1", "multicast"),
    ("10.0.0.2", "0.0.0.0", "unspecified"),
    ("10.0.0.2", "fe80::1", "link-local"),
    ("10.0.0.2", '"::ffff:10.0.0.2"', "write this IPv4-mapped address as 10.0.0.2"),
    ("10.0.0.2", "192.0.2.10", "this Service's own VIP"),
    ("10.0.0.2", "2001:db8::2", "expected an IPv4 address, like the VIP"),
    ("10.0.0.2", "[10.0.0.2, 10.0.0.3]", "at most one IPv4 and one IPv6"),
    ("[192.0.2.10]", "[]", "4: services[0].vips: expected at least 1"),
    ("[192.0.2.10]", "[192.0.2.10, 192.0.2.10]", "vips[1]: 192.0.2.10 is listed twice"),
    ("    vips: [192.0.2.11]\n", "", "16: services[1].vips: this key is required"),
    ("8080", "70000", "6: services[0].ports[0].targetPort: expected a port from 1 to 65535"),
    ("8080", "http", "6: services[0].ports[0].targetPort: no backend has a port named http"),
    ("port: 80,", "port: 80, endPort: 79,", "endPort: expected 80 or more, not 79"),
    ("port: 80,", "port: 80, endPort: 60000,", "targetPort: the range would end at port 68000"),
    ("8080}", "8080}\n      - {port: 1, endPort: 99}", "7: services[0].ports[1]: TCP port 80 is"),
    (
        "192.0.2.11]\n    ports:\n      - {port: 53, protocol: UDP",
        "192.0.2.10]\n    ports:\n      - {port: 70, endPort: 90",
        "16: services[1]: TCP port 80 of 192.0.2.10 already belongs to Service web",
    ),
    ("Hash", "Fastest", "15: services[0].policy.algorithm: expected 'Balance', 'Squeeze',"),
    ("algorithm: Hash", "limits: {cpu: 85}", "limits.cpu: expected at most 1, not '85'"),
    ("sessionAffinity: ClientIP", "sourceRanges: [10.0.0.1/8]", "with no host bits set"),
    ("    vips", "\tvips", "indent with spaces, not tabs"),
    ("node: edge-a", "node: !!python/name:os.system", "1: expected a plain value"),
    ("node: edge-a", "node: *nowhere", "1: no anchor &nowhere"),
    ("node: edge-a", "node: &loop [*loop]", "1: no anchor &loop"),
    ("node: edge-a", "node: a\n---", "3: expected one YAML document"),
    ("node: edge-a", "interfaces: [eth0/../x]", "1: interfaces[0]: expected"),
    (TEXT, "# nothing\n", "is empty"),
    (TEXT, "[1, 2]", "1: expected keys and values, not a list"),
]


@pytest.mark.parametrize(("old", "new", "message"), FAULTS, ids=lambda text: text[:24])
def test_a_fault_names_its_place_and_cause(read, old, new, message):
    with pytest.raises(InvalidError, match=rf"^f\.yaml:.*{re.escape(message)}.*$"):
        read(edited(old, new))


def _alias_bomb():
    levels = (f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 30))
    return "\n".join(["l0: &l0 [x]", *levels])


def _alias_tower():
    levels = (f"- &l{n} [*l{n - 1}]" for n in range(1, 1500))
    return "\n".join(["services:", "- &l0 [x]", *levels])


HOSTILE = {
    "nested more than 32 deep": "[" * 99 + "]" * 99,
    "nest": "[" * 1_000_000,
    "nested more than": _alias_tower(),
    "more than 1,000,000 values": _alias_bomb(),
    "aliases written out": f"a: &a {'x' * 99_999}\nservices: [{'*a,' * 4000}]",
    "larger than the limit": b"#" * (MAX_BYTES + 1),
    "encoded as UTF-8": "# caf\xe9\nservices: []".encode("latin-1"),
    "at most 4,096 entries": json.dumps({"services": [{}] * 4097}),
}


@pytest.mark.parametrize(("message", "content"), HOSTILE.items(), ids=HOSTILE)
def test_limits(read, message, content):
    with pytest.raises(InvalidError, match=message):
        read(content)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(InvalidError, match="No such file"):
        FileSource(tmp_path / "absent").read()
    with pytest.raises(InvalidError, match="Is a directory"):
        FileSource(tmp_path).read()


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 30),
    st.text("[]{}:,-&*!|>'\"#?% \n\ta0~<", max_size=6) | st.text(max_size=3),
)
def test_any_slip_gives_a_result_or_one_line(read, start, length, typed):
    try:
        read(TEXT[:start] + typed + TEXT[start + length :])
    except InvalidError as error:
        assert str(error).startswith("f.yaml:") and str(error).isprintable()


def test_a_backend_must_live_behind_a_node_of_the_pool(read):
    pool = "pool: {keyFile: /key, peers: [{name: edge-b, address: 10.1.0.2}]}\n"
    for node in ("edge-a", "edge-b"):
        backend = read(edited("weight: 2", f"node: {node}") + pool).services["web"].backends[0]
        assert backend.node == node
    with pytest.raises(InvalidError, match=r"11: .*\[0\].node: .* Edge-B; did you mean edge-b"):
        read(edited("weight: 2", "node: Edge-B") + pool)
