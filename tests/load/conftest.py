import pytest

from dispatcher.load import Host
from tests.load.rig import Rig


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def rig(host):
    rig = Rig(host)
    yield rig
    rig.close()
