import inspect

from tests import loop


def pytest_pyfunc_call(pyfuncitem):
    """Run `async def` tests."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    with loop.borrowed():
        loop.run(test(*(pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters)))
    return True
