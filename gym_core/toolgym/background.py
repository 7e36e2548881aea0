"""One event loop for the async tools and verifiers of every env in the process."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process id: a forked child has no running thread
_starting = threading.Lock()


def resolve(result: T | Awaitable[T]) -> T:
    """Return `result`, waiting for it first if it is awaitable."""
    if not inspect.isawaitable(result):
        return result

    async def wait() -> T | SystemExit:
        try:
            return await result
        except SystemExit as error:  # asyncio would stop the loop, under every other env
            return error

    future = asyncio.run_coroutine_threadsafe(wait(), _loop())
    try:
        value = future.result()
    finally:
        future.cancel()
    if isinstance(value, SystemExit):
        raise value
    return value


async def on_background_loop(work: Coroutine[Any, Any, T]) -> T:
    """For work whose connections and locks belong to one loop, whichever loop awaits it."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _loop()))


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="toolgym-background", daemon=True).start()
        return _loops[os.getpid()]
