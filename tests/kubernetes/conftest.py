import pytest

from dispatcher.lab import Lab
from tests.kubernetes.apiserver import ApiServer
from tests.kubernetes.world import World


@pytest.fixture(scope="session")
def api_server():
    """With the chart installed."""
    with Lab() as lab:
        server = ApiServer(lab).wait()
        server.install_chart()
        yield server


@pytest.fixture
def world(api_server, tmp_path):
    with World(api_server, tmp_path) as world:
        yield world
