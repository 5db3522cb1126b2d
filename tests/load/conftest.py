import pytest

from dispatcher.load import Host
from tests import loop
from tests.load.rig import Rig


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def rig(host):
    with loop.borrowed():
        rig = Rig(host)
        yield rig
        rig.close()
