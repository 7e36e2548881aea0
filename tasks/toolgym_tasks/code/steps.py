"""Splitting a test module into checks, which are scored, and set-up code."""

import ast
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from toolgym_tasks.python_syntax import parse_python

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_RUN_UNITTEST = """\
_run = __import__('unittest').main(exit=False).result
_failed = [f'{test.id()}: {text.strip().splitlines()[-1]}' for test, text in _run.errors + _run.failures]
assert _run.wasSuccessful(), _failed"""
_NEWLINE = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class Step:
    """Top-level statements of a test module. A check counts towards the score; the rest is set-up.

    A step that `stands_alone` can be shown as a sample test, since it holds no other test's data.
    """

    source: str
    is_check: bool
    stands_alone: bool
    is_definition: bool = False


@functools.lru_cache(maxsize=16_384)
def split_steps(source: str, entry_point: str | None) -> tuple[Step, ...]:
    lines = _NEWLINE.split(source := source.removeprefix("\ufeff"))
    body = parse_python(source)
    defined = {node.name for node in body if isinstance(node, _FUNCTIONS)}
    steps: list[Step] = []
    end = 0
    for node in body:
        step = Step(
            "\n".join(lines[end : node.end_lineno]),
            is_check(node, defined),
            _stands_alone(node),
            isinstance(node, _DEFINITIONS),
        )
        if node.lineno <= end:  # it follows a semicolon
            last = steps.pop()
            step = Step(f"{last.source}\n{step.source}".rstrip("\n"), last.is_check or step.is_check, False)
        steps.append(step)
        end = node.end_lineno or end
    return *steps, *_steps_left_to_a_runner(body, entry_point)


def is_check(statement: ast.stmt, defined: set[str]) -> bool:
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        match node:
            case ast.Assert() | ast.Raise() | ast.withitem(ast.Call(ast.Attribute(attr="raises"))):
                return True
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments)):
                inner = [call.func for call in arguments if isinstance(call, ast.Call)]  # asyncio.run(main())
                if name in defined or re.match("assert|raises|main$|exit$", name):
                    return not _ignores_failures(node)
                if name.startswith("run") and any(getattr(called, "id", None) in defined for called in inner):
                    return True
    return False


def _stands_alone(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert | ast.Import | ast.ImportFrom):
        return True
    is_helper = isinstance(statement, _DEFINITIONS) and not re.match(
        "test|check$", statement.name, re.IGNORECASE
    )
    return is_helper and not any(isinstance(node, ast.Assert) for node in ast.walk(statement))


def _ignores_failures(node: ast.AST) -> bool:
    return any(isinstance(child, ast.keyword) and child.arg == "exit" for child in ast.walk(node))


def _steps_left_to_a_runner(body: list[ast.stmt], entry_point: str | None) -> Iterable[Step]:
    """Yield calls of the tests that nothing calls: those for pytest or unittest, and HumanEval's `check`."""
    functions = [node for node in body if isinstance(node, _FUNCTIONS) and re.match("test|check$", node.name)]
    classes = [node for node in body if isinstance(node, ast.ClassDef)]
    if not (functions or classes):
        return
    running = [node for statement in body if statement not in functions for node in ast.walk(statement)]
    used = {node.id for node in running if isinstance(node, ast.Name)}
    for function in functions:
        if function.name in used:
            continue
        if len(function.args.args) == len(function.args.defaults):
            yield Step(f"{ast.unparse(function)}\n{_call_of(function, function.name)}", True, True)
        elif function.name == "check" and len(function.args.args) == 1 and entry_point:
            yield Step(f"check({entry_point})", True, False)
        elif function.name.startswith("test_"):
            raise ValueError(f"{function.name} takes arguments, and nothing calls it")
    cases = [node for node in classes if any("TestCase" in ast.unparse(base) for base in node.bases)]
    for node in classes:
        if node.name.startswith("Test") and node not in cases and node.name not in used:
            yield from _method_steps(node)
    mains = [
        node for node in running if isinstance(node, ast.Call) and ast.unparse(node.func) == "unittest.main"
    ]
    if cases and all(map(_ignores_failures, mains)):
        yield Step(_RUN_UNITTEST, True, False)


def _method_steps(test_class: ast.ClassDef) -> Iterable[Step]:
    methods = {node.name: node for node in test_class.body if isinstance(node, _FUNCTIONS)}
    set_up = "_instance.setup_method()\n" if "setup_method" in methods else ""
    for name, method in methods.items():
        if name.startswith("test"):
            call = _call_of(method, f"_instance.{name}")
            yield Step(f"_instance = {test_class.name}()\n{set_up}{call}", True, False)


def _call_of(function: ast.AST, name: str) -> str:
    return (
        f"__import__('asyncio').run({name}())" if isinstance(function, ast.AsyncFunctionDef) else f"{name}()"
    )
