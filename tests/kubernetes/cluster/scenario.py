"""The chart on a whole cluster. `scripts/test-cluster` runs this; the tests build on each other.

edge-1 and edge-2 run a dispatcher, and edge-3 does not. Each has a pod of vagrant/sample.yaml,
strict rp_filter, veths with their default offloads, and a kube-proxy.
"""

import contextlib
import json
import threading
from collections import Counter

import pytest

from dispatcher.lab import Session, wait_for
from tests.kubernetes.cluster.nodes import Cluster
from tests.kubernetes.devices import GPU, device_plugin
from tests.kubernetes.world import owner_of

PORT = 7000
DISPATCHERS = ("edge-1", "edge-2")
FLAGS = ["--set-string=dispatcher.nodeSelector.balancer=yes"]
CALL = """
import socket, sys
for _ in range(int(sys.argv[2])):
    with socket.create_connection((sys.argv[1], 7000), 10) as session:
        session.sendall(b"who?\\n")
        print(session.recv(100).decode().split()[0])
"""


@pytest.fixture(scope="module")
def cluster(module_lab):
    cluster = Cluster(module_lab)
    cluster.kubectl("label node", *DISPATCHERS, "balancer=yes")
    cluster.install(*FLAGS)
    place_by(cluster, "Random")
    return cluster


def place_by(cluster, algorithm):
    """Most tests want every pod to get sessions, however busy the machine is."""
    policy = {
        "apiVersion": "headroom.internal/v1alpha1",
        "kind": "DispatchPolicy",
        "metadata": {"name": "sample"},
        "spec": {"service": "sample", "algorithm": algorithm},
    }
    cluster.kubectl("apply --filename -", input=json.dumps(policy))


@pytest.fixture
def by_load(cluster):
    """The nodes share the machine's CPUs, so these tests need it to be fairly idle."""
    cluster.kubectl("delete dispatchpolicy sample")
    yield
    place_by(cluster, "Random")


@pytest.fixture
def vip(cluster):
    service = json.loads(cluster.kubectl("get service sample -o json"))
    return service["status"]["loadBalancer"]["ingress"][0]["ip"]


def ask(cluster, vip, timeout=10):
    with Session(cluster.client, vip, PORT, timeout=timeout) as session:
        return session.who()


def answers(cluster, vip):
    with contextlib.suppress(OSError):
        return ask(cluster, vip, timeout=1)


def spread(cluster, vip, count=30):
    """Where sessions go that stay open meanwhile."""
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(Session(cluster.client, vip, PORT)) for _ in range(count)]
        return Counter(each.who().name for each in sessions)


def session_to_each_pod(cluster, vip):
    found, wanted = {}, set(cluster.pods("app=sample").values())

    def try_more():
        sessions = [Session(cluster.client, vip, PORT) for _ in range(6)]
        for session in sessions:
            if found.setdefault(session.who().name, session) is not session:
                session.close()
        return found.keys() >= wanted

    wait_for(lambda: answers(cluster, vip), "the VIP", timeout=120)
    wait_for(try_more, "a session to each pod", timeout=120)
    return found


@contextlib.contextmanager
def talking(cluster, vip, sessions):
    """Use the sessions and open new ones all through the block. None may fail or move."""
    faults, done = [], threading.Event()

    def talk():
        while not done.wait(0.1) and not faults:
            try:
                for name, session in sessions.items():
                    assert session.who().name == name
                name = "a new session"
                ask(cluster, vip)
            except (OSError, AssertionError) as error:
                faults.append(f"{name}: {error!r}")

    thread = threading.Thread(target=talk)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not faults
    for name, session in sessions.items():
        with session:
            assert session.who().name == name


def owner(cluster, vip):
    found = owner_of(vip, cluster.client, [each.host for each in cluster.nodes.values()])
    return found and found.name


def backend(cluster, node, pod):
    services = json.loads(cluster.headroom(node, "status --json"))["services"]
    return next(each for s in services for each in s["backends"] if each["name"] == pod)


@contextlib.contextmanager
def burning(cluster, node):
    """Keep the node's pod at its CPU limit."""
    pod = cluster.pods("app=sample")[node]
    burn = "timeout 120 sh -c 'while :; do :; done' >/dev/null 2>&1 & echo $! >/tmp/burner"
    wait_for(lambda: backend(cluster, node, pod)["state"] == "ready", "room", timeout=300)
    cluster.kubectl(f"exec {pod} -- sh -c", burn)
    try:
        wait_for(lambda: backend(cluster, node, pod)["load"].get("cpu", 0) > 0.9, "its load")
        yield pod
    finally:
        cluster.kubectl(f"exec {pod} -- sh -c", "kill $(cat /tmp/burner)")


def test_every_pod_is_reached_and_sees_the_clients_address_where_there_is_a_dispatcher(
    cluster, vip
):
    pods = cluster.pods("app=sample")
    for node in DISPATCHERS:
        wait_for(lambda: backend(cluster, node, pods[node])["load"].get("cpu") is not None)  # noqa: B023
    seen = {}
    for name, session in session_to_each_pod(cluster, vip).items():
        with session:
            seen[name] = session.who().peer
    assert [seen[pods[node]] for node in DISPATCHERS] == [cluster.client.address] * 2
    assert seen[pods["edge-3"]] != cluster.client.address


def test_the_first_syn_succeeds_and_replies_pass(cluster, vip):
    """Through the overlay with offloads on, past strict rp_filter and kube-proxy's rules."""

    def retransmitted():
        counters = cluster.client.run("nstat -asz --json TcpExtTCPSynRetrans").stdout
        return json.loads(counters)["kernel"]["TcpExtTCPSynRetrans"]

    before = retransmitted()
    sessions = session_to_each_pod(cluster, vip)
    assert retransmitted() == before
    for name, session in sessions.items():
        with session:
            session.socket.sendall(b"x" * 2_000_000)
            assert session.who().name == name


@pytest.mark.parametrize("node", DISPATCHERS)
def test_a_pod_under_cpu_load_stops_getting_sessions(cluster, vip, by_load, node):
    with burning(cluster, node) as pod:
        assert pod not in spread(cluster, vip)
    wait_for(lambda: pod in spread(cluster, vip), "its return", timeout=300)


def test_the_host_a_pod_and_a_backend_itself_can_call_the_vip(cluster, vip):
    pods = cluster.pods("app=sample")
    for node in cluster.nodes.values():
        assert node.run("/usr/bin/python3", "-c", CALL, vip, 10).split()[0] in pods.values()
    called = cluster.kubectl(f"exec {pods['edge-1']} -- python3 -c", CALL, vip, 40).split()
    assert pods["edge-1"] in called


def test_callers_inside_the_cluster_are_placed_by_load(cluster, vip, by_load):
    caller = cluster.pods("app=sample")["edge-2"]
    with burning(cluster, "edge-1") as pod:
        assert pod not in cluster.kubectl(f"exec {caller} -- python3 -c", CALL, vip, 30)
        assert pod not in cluster.nodes["edge-2"].run("/usr/bin/python3", "-c", CALL, vip, 30)


def test_a_service_of_another_class_is_untouched(cluster):
    def make(name, lb_class):
        spec = {"type": "LoadBalancer", "loadBalancerClass": lb_class, "ports": [{"port": 80}]}
        return cluster.server.request("POST", path, {"metadata": {"name": name}, "spec": spec})

    path = "/api/v1/namespaces/default/services"
    theirs = make("theirs", "example.com/other")
    make("ours", "headroom.internal/xdp")
    wait_for(lambda: "ours.default" in cluster.headroom("edge-1", "status"))
    assert "theirs" not in cluster.headroom("edge-1", "status")
    assert cluster.server.request("GET", f"{path}/theirs") == theirs


def test_a_pods_gpu_is_learned_from_the_kubelet(cluster):
    def load():
        services = json.loads(cluster.headroom("edge-1", "status --json"))["services"]
        specs = (each["spec"] for each in services if each["name"] == "gpu.default")
        return next((each["load"] for spec in specs for each in spec["backends"]), None) or {}

    container = {"name": "gpu", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = {"spec": {"containers": [container]}}
    service = {"spec": {"loadBalancerClass": "headroom.internal/xdp"}}
    with device_plugin(cluster.nodes["edge-1"].data / "lib/kubelet"):
        run = "run gpu --image=localhost/pause:test --override-type=strategic --overrides"
        cluster.kubectl(run, json.dumps(pod))
        expose = "expose pod gpu --type=LoadBalancer --port=80 --overrides"
        cluster.kubectl(expose, json.dumps(service))
        wait_for(lambda: load().get("gpu") == [GPU], "the GPU", timeout=120)
    cluster.kubectl("delete pod/gpu service/gpu")


def test_a_rolling_update_of_the_workload_breaks_no_session(cluster, vip):
    sessions = session_to_each_pod(cluster, vip)
    with talking(cluster, vip, sessions):
        cluster.kubectl("rollout restart deployment/sample")
        cluster.kubectl("rollout status deployment/sample")
        wait_for(lambda: not spread(cluster, vip, 9).keys() & sessions.keys())


def test_a_rolling_update_of_headroom_breaks_no_session_and_keeps_the_key(cluster, vip):
    key = cluster.kubectl("get secret headroom-pool -n headroom -o jsonpath={.data.key}")
    before = cluster.pods("app.kubernetes.io/component=dispatcher", "headroom")
    with talking(cluster, vip, session_to_each_pod(cluster, vip)):
        cluster.install(*FLAGS, "--set=logFormat=json")
        cluster.kubectl("rollout status daemonset/headroom-dispatcher -n headroom")
    after = cluster.pods("app.kubernetes.io/component=dispatcher", "headroom")
    assert not set(before.values()) & set(after.values())
    assert cluster.kubectl("get secret headroom-pool -n headroom -o jsonpath={.data.key}") == key


def test_a_cordon_hands_the_vip_over(cluster, vip):
    sessions = session_to_each_pod(cluster, vip)
    first = owner(cluster, vip)
    with talking(cluster, vip, sessions):
        cluster.kubectl("cordon", first)
        wait_for(lambda: owner(cluster, vip) not in (first, None), "the VIP to move")
    cluster.kubectl("uncordon", first)


def traces(node):
    """What a dispatcher might leave on a node."""
    links = json.loads(node.host.run("ip -json -details link").stdout)
    return {
        "xdp": [each["ifname"] for each in links if "xdp" in each],
        "links": [each["ifname"] for each in links if "headroom" in each["ifname"]],
        "tc": json.loads(node.host.run("bpftool --json net").stdout)[0]["tc"],
        "cgroups": [
            line
            for line in node.run("bpftool", "cgroup", "tree", check=False).splitlines()
            if "inet" in line or "sock" in line
        ],
        "pins": node.run("find", "/sys/fs/bpf", "-mindepth", "1", "-not", "-name", "*.debug"),
        "routes": [
            line
            for line in node.host.run("ip route show table all").stdout.splitlines()
            if line.startswith(("198.18.0.20", "local 198.18.0.20"))
        ],
        "state": node.run("find", "/var/lib/headroom", "-mindepth", "1"),
    }


def test_uninstalling_cleans_the_nodes_and_reinstalling_keeps_the_address(cluster, vip):
    assert all(traces(cluster.nodes[name])["pins"] for name in DISPATCHERS)
    cluster.server.helm("uninstall", "headroom", "-n", "headroom", "--wait", timeout=400)
    for name in DISPATCHERS:
        assert not {kind: left for kind, left in traces(cluster.nodes[name]).items() if left}
    assert "headroom" not in cluster.kubectl("get roles,serviceaccounts -n headroom")
    cluster.install(*FLAGS)
    wait_for(lambda: answers(cluster, vip), "the same VIP", timeout=120)


def test_with_the_api_server_stopped_a_node_dies_and_the_vip_moves(cluster, vip):
    pods = cluster.pods("app=sample")
    wait_for(lambda: all(name in cluster.headroom(name, "status") for name in DISPATCHERS))
    sessions = session_to_each_pod(cluster, vip)
    dead = owner(cluster, vip)
    [living] = set(DISPATCHERS) - {dead}
    cluster.server.stop()
    cluster.lan.switch.ip(f"link set {cluster.lan.ports[cluster.nodes[dead].host]} down")
    cluster.nodes[dead].power_off()
    wait_for(lambda: owner(cluster, vip) == living, "the VIP to move")
    assert sessions[pods[living]].who().name == pods[living]
    wait_for(lambda: answers(cluster, vip), "a new session")
    assert pods[dead] not in spread(cluster, vip)
