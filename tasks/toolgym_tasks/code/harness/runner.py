"""The tests' process. It takes over a sandbox's supervisor, reads its job, and reports each outcome."""

from __future__ import annotations

import functools
import json
import os
import random
import socket
import sys
import types
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from toolgym_sandboxes.guest.frames import HOST_OUT, write_all
from toolgym_sandboxes.guest.job import MAX_DESCRIPTORS
from toolgym_sandboxes.guest.programs import main_namespace

from .files import GivenFiles
from .link import Link
from .tests import Tests, compile_step, load_solution, names_in, new_solution, summary
from .together import run_together

if TYPE_CHECKING:
    from .pytests.session import Session


def main(receive_job: Callable[[], bytes]) -> NoReturn:
    start().serve(receive_job)


def start() -> _Apart:
    """Fork the solution's process, before the tests are in memory."""
    ours, theirs = socket.socketpair()
    if not os.fork():
        ours.close()
        _serve_solution(theirs)
    theirs.close()
    return _Apart(ours, os.dup(HOST_OUT))


def _silence() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)


def _serve_solution(connection: socket.socket) -> NoReturn:
    leave = os._exit
    try:
        _silence()
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, MAX_DESCRIPTORS)
        main_namespace()
        module = new_solution()
        link = Link(connection, lambda: leave(0), guarded=False)
        link.operations.update(
            load=functools.partial(load_solution, module),
            names=functools.partial(names_in, module),
            name=module.__getattribute__,
        )
        link.serve()
    finally:
        leave(0)


class _Apart(Tests):
    """Reaches the solution through a link to its process."""

    def __init__(self, connection: socket.socket, report: int) -> None:
        super().__init__()
        self._report = report
        self._files = GivenFiles()
        self._link = Link(connection, self._solution_lost, guarded=True)

    def serve(self, receive_job: Callable[[], bytes], pytest: Session | None = None) -> NoReturn:
        random.seed(0)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        solution = sys.modules["solution"] = types.ModuleType("solution")
        vars(solution)["__getattr__"] = self.from_solution
        namespace = self.namespace(types.ModuleType("__main__"))
        self._load(["pass"])  # warm up the fork while no job is waiting
        self.job = json.loads(receive_job())
        _silence()
        self.pytest = pytest
        try:
            if self.job["files"]:
                self._files.write(self.job["files"], self.job["one_process"])
            if pytest and (lack := pytest.lacks(self.job["pytest"])):
                self.finish(broken=lack)
        except Exception as error:  # noqa: BLE001  none of the model's code has run, so it is not to blame
            self.finish(unready=summary(error))
        if self.job["one_process"]:
            run_together(self)
        self.run(namespace)

    def tell(self, **message: Any) -> None:
        if is_void := self._files.have_changed():
            message = {"void": "the solution changed one of the task's files", "last": True}
        write_all(self._report, json.dumps(message).encode() + b"\n")
        if is_void:
            os._exit(0)

    def finish(self, **message: Any) -> NoReturn:
        self.tell(**message, last=True)
        os._exit(0)

    def review(self, error: BaseException | None, namespace: dict[str, Any]) -> None:
        if isinstance(error, ModuleNotFoundError) and error is not self._link.last_raised and error.name:
            self.finish(broken=f"the sandbox has no module {error.name}")

    def _load(self, sources: list[str]) -> None:
        self._link.ask("load", *sources)

    def _names(self) -> list[str]:
        return list(self._link.ask("names"))

    def _look_up(self, name: str) -> Any:
        return self._link.ask("name", name)

    def _execute(self, source: str, number: int, namespace: dict[str, Any]) -> None:
        try:
            code = compile_step(source, number)
        except SyntaxError as error:
            self.finish(broken=f"this sandbox's Python cannot read them: {summary(error)}")
        try:
            exec(code, namespace)
        except ModuleNotFoundError as error:
            self.review(error, namespace)
            raise

    def _solution_lost(self) -> NoReturn:
        if not self.job:
            raise RuntimeError("the solution's process ended before it had a solution")
        self.finish(failure="the solution's process ended early", lost=True)
