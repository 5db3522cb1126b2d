"""One event loop that lasts as long as the test process, as the daemon's does.

gRPC has one completion queue for a process. A call that ends after its loop has closed raises in
the next loop to use gRPC, which would be another test's.
"""

import asyncio
import threading
from contextlib import contextmanager

_loop = asyncio.new_event_loop()
threading.Thread(target=_loop.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop).result(100)


@contextmanager
def borrowed():
    """For one test: an error in a callback fails it, and the tasks that it leaves are cancelled."""
    errors = []
    _loop.set_exception_handler(lambda _, context: errors.append(context.get("exception")))
    try:
        yield
        raised = [error for error in errors if isinstance(error, Exception)]
    finally:
        run(_cancel_the_rest())
    if raised:
        raise ExceptionGroup("errors in the loop's callbacks", raised)


async def _cancel_the_rest():
    rest = asyncio.all_tasks() - {asyncio.current_task()}
    for task in rest:
        task.cancel()
    await asyncio.gather(*rest, return_exceptions=True)
