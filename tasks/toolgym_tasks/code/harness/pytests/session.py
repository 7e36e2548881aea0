"""Runs a pytest file in the tests' process. It is never on disk, where the solution could read it."""

from __future__ import annotations

import asyncio
import builtins
import importlib.util
import inspect
import os
import re
import sys
import types
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, NoReturn

from ..runner import start
from ..tests import MAX_TESTS, Tests, summary

with suppress(ImportError):  # a pool's first worker starts before pytest is added
    import _pytest.runner
    import pytest

globals()["__builtins__"] = dict(vars(builtins))  # a solution in this process may patch the real ones

_MODULE = "test_solution"
# Nothing is read from the working folder, and no file is held open that a child process would lose.
_OPTIONS = f"""
    -c {os.devnull} --rootdir=. --noconftest --basetemp=.pytest -qq -s --assert=plain --tb=native
    --log-file-level=100 -p no:cacheprovider -p no:faulthandler
"""
_MEANINGFUL = re.compile(r"[tT]est|pytestmark$")


def main(receive_job: Callable[[], bytes]) -> NoReturn:
    """pytest starts while no job is waiting, and hands over to the harness where it would look for files."""
    importlib.import_module("pytest")  # if it failed above, this says why
    tests = start()

    class Plugin(Session):
        def pytest_collection(self, session: Any) -> None:
            self.session = session
            tests.serve(receive_job, self)

        @pytest.fixture
        def tmp_path(self, tmp_path_factory: Any) -> Any:
            """pytest's own is named after the test's parameters, which may hold the expected result."""
            return tmp_path_factory.mktemp("test")

    _pytest.runner._update_current_test_var = lambda *_, **__: None  # it would put them in `os.environ`
    status = pytest.main(_OPTIONS.split(), [Plugin()])
    raise RuntimeError(f"pytest did not start ({status!r})")


class Session:
    """A pytest plugin. A test passes only if its body ran, and no part of it raised, skipped or exited."""

    session: Any

    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._ran = False

    def lacks(self, plan: dict[str, list[str]]) -> str | None:
        """Asked before the solution is loaded, which therefore cannot make its row look broken."""
        for name in plan["fixtures"]:
            if name != "request" and not self.session._fixturemanager.getfixturedefs(name, self.session):
                return f"there is no fixture {name}"
        for name in plan["modules"]:
            if not importlib.util.find_spec(name.partition(".")[0]):
                return f"the sandbox has no module {name}"
        return None

    def adopt(self, namespace: dict[str, Any]) -> None:
        namespace["__name__"], sys.modules[_MODULE] = _MODULE, sys.modules["__main__"]
        namespace["_pytest_mark"] = pytest.mark

    def run(self, tests: Tests, namespace: dict[str, Any]) -> None:
        try:
            items = self._collect(tests.job["pytest"]["names"], namespace)
        except BaseException as error:  # noqa: BLE001  pytest's own are not `Exception`s
            tests.finish(failure=f"collecting the tests raised {summary(error)}")
        if not 0 < len(items) <= MAX_TESTS:
            tests.finish(failure=f"pytest found {len(items)} tests to run, and not 1 to {MAX_TESTS}")
        tests.tell(total=len(items))
        for item, following in zip(items, [*items[1:], None]):
            self._errors, self._ran = [], False
            tests.start_clock()
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            except BaseException as error:  # noqa: BLE001  as from `pytest.exit`
                tests.finish(failure=f"{item.name[:200]} ended the run with {summary(error)}")
            tests.review(self._errors[0] if self._errors else None, namespace)
            fault = (
                tests.describe(self._errors[0]) if self._errors else None if self._ran else "it was not run"
            )
            tests.record(fault and f"{item.name[:200]}: {fault}", is_check=True)

    def pytest_runtest_makereport(self, call: Any) -> None:
        self._ran |= call.when == "call"
        if call.excinfo:
            self._errors.append(call.excinfo.value)

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
        """Run a coroutine that no other plugin has taken."""
        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        names = inspect.signature(pyfuncitem.obj).parameters
        asyncio.run(
            pyfuncitem.obj(**{name: item for name, item in pyfuncitem.funcargs.items() if name in names})
        )
        return True

    def _collect(self, own_names: list[str], namespace: dict[str, Any]) -> list[Any]:
        """pytest sees only what the tests define: a solution's own tests, fixtures and hooks do not count."""
        visible = types.ModuleType(_MODULE)
        for name, value in namespace.items():
            is_own = name in own_names or ("*" in own_names and _origin(value).startswith("_pytest"))
            if name == "__file__" or (is_own and (_MEANINGFUL.match(name) or _origin(value) != "solution")):
                setattr(visible, name, value)

        class Module(pytest.Module):
            def _getobj(self) -> types.ModuleType:
                return visible

        module = Module.from_parent(self.session, path=Path(namespace["__file__"]))
        items = self.session.items = _leaves(module)
        self.session.ihook.pytest_collection_modifyitems(
            session=self.session, config=self.session.config, items=items
        )
        return [item for item in items if not any(mark.args[0] for mark in item.iter_markers("left_out"))]


def _leaves(node: Any) -> list[Any]:
    return (
        [node]
        if isinstance(node, pytest.Item)
        else [leaf for child in node.collect() for leaf in _leaves(child)]
    )


def _origin(value: Any) -> str:
    return str((value if isinstance(value, (type, types.FunctionType)) else type(value)).__module__)
