"""Work that is acknowledged at once and collected later. It is all in memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cachetools

from toolgym.errors import InputError, ToolgymError, describe
from toolgym_tinker.server import limits

logger = logging.getLogger(__name__)

Result = bytes | dict[str, Any]  # protobuf or JSON
_SMALL_RESULT_BYTES = 2000


class Futures:
    """An id follows from the client's own numbering, so a retry finds the first try's work."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[Result]] = {}
        self._finished: cachetools.TTLCache[str, Result] = cachetools.TTLCache(
            limits.RESULT_BYTES,
            limits.RESULT_SECONDS,
            getsizeof=lambda result: len(result) + _SMALL_RESULT_BYTES,
        )
        self._calls = self._bytes = 0

    def start(
        self, request_id: str, work: Callable[[], Awaitable[Result]], size: int = 0, calls: int = 1
    ) -> None:
        if request_id in self._running or request_id in self._finished:
            return
        self._reserve(size, calls)
        task = self._running[request_id] = asyncio.create_task(_outcome(work))

        def finish(task: asyncio.Task[Result]) -> None:
            self._reserve(-size, -calls)
            self._finished[request_id] = (
                _failure("its session ended", "user") if task.cancelled() else task.result()
            )
            del self._running[request_id]

        task.add_done_callback(finish)

    async def result(self, request_id: str) -> Result | None:
        """None if it is still running when the poll has to end. `KeyError` if it is unknown or forgotten."""
        if task := self._running.get(request_id):
            await asyncio.wait([task], timeout=limits.POLL_SECONDS)
        return None if request_id in self._running else self._finished[request_id]

    async def cancel(self, prefix: str) -> None:
        for task in self._with(prefix):
            task.cancel()
        await self.finish(prefix)

    async def finish(self, prefix: str) -> None:
        if tasks := self._with(prefix):
            await asyncio.wait(tasks)

    @contextmanager
    def reserved(self, size: int, calls: int) -> Iterator[None]:
        """Room in the queue, for work whose caller waits for it."""
        self._reserve(size, calls)
        try:
            yield
        finally:
            self._reserve(-size, -calls)

    def _with(self, prefix: str) -> list[asyncio.Task[Result]]:
        return [task for request_id, task in self._running.items() if request_id.startswith(prefix)]

    def _reserve(self, size: int, calls: int) -> None:
        if self._bytes + size > limits.QUEUED_BYTES or self._calls + calls > limits.QUEUED_CALLS:
            raise limits.BusyError("the queue is full")
        self._bytes += size
        self._calls += calls


async def _outcome(work: Callable[[], Awaitable[Result]]) -> Result:
    try:
        return await work()
    except InputError as error:
        return _failure(describe(error, 1000), "user")
    except Exception as error:
        logger.warning("A request failed: %s", describe(error), exc_info=not isinstance(error, ToolgymError))
        return _failure(describe(error, 1000), "server")


def _failure(message: str, category: str) -> Result:
    return {"error": message, "category": category}
