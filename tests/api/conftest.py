import pytest

from tests.api.rig import Rig


@pytest.fixture(scope="module")
def rig(module_lab):
    rig = Rig(module_lab)
    yield rig
    assert "Traceback" not in rig.daemon.log


@pytest.fixture
def daemon(rig):
    return rig.daemon
