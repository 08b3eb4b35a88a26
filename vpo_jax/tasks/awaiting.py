"""How a task's plain `step` waits for a user's coroutine, without holding up the other jobs of its worker."""

import asyncio
import contextvars
import functools
import inspect
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor

import greenlet

from vpo_jax.types import Value

DUE = contextvars.ContextVar[float | None]("due", default=None)  # the `time.monotonic()` of the job's deadline
_MAX_THREADS = 1024  # for `asyncio.to_thread`, whose default would cap the calls at a few more than the CPUs


class Suspendable(greenlet.greenlet):  # type: ignore[misc]  # greenlet has no annotations.
    """Within one, `resolve` hands its future to the parent greenlet, which switches back when that is done."""


def resolve(result: Value) -> Value:
    """What a call returned, awaited if the function is async."""
    if not inspect.iscoroutine(result):
        return result
    future: Future[Value] = Future()
    running = asyncio.run_coroutine_threadsafe(_settle(future, result), event_loop())
    try:
        if isinstance(current := greenlet.getcurrent(), Suspendable) and current.parent is not None:
            current.parent.switch(future)
        return future.result()
    finally:
        running.cancel()


async def _settle(future: Future[Value], coroutine: Coroutine[object, object, Value]) -> None:
    """The loop's own future would be set a round later, and so after every other coroutine that blocks the loop."""
    try:
        future.set_result(await coroutine)
    except BaseException as error:  # A `sys.exit()` would otherwise end the loop.
        future.set_exception(error)


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for good, since clients bind to theirs; on its own thread, since a notebook's is running."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS, "rewards"))
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
