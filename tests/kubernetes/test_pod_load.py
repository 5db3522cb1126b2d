"""Where a local pod's load is read."""

import pytest

from dispatcher.sources.kubernetes.cgroups import PodCgroups
from tests.kubernetes.devices import GPU, field, serve
from tests.kubernetes.world import VIP, endpoint

UID = "0b3c1f2e-5a6d-4e7f-8a9b-0c1d2e3f4a5b"
UNIT = UID.replace("-", "_")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "path",
    [
        f"/kubepods/pod{UID}",
        f"/kubepods/besteffort/pod{UID}",
        f"/kubelet/kubepods/burstable/pod{UID}",
        f"/kubepods.slice/kubepods-pod{UNIT}.slice",
        f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UNIT}.slice",
        "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice"
        f"/kubelet-kubepods-besteffort-pod{UNIT}.slice",
    ],
)
def test_a_pods_cgroup_is_found_under_either_driver(tmp_path, path, version):
    if version == 1:
        (tmp_path / "cpu").symlink_to("cpu,cpuacct")
    else:
        (tmp_path / "cgroup.controllers").touch()
    tree = tmp_path / "cpu,cpuacct" if version == 1 else tmp_path
    (tree / path[1:] / "container").mkdir(parents=True)
    cgroups = PodCgroups(tmp_path)
    assert cgroups.find(UID) == path
    assert cgroups.find(UID.replace("0b", "1b")) is None


def start_pod(world, name, **keys):
    uid = world.get(world.pod(name, **keys))["metadata"]["uid"]
    (world.directory / f"cgroup/cpu/kubepods/pod{uid}").mkdir(parents=True)
    return f"/kubepods/pod{uid}"


def test_only_a_local_pod_of_the_services_namespace_is_measured(world):
    other = world.new_namespace()
    cgroup = start_pod(world, "own")
    start_pod(world, "theirs", namespace=other)
    start_pod(world, "remote", node="far")
    forged = endpoint("theirs", "10.244.1.6")
    forged["targetRef"]["namespace"] = other
    world.service("web", vips=[VIP])
    world.slice(
        "web", endpoint("own", "10.244.1.5"), forged, endpoint("remote", "10.244.2.5", "far")
    )
    backends = world.follow().backends(world.key("web"), "own", "10.244.1.6", "remote")
    assert {name: each.load.cgroup for name, each in backends.items() if each.load} == {
        "own": cgroup
    }


def test_a_cgroup_that_cannot_be_found_is_reported(world):
    world.pod("a")
    world.service("web", vips=[VIP])
    world.slice("web", endpoint("a", "10.244.1.5"))
    assert world.key("a") in world.follow().until().problems["cgroups"]


def test_gpus_come_from_the_kubelet_once_it_answers(world):
    cgroup = start_pod(world, "a", limits={"nvidia.com/gpu": "1"})
    world.service("web", vips=[VIP])
    world.slice("web", endpoint("a", "10.244.1.5"))
    source = world.follow()
    desired = source.until(lambda d: "kubelet" in d.problems)
    assert desired.services[world.key("web")].backends[0].load.cgroup == cgroup

    devices = [("nvidia.com/gpu", f"{GPU}::2"), ("example.com/nic", "0000:3b:00.1")]
    container = (field(2, field(1, kind), field(2, name)) for kind, name in devices)
    reply = field(1, field(1, "a"), field(2, world.namespace), field(3, *container))
    kubelet = serve(source.options.kubelet_socket, "v1.PodResourcesLister", List=reply)
    world.callback(kubelet.stop, None)
    desired = source.until(lambda d: not d.problems)
    assert desired.services[world.key("web")].backends[0].load.gpu == (f"{GPU}::2",)
