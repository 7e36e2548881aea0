"""Threads for envs, which may hang. A process cannot exit while a `ThreadPoolExecutor`'s thread does."""

import queue
import threading
import weakref
from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Jobs = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class SlotThreads:
    """Daemon threads, started as work arrives."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._started = 0
        self._jobs: _Jobs = queue.SimpleQueue()
        self._closed = threading.Event()
        self._replaced: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._closed.is_set():
            raise RuntimeError("the vector env is closed")
        future: Future[T] = Future()
        self._jobs.put((future, work))
        if self._started < self._limit:
            self._started += 1
            self._add_thread()
        return future

    def replace_thread_of(self, call: Future[Any]) -> None:
        """The thread that runs `call` may hang, so another takes its place. It ends when the call does."""
        self._replaced.add(call)
        self._add_thread()

    def _add_thread(self) -> None:
        arguments = self._jobs, self._closed, self._replaced
        threading.Thread(target=_serve, args=arguments, name="toolgym-slot", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)

    __del__ = close


def _serve(jobs: _Jobs, closed: threading.Event, replaced: Container[Future[Any]]) -> None:
    while job := jobs.get():
        future, work = job
        if closed.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # noqa: BLE001  the caller raises it
                future.set_exception(error)
        if future in replaced:
            return
        del job, future, work  # an idle thread must not keep its vector env alive
    jobs.put(None)
