"""Runs the tests and the solution in one child process, for tests that two processes cannot serve.

The child cannot write to the host. It proves each pass to its parent with a random token that is good once,
so exiting early, or copying a report, earns nothing.
"""

from __future__ import annotations

import ast
import builtins
import importlib
import os
import random
import traceback
import types
from contextlib import suppress
from os import _exit, write
from typing import Any, Iterator, NoReturn

from toolgym_sandboxes.guest.job import MAX_DESCRIPTORS

from . import comparisons, guards
from .tests import (
    MAX_TESTS,
    SOLUTION_FILE,
    Tests,
    compile_step,
    load_solution,
    names_in,
    new_solution,
    summary,
)

globals()["__builtins__"] = dict(vars(builtins))  # the solution may patch the real ones

_MAX_LINE = 4096
_END, _UNUSED = b"end", b"unused"


def run_together(parent: Tests) -> NoReturn:
    """What is wrong with the tests is found before the fork, since the child's word cannot be trusted."""
    try:
        trees = [ast.parse(source) for source, _ in parent.job["steps"]]
        codes = [compile_step(comparisons.rewritten(tree), number) for number, tree in enumerate(trees)]
        modules = list(_modules_of(trees, parent))
    except SyntaxError as error:
        parent.finish(broken=f"this sandbox's Python cannot read them: {summary(error)}")
    except ModuleNotFoundError as error:
        parent.finish(broken=f"the sandbox has no module {error.name}")
    except ImportError as error:  # as when one of the row's modules imports the solution
        parent.finish(broken=f"in one process, importing their modules raised {summary(error)}")
    final, *tokens = _tokens(1 + (MAX_TESTS if parent.pytest else len(codes)))
    totals = _tokens(MAX_TESTS + 1) if parent.pytest else []  # the nth says that pytest collected n tests
    ours, theirs = os.pipe()
    if not os.fork():
        try:
            os.closerange(3, theirs)
            os.closerange(theirs + 1, MAX_DESCRIPTORS)
            _Together(parent, codes, theirs, tokens, totals, final).start(modules)
        finally:
            _exit(0)
    os.close(theirs)
    _relay(parent, ours, set(tokens), totals, final)


def _tokens(count: int) -> list[bytes]:
    return os.urandom(16 * count).hex(" ", 16).encode().split()


def _modules_of(trees: list[ast.Module], tests: Tests) -> Iterator[types.ModuleType]:
    """Import all that the tests use, before the solution can plant a module of the same name."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    optional = {child for node in nodes if isinstance(node, (ast.Try, ast.If)) for child in ast.walk(node)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    owners = {getattr(node.value, "id", None) for node in nodes if isinstance(node, ast.Attribute)}
    for owner in owners - bound - {None, "solution"}:
        yield from filter(None, [tests.module_for(str(owner))])
    for node in nodes:
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        listed = [alias.name for alias in node.names]
        names, members = (
            (listed, []) if isinstance(node, ast.Import) else ([node.module or "solution"], listed)
        )
        for name in set(names) - {"solution"}:
            with suppress(*[ImportError] * (node in optional)):
                __import__(name, fromlist=members)
                yield importlib.import_module(name)


def _relay(parent: Tests, pipe: int, tokens: set[bytes], totals: list[bytes], final: bytes) -> NoReturn:
    failure = None
    with open(pipe, "rb") as lines:
        while (line := lines.readline(_MAX_LINE)) and line.strip() != _END:
            if line.startswith(final):
                parent.finish(used_solution=_UNUSED not in line)
            if line.strip() in tokens:
                tokens.remove(line.strip())
                parent.tell(passed=True)
            elif totals and line.strip() in totals:
                parent.tell(total=totals.index(line.strip()))
            elif failure is None:
                parent.tell(failure=(failure := line.decode(errors="replace").strip() or "a test failed"))
    parent.finish(failure=failure or "the solution's process ended early", **({} if line else {"lost": True}))


class _Together(Tests):
    def __init__(
        self,
        parent: Tests,
        codes: list[types.CodeType],
        pipe: int,
        tokens: list[bytes],
        totals: list[bytes],
        final: bytes,
    ) -> None:
        super().__init__()
        self.job, self.pytest, self._codes = parent.job, parent.pytest, codes
        self._pipe, self._tokens, self._totals, self._final = pipe, tokens, totals, final
        self._source = "\n".join(source for source, _ in self.job["steps"])
        self._solution = new_solution()
        self._watch = guards.Watch(self._source, self._refuse)

    def start(self, modules: list[types.ModuleType]) -> NoReturn:
        random.seed(0)
        self._used_solution = "solution" in self._source  # an import of it cannot be seen
        namespace = self.namespace(guards.hidden_module("__main__", self._refuse))
        namespace["__builtins__"].update(comparisons.builtins_for(self._source))
        code = self.job["sources"][-1]
        if "getsource" in self._source:  # `inspect` finds it here, as it is in no file
            lines = importlib.import_module("linecache").cache
            lines[SOLUTION_FILE] = len(code), None, code.splitlines(keepends=True), SOLUTION_FILE
        guards.screen(code, self._source, self._refuse)
        guards.install(self._refuse)
        for module in [*modules, *(guards.hide_pytest(self._refuse) if self.job["has_pytest"] else ())]:
            self._watch.add_module(module)
        self.run(namespace)

    def tell(self, **message: Any) -> None:
        if "failure" in message:
            self._final = b""
            self._say(" ".join(message["failure"].split("\n")).encode(errors="replace"))
        else:
            self._say(self._totals[message["total"]] if "total" in message else self._tokens.pop())

    def finish(self, **message: Any) -> NoReturn:
        if "failure" in message:
            self.tell(**message)
        self._say(self._final + _UNUSED * (not message["used_solution"]) if self._final else _END)
        _exit(0)

    def review(self, error: BaseException | None, namespace: dict[str, Any]) -> None:
        self._watch.check()
        self._watch.add_classes(namespace)

    def _say(self, line: bytes) -> None:
        write(self._pipe, line[: _MAX_LINE - 1] + b"\n")

    def _refuse(self, deed: str) -> NoReturn:
        self.finish(failure=f"the solution {deed}")

    def _load(self, sources: list[str]) -> None:
        try:
            load_solution(self._solution, *sources)
        except SystemExit:
            self._refuse("exited")
        self._watch.check()

    def _names(self) -> list[str]:
        return names_in(self._solution)

    def _look_up(self, name: str) -> Any:
        return getattr(self._solution, name)

    def _execute(self, source: str, number: int, namespace: dict[str, Any]) -> None:
        if "*" in source and "solution" in source:
            vars(self._solution)["__all__"] = self.from_solution("__all__")
        try:
            exec(self._codes[number], namespace)
        except SystemExit as request:
            frames = traceback.walk_tb(request.__traceback__)
            if any(frame.f_code.co_filename == SOLUTION_FILE for frame, _ in frames):
                self._refuse("exited")
            raise
        finally:
            self.review(None, namespace)
