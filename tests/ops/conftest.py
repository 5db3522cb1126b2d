import pytest

from dispatcher.lab import Site


@pytest.fixture(scope="module")
def site(module_lab):
    site = Site(module_lab, pods=2, hosts=1)
    site.serve_echo()
    return site


@pytest.fixture(scope="module")
def daemon(site):
    daemon = site.start(site.service())
    yield daemon
    assert not [each.log for each in site.lab.processes if "Traceback" in each.log]
