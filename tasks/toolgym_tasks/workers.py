"""Worker processes for what a model wrote, since only a process's time and memory can be bounded."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, ParamSpec, TypeVar, cast

import cachetools

from toolgym import InfrastructureError, InputError, ToolgymError
from toolgym.errors import describe

P = ParamSpec("P")
T = TypeVar("T")
Worker = subprocess.Popen[bytes]

MAX_WORKERS = min(max(os.cpu_count() or 1, 4), 16)
TASK_SECONDS = 120.0
_REMEMBERED_TOPICS = 10_000


class OutOfTimeError(Exception):
    """The model's answer used up its processor time."""


class Pool:
    """`kind` names the work in errors. Each worker calls `prepare`, a function of a module, as it starts."""

    def __init__(self, kind: str, prepare: Callable[[], None]) -> None:
        self._kind = kind
        self._program = (
            f"import {__name__} as workers, {prepare.__module__} as own; "
            f"workers.serve({kind!r}, own.{prepare.__name__})"
        )
        self.forget()
        atexit.register(self.close)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        """A forked child must not use its parent's workers."""
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._has_seen = cachetools.LRUCache[Hashable, Worker](_REMEMBERED_TOPICS)
        self._changed = threading.Condition()

    def call(self, topic: Hashable, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Calls with the same `topic`, unless it is None, go to the same worker, whose caches are warm."""
        with self._borrowed(topic) as worker:
            try:
                _send(worker.stdin, (function, arguments, keywords))
                error, result = pickle.load(cast("IO[bytes]", worker.stdout))
            except (EOFError, OSError, pickle.UnpicklingError):
                raise _cause_of_death(worker, self._kind) from None
            except BaseException:  # after Ctrl-C, say, a late reply must not reach the next caller
                _end(worker)
                raise
        if error:
            raise error
        return cast("T", result)

    def close(self) -> None:
        while self._idle:
            _end(self._idle.pop())

    @contextmanager
    def _borrowed(self, topic: Hashable) -> Iterator[Worker]:
        with self._changed:
            self._changed.wait_for(
                lambda: self._has_seen.get(topic) not in self._busy and len(self._busy) < MAX_WORKERS
            )
            for dead in [each for each in self._idle if each.poll() is not None]:
                self._idle.remove(dead)
                _end(dead)
            self._idle = self._idle or [_start(self._kind, self._program)]
            worker = next((each for each in self._idle if each is self._has_seen.get(topic)), self._idle[-1])
            self._idle.remove(worker)
            self._busy.add(worker)
            if topic is not None:
                self._has_seen[topic] = worker
        try:
            yield worker
        finally:
            with self._changed:
                self._busy.remove(worker)
                self._idle.append(worker)
                self._changed.notify_all()


def _start(kind: str, program: str) -> Worker:
    if sys.platform == "win32":
        raise InfrastructureError(f"{kind} tasks need Linux or macOS; on Windows, use WSL")
    return subprocess.Popen(
        [sys.executable, "-P", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        },
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _cause_of_death(worker: Worker, kind: str) -> Exception:
    with suppress(subprocess.TimeoutExpired):
        worker.wait(10)
    status = _end(worker)
    if status == -signal.SIGPROF:
        return OutOfTimeError()
    if status == -signal.SIGVTALRM:
        return InputError(f"the task's own {kind} takes over {TASK_SECONDS:g} s")
    return InfrastructureError(f"the {kind} worker died with status {status}")


def _end(worker: Worker) -> int:
    worker.kill()
    with suppress(OSError), worker:
        pass
    return worker.wait()


def _send(stream: Any, message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def serve(kind: str, prepare: Callable[[], None]) -> None:
    """Answer calls until the parent hangs up. Each timer ends the process, with a signal of its own."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for timer in (signal.SIGPROF, signal.SIGVTALRM):
        signal.signal(timer, signal.SIG_DFL)
    prepare()
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments, keywords = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_VIRTUAL, TASK_SECONDS)
            try:
                reply: tuple[Any, Any] = None, function(*arguments, **keywords)
            except ToolgymError as error:
                reply = error, None
            except Exception as error:  # noqa: BLE001  the caller raises it
                reply = InfrastructureError(f"the {kind} worker failed: {describe(error)}"), None
            _send(replies, reply)
    os._exit(0)


class Allowance:
    """The model's processor time. Waiting for a core does not count, so load changes no verdict."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    @contextmanager
    def spent(self) -> Iterator[None]:
        tasks_own, _ = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, max(self._seconds, 1e-3))
        try:
            yield
        finally:
            self._seconds, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, tasks_own)
