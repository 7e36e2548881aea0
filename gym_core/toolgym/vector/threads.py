"""Threads for envs, which may hang. A process cannot exit while a `ThreadPoolExecutor`'s thread does.

A `concurrent.futures.Future` that wakes an event loop costs more than most steps do, so calls are lighter.
"""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Call(Generic[T]):
    """`on_end` is called on the thread that did the work."""

    __slots__ = ("_error", "_is_abandoned", "_is_running", "_lock", "_on_end", "_result", "_work")

    def __init__(self, work: Callable[[], T], on_end: Callable[[], object]) -> None:
        self._work, self._on_end = work, on_end
        self._lock = threading.Lock()
        self._is_running = self._is_abandoned = False
        self._error: BaseException | None = None

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._result

    def abandon(self, on_end: Callable[[], object]) -> bool:
        """Return whether it is running, and then end with this instead. One not begun never will be."""
        with self._lock:
            self._is_abandoned, self._on_end = True, on_end
            return self._is_running

    def run(self, closed: threading.Event) -> bool:
        """Return whether it was abandoned while it ran."""
        with self._lock:
            if self._is_abandoned:
                return False
            self._is_running = True
        try:
            _require_open(closed)
            self._result = self._work()
        except BaseException as error:  # noqa: BLE001  the caller raises it
            self._error = error
        with self._lock:
            self._is_running, on_end, was_abandoned = False, self._on_end, self._is_abandoned
        on_end()
        return was_abandoned


class Doorbell:
    """Completes a loop's futures from other threads, and wakes it once for all that are ready."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._ready: deque[asyncio.Future[None]] = deque()
        self._has_rung = False

    def ring(self, future: asyncio.Future[None]) -> None:
        self._ready.append(future)
        if not self._has_rung:
            self._has_rung = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._has_rung = False
        while self._ready:
            if not (future := self._ready.popleft()).done():
                future.set_result(None)


class SlotThreads:
    """Daemon threads, started as work arrives."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._started = 0
        self._calls: queue.SimpleQueue[Call[Any] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._doorbell: Doorbell | None = None

    def submit(self, work: Callable[[], T], on_end: Callable[[], object]) -> Call[T]:
        _require_open(self._closed)
        self._calls.put(call := Call(work, on_end))
        if self._started < self._limit:
            self._started += 1
            self.add_thread()
        return call

    def start(self, work: Callable[[], T]) -> tuple[Call[T], asyncio.Future[None]]:
        """Also return a future of the running loop, which is done when the call is."""
        loop, doorbell = asyncio.get_running_loop(), self._doorbell
        if doorbell is None or doorbell.loop is not loop:
            doorbell = self._doorbell = Doorbell(loop)
        ended = loop.create_future()
        return self.submit(work, lambda: doorbell.ring(ended)), ended

    def add_thread(self) -> None:
        """Also in place of one whose call was abandoned, which may hang, and ends when that call does."""
        arguments = self._calls, self._closed
        threading.Thread(target=_serve, args=arguments, name="toolgym-slot", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._calls.put(None)

    __del__ = close


def _require_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise RuntimeError("the vector env is closed")


def _serve(calls: queue.SimpleQueue[Call[Any] | None], closed: threading.Event) -> None:
    while call := calls.get():
        if call.run(closed):
            return
        del call  # an idle thread must not keep its vector env alive
    calls.put(None)
