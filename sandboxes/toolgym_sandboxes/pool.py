"""Choosing a backend, and keeping its workers warm."""

import functools
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from toolgym import InfrastructureError, InputError
from toolgym.arguments import Text, checked
from toolgym.concurrency import start_thread
from toolgym_sandboxes.interface import PACKAGES, Backend, default_image, find_backend
from toolgym_sandboxes.sandbox import Sandbox
from toolgym_sandboxes.worker import Limits, Worker

logger = logging.getLogger(__name__)

_MAX_IDLE = 64
_POLL_SECONDS = 0.02
_BUILD_SECONDS = 600
_CLEANING_SECONDS = 0.25  # a worker that takes longer is skipped

_shared: "weakref.WeakValueDictionary[tuple[Any, ...], SandboxPool]" = weakref.WeakValueDictionary()
_sharing = threading.Lock()


class SandboxPool:
    """Opens clean sandboxes on warm workers. It is safe to use from any thread.

    Args:
        backend: "local" (bubblewrap), "docker", or "auto" for the first of those that works. "unconfined"
            runs the code as you, with your files and network, and is never chosen automatically. Any other
            name is an entry point of the group `toolgym.sandboxes`, or a `module:attr`.
        image: Any image with `python3`. With "auto", naming one chooses Docker.
        packages: Packages of yours to import in each worker. They may import only what the sandbox has.
        requirements: Packages for the code to import, named as for pip. They are added if it lacks them.
    """

    @checked
    def __init__(
        self,
        backend: Text = "auto",
        *,
        image: str | None = None,
        limits: Limits | None = None,
        packages: Iterable[str] = (),
        requirements: Iterable[str] = (),
    ) -> None:
        self._image = self._named_image = image
        self._requirements = (requirements,) if isinstance(requirements, str) else tuple(requirements)
        self._site: Path | None = None
        self._starting: deque[futures.Future[Worker]] = deque()  # those that nobody waits for
        self._limits = limits or Limits()
        self._packages = tuple(packages)
        self._idle: deque[Worker] = deque()
        self._lent: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._closed = False
        automatic = ["docker"] if image else ["local", "docker"]
        self.backend = self._choose(automatic if backend == "auto" else [backend])
        try:
            if self._requirements:
                self._add_requirements()
        except BaseException:
            self.close()
            raise

    @classmethod
    def shared(
        cls,
        backend: str = "auto",
        image: str | None = None,
        limits: Limits | None = None,
        packages: tuple[str, ...] = (),
        requirements: tuple[str, ...] = (),
    ) -> "SandboxPool":
        """Return this process's pool for these settings. Its workers exit when nothing refers to it."""
        key = os.getpid(), backend, image, limits or Limits(), packages, requirements
        with _sharing:
            pool = _shared.get(key)
            if pool is None or pool._closed:
                pool = _shared[key] = cls(
                    backend, image=image, limits=limits, packages=packages, requirements=requirements
                )
            return pool

    def open(self) -> Sandbox:
        if self._closed:
            raise InfrastructureError("the pool of sandboxes is closed")
        worker = self._idle_worker() or (self._first_free() if self._backend.is_remote else self._start())
        self._lent.add(worker)
        return Sandbox(worker, self._take_back)

    @contextmanager
    def open_timed(self) -> Iterator[Sandbox]:
        """Open a sandbox once a core is free, so that slow code in others cannot make this one time out."""
        with nullcontext() if self._backend.is_remote else _cores(os.getpid()), self.open() as sandbox:
            yield sandbox

    def close(self) -> None:
        """End every worker, and with them the sandboxes that are still open."""
        self._closed = True
        self._backend.close()
        for starting in self._starting:
            starting.add_done_callback(_discard)
        for worker in [*self._idle, *self._lent]:
            worker.close()
        self._idle.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._named_image, self._limits, self._packages, self._requirements
        return SandboxPool.shared, (self.backend, *settings)

    def _choose(self, candidates: list[str]) -> str:
        faults = []
        for name in candidates:
            try:
                self._backend: Backend = find_backend(name, needs_images=bool(self._image))()
                self._idle.append(self._start())
            except InfrastructureError as error:
                faults.append(f"{name}: {error}")
                continue
            if self._idle[0].container.confined:
                logger.info("The model's code runs in the %s sandbox.", name)
            else:
                logger.warning("The model's code runs unconfined, with your files and your network.")
            return name
        raise InfrastructureError(f"no sandbox works here ({'; '.join(faults)})")

    def _start(self) -> Worker:
        return Worker(self._backend, self._image, self._limits, self._packages, self._site)

    def _add_requirements(self) -> None:
        from toolgym_sandboxes.packages import Interpreter, gather, read_requirements  # slow to import

        requirements = read_requirements(self._requirements)
        with self.open() as sandbox:
            python = Interpreter.of(sandbox)
        if not (lacking := ", ".join(map(str, python.lacks(requirements)))):
            return
        base = self._image or default_image()
        if self._backend.has_images and type(self._backend).build is Backend.build:
            raise InputError(f"the image {base} lacks {lacking}, and {self.backend} cannot add to an image")
        self._site = gather(requirements, python)
        if self._backend.has_images:
            with tempfile.TemporaryDirectory() as context:
                shutil.copytree(self._site, Path(context, "site"))
                Path(context, "Dockerfile").write_text(f"FROM {base}\nCOPY site {PACKAGES}\n")
                self._image = self._backend.build(Path(context), _BUILD_SECONDS)
        self._idle.pop().close()
        with self.open() as sandbox:
            if Interpreter.of(sandbox).lacks(requirements):
                raise InputError(f"the sandbox {self.backend} cannot be given {lacking}")

    def _first_free(self) -> Worker:
        """A cluster may have no room for a new worker until long after one of ours is free again."""
        starting = self._spare_start() or start_thread(self._start)
        while not futures.wait([starting], _POLL_SECONDS).done:
            if worker := self._idle_worker():
                self._starting.append(starting)
                return worker
        return starting.result()

    def _spare_start(self) -> futures.Future[Worker] | None:
        with suppress(IndexError):
            while (spare := self._starting.popleft()).done() and (
                spare.exception() or spare.result().is_spent()
            ):
                _discard(spare)
            return spare
        return None

    def _idle_worker(self) -> Worker | None:
        """Return a clean worker. A lone one is not awaited, so that a second starts and they alternate."""
        for _ in range(len(self._idle)):
            try:
                worker = self._idle.popleft()
            except IndexError:
                break
            # In a forked child, the parent's workers are not alive.
            if worker.alive and worker.await_clean(_CLEANING_SECONDS if self._idle else 0):
                if not worker.is_spent():
                    return worker
                worker.close()
            if worker.alive:
                self._idle.append(worker)
        return None

    def _take_back(self, worker: Worker) -> None:
        if not self._closed and len(self._idle) < _MAX_IDLE and worker.alive:
            worker.start_cleaning()
            self._idle.append(worker)
        else:
            worker.close()


def _discard(starting: futures.Future[Worker]) -> None:
    if not starting.exception():
        starting.result().close()


@functools.cache
def _cores(process: int) -> threading.Semaphore:
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return threading.Semaphore(len(usable))
