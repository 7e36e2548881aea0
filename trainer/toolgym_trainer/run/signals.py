"""Ctrl-C, SIGTERM and SIGHUP as a request to save and exit."""

import asyncio
import contextlib
import logging
import signal
import threading
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 1  # a wrapper may pass on the Ctrl-C that the terminal has sent already
_WAKE_SECONDS = 0.25  # a handler runs only when the main thread does, and not every signal wakes it


class StoppedError(Exception):
    """A stop was asked for."""


class Stop:
    """Only what is awaited through `unless_stopped` is cut short, so an update or a save runs to its end."""

    def __init__(self, notice: str = "Stopping once the last step is saved.") -> None:
        self._notice = notice
        self._signal: Future[int] = Future()
        self._signal.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._since = 0.0
        self._waiter: asyncio.Future[int] | None = None

    def request(self, number: int, frame: object = None) -> None:
        if not self._since:
            self._since = time.monotonic()
            threading.Thread(target=self._announce, args=(number,)).start()  # a handler must take no lock
        elif number == signal.SIGINT and time.monotonic() > self._since + _REPEAT_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if (
            hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
        ):  # as under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self.request) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        if self._since:
            work.close()
            raise StoppedError
        self._waiter = self._waiter or asyncio.wrap_future(self._signal)
        task = asyncio.create_task(work)
        either: list[asyncio.Future[Any]] = [task, self._waiter]
        try:
            while not any(each.done() for each in either):
                await asyncio.wait(either, timeout=_WAKE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        # A signal to the whole process group may have broken the work first.
        if task.cancelled() or (task.exception() and self._since):
            raise StoppedError
        return task.result()

    def as_exit(self) -> BaseException:
        """What ends the program as the signal would have."""
        number = self._signal.result()
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

    def _announce(self, number: int) -> None:
        try:
            logger.warning("%s Ctrl-C again stops at once.", self._notice)
        finally:  # the terminal may be gone
            self._signal.set_result(number)
