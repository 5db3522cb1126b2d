import pytest

from dispatcher.lab import Lab
from tests.datapath.bench import Bench
from tests.datapath.rig import Rig


@pytest.fixture(scope="session")
def shared_bench():
    with Lab() as lab:
        yield Bench(lab)


@pytest.fixture
def bench(shared_bench, request):
    """An empty sandbox, in the test's `attach` mode. Every test also checks it for leaks."""
    shared_bench.reset()
    if "attach" in request.fixturenames:
        shared_bench.attach = request.getfixturevalue("attach")
    with shared_bench.host.enter():
        yield shared_bench
        shared_bench.empty()


@pytest.fixture(scope="module", params=["xdp", "tc"])
def rig_lab(request):
    with Lab() as lab:
        lab.attach = request.param
        yield lab


@pytest.fixture(scope="module")
def shared_rig(rig_lab):
    return Rig(rig_lab, rig_lab.attach).run(maxFlows=1024)


@pytest.fixture
def rig(shared_rig):
    """A module's tests share one daemon for each attach mode."""
    yield shared_rig
    shared_rig.withdraw()


@pytest.fixture(params=[4, 6], ids=["v4", "v6"])
def version(request):
    return request.param


@pytest.fixture(params=["local", "nat"])
def delivery(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["tcp", "udp"])
def udp(request):
    return request.param
