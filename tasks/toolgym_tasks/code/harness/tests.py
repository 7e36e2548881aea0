"""Runs a test module step by step, wherever the solution is."""

from __future__ import annotations
import __future__

import builtins
import importlib
import importlib.util
import os
import re
import signal
import sys
import traceback
import types
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from .pytests.session import Session

globals()["__builtins__"] = dict(vars(builtins))  # a solution in this process may patch the real ones

TEST_FILE = "<test>"
SOLUTION_FILE = "solution.py"
MAX_TESTS = 10_000  # that pytest may collect
_MAX_REASON = 300
_ABBREVIATIONS = {"np": "numpy", "pd": "pandas"}


class Tests:
    """A subclass says how to reach the solution, and where reports go."""

    def __init__(self) -> None:
        self.job: dict[str, Any] = {}
        self.pytest: Session | None = None
        self._used_solution = False

    def run(self, namespace: dict[str, Any]) -> NoReturn:
        namespace["__file__"] = f"{os.getcwd()}/test_solution.py"  # noqa: PTH109
        if self.pytest:
            self.pytest.adopt(namespace)
        self.start_clock()
        try:
            self._load(self.job["sources"])
            if self.job["entry_point"]:
                namespace[self.job["entry_point"]] = self.from_solution(self.job["entry_point"])
        except Exception as error:  # noqa: BLE001
            self.finish(failure=f"loading the solution raised {summary(error)}")
        for number, (source, is_check) in enumerate(self.job["steps"]):
            self.start_clock()
            self.record(self._attempt(source, number, namespace), is_check and not self.pytest)
        if self.pytest:
            self.pytest.run(self, namespace)
        self.finish(used_solution=self._used_solution)

    def record(self, failure: str | None, is_check: bool) -> None:
        if failure and not (is_check and self.job["keep_going"]):
            self.finish(failure=failure)
        if is_check and self.job["keep_going"]:
            self.tell(**({"failure": failure} if failure else {"passed": True}))

    def review(self, error: BaseException | None, namespace: dict[str, Any]) -> None:
        """After a step or a test, end the run if it shows a broken row or a cheating solution."""
        raise NotImplementedError

    def describe(self, error: BaseException) -> str:
        return f"{self._failed_line(error)} raised {summary(error)}"

    def start_clock(self) -> None:
        if seconds := self.job["step_seconds"]:
            signal.signal(signal.SIGALRM, lambda *_: self.finish(failure=f"over {seconds:g} s"))
            signal.setitimer(signal.ITIMER_REAL, seconds)

    def tell(self, **message: Any) -> None:
        raise NotImplementedError

    def finish(self, **message: Any) -> NoReturn:
        raise NotImplementedError

    def namespace(self, module: types.ModuleType) -> dict[str, Any]:
        """Look a name up in the tests, then among the built-ins, then in the solution."""
        find = self._missing_name

        class Names(dict):  # type: ignore[type-arg]
            def __missing__(self, name: str) -> Any:
                return find(name)

        sys.modules["__main__"] = module
        vars(module)["__builtins__"] = Names(vars(builtins))
        return vars(module)

    def from_solution(self, name: str) -> Any:
        if name == "__all__":  # `from solution import *` must not replace built-ins, or the tests' own names
            taken = {*vars(builtins), *vars(sys.modules["__main__"])}
            return [key for key in self._names() if key not in taken and not key.startswith("_")]
        if name.startswith("__"):
            raise AttributeError(name)
        self._used_solution = True
        return self._look_up(name)

    def module_for(self, name: str) -> types.ModuleType | None:
        """Tests may count on the solution's `import math`. They get the real module."""
        module = _ABBREVIATIONS.get(name, name)
        source = "\n".join(source for source, _ in self.job["steps"])
        attributes = re.findall(rf"(?<![\w.]){name}\.([A-Za-z_]\w*)", source)
        if attributes and importlib.util.find_spec(module):
            real = importlib.import_module(module)
            if any(hasattr(real, attribute) for attribute in attributes):
                return real
        return None

    def _load(self, sources: list[str]) -> None:
        raise NotImplementedError

    def _names(self) -> list[str]:
        raise NotImplementedError

    def _look_up(self, name: str) -> Any:
        raise NotImplementedError

    def _execute(self, source: str, number: int, namespace: dict[str, Any]) -> None:
        raise NotImplementedError

    def _attempt(self, source: str, number: int, namespace: dict[str, Any]) -> str | None:
        try:
            self._execute(source, number, namespace)
        except SystemExit as request:  # the tests' own, as from unittest.main(); the solution's never arrives
            return f"the tests exited with status {request.code!r}" if request.code else None
        except BaseException as error:  # noqa: BLE001
            return self.describe(error)
        return None

    def _failed_line(self, error: BaseException) -> str:
        line = "a test"
        for frame, line_number in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename.startswith(TEST_FILE):
                source = self.job["steps"][int(frame.f_code.co_filename[len(TEST_FILE) :])][0]
                line = source.split("\n")[line_number - 1].strip()
        return f"`{line[:_MAX_REASON]}`"

    def _missing_name(self, name: str) -> Any:
        try:
            return self.module_for(name) or self.from_solution(name)
        except AttributeError:
            raise KeyError(name) from None


def compile_step(source: Any, number: int) -> types.CodeType:
    code: types.CodeType = compile(
        source, f"{TEST_FILE}{number}", "exec", __future__.annotations.compiler_flag, True
    )
    return code


def new_solution() -> types.ModuleType:
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module).update(__file__=SOLUTION_FILE, __builtins__=vars(builtins))
    return module


def load_solution(module: types.ModuleType, *sources: str) -> None:
    for source in sources:
        exec(compile(source, SOLUTION_FILE, "exec", dont_inherit=True), vars(module))


def names_in(module: types.ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if not isinstance(value, types.ModuleType)]


def is_failed_check(error: BaseException | None) -> bool:
    """`pytest.raises` and `pytest.fail` have an exception of their own."""
    kinds = (kind.__name__ for kind in type(error).__mro__)
    return isinstance(error, AssertionError) or "OutcomeException" in kinds


def summary(error: BaseException) -> str:
    return f"{type(error).__name__[:80]}: {str(error)[:_MAX_REASON]}".rstrip(": ")
