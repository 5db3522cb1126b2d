import pytest
from hypothesis import settings

from dispatcher.lab import Lab, Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab():
    """For tests that share a daemon, which takes seconds to start."""
    with Lab() as lab:
        yield lab


@pytest.fixture(params=["xdp", "tc"])
def attach(request):
    return request.param


@pytest.fixture
def site(lab):
    """The standard site on native XDP, with two pods and a host."""
    return Site(lab, pods=2, hosts=1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show what a failed test's background programs printed."""
    report = yield
    if report.failed and report.when != "teardown":
        labs = [each for each in getattr(item, "funcargs", {}).values() if isinstance(each, Lab)]
        processes = [process for lab in labs for process in lab.processes]
        for process in processes:
            is_relevant = process.poll() is None or process in processes[-4:]
            if is_relevant and (log := process.log):
                report.sections.append((process.log_file.name, log[-6000:]))
    return report
