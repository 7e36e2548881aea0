"""A task's tests, in the two forms that the grader runs."""

import ast
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolgym import InputError, Task
from toolgym_tasks.python_syntax import parse_python

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_NEWLINE = re.compile(r"\r\n|\r|\n")
# JSON has neither tuples nor keys that are not text, so results are compared as JSON would hold them.
_CALL_HEADER = """\
import math, solution
inf, nan = math.inf, math.nan
def same(got, expected):
    if isinstance(expected, dict) and isinstance(got, dict):
        got, expected = ({{str(key): value for key, value in each.items()}} for each in (got, expected))
        return got.keys() == expected.keys() and all(same(got[key], expected[key]) for key in got)
    if isinstance(expected, (list, tuple)) and isinstance(got, (list, tuple)):
        return len(got) == len(expected) and all(map(same, got, expected))
    if isinstance(expected, float) and isinstance(got, (int, float)):
        return math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-9)
    return got == expected
def is_one_of(got, accepted):
    return any(same(got, each) for each in accepted)
def call(*arguments):
    owner = solution if hasattr(solution, {name!r}) else solution.Solution()
    return getattr(owner, {name!r})(*arguments)
"""


@dataclass(frozen=True)
class Step:
    """Top-level statements of a test module. A check counts towards the score; the rest is set-up."""

    source: str
    is_check: bool


@dataclass(frozen=True)
class Case:
    """A program's standard input, and each output that is right."""

    input: str
    outputs: tuple[str, ...]


Suite = tuple[Step, ...] | tuple[Case, ...]


def read_suite(task: Task) -> Suite:
    tests, entry_point = task["tests"], task.get("entry_point") or None
    if not isinstance(entry_point, str | None) or (entry_point and not entry_point.isidentifier()):
        raise InputError(f"{task.origin}: 'entry_point' must be a Python name, not {entry_point!r:.60}")
    if isinstance(tests, list | tuple) and tests and all(isinstance(each, Mapping) for each in tests):
        return tuple(
            _case(Task(each, f"{task.origin}, test {number}")) for number, each in enumerate(tests, 1)
        )
    if isinstance(tests, list | tuple) and all(isinstance(each, str) for each in tests):
        tests = "\n".join(tests)
    if not isinstance(tests, str):
        raise InputError(f"{task.origin}: 'tests' must be Python source, or a list of input and output")
    try:
        steps = _steps(tests, entry_point)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{task.origin}: 'tests' is not valid Python: {error}") from None
    if not any(step.is_check for step in steps):
        raise InputError(f"{task.origin}: 'tests' checks nothing, so any code would pass")
    return steps


def call_tests(name: str, cases: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> str:
    """Return a test module from (arguments, accepted results), for a function or a method of `Solution`."""
    checks = (
        f"assert is_one_of(call({', '.join(map(repr, arguments))}), {list(accepted)!r})"
        for arguments, accepted in cases
    )
    return _CALL_HEADER.format(name=name) + "\n".join(checks)


def first_checks(suite: Suite, count: int) -> Suite:
    """The suite up to its `count`th check, which is never its last: some test must stay unseen."""
    checks = [place for place, each in enumerate(suite) if not isinstance(each, Step) or each.is_check]
    shown = checks[: min(count, len(checks) - 1)]
    return suite[: shown[-1] + 1] if shown else ()


def _case(case: Task) -> Case:
    given, output = case["input"], case["output"]
    outputs = output if isinstance(output, list) else [output]
    if not outputs or not all(isinstance(each, str | int | float) for each in (given, *outputs)):
        raise InputError(f"{case.origin}: 'input' and 'output' must be text")
    return Case(str(given), tuple(map(str, outputs)))


@functools.lru_cache(maxsize=16_384)
def _steps(source: str, entry_point: str | None) -> tuple[Step, ...]:
    lines = _NEWLINE.split(source := source.removeprefix("\ufeff"))
    body = parse_python(source)
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    steps: list[Step] = []
    end = 0
    for node in body:
        text = "\n".join(lines[end : node.end_lineno])
        is_check = _is_check(node, defined)
        if node.lineno <= end:  # it follows a semicolon
            previous = steps.pop()
            text, is_check = f"{previous.source}\n{text}".rstrip("\n"), is_check or previous.is_check
        steps.append(Step(text, is_check))
        end = node.end_lineno or end
    return (*steps, *(Step(call, True) for call in _calls_left_to_a_runner(body, source, entry_point)))


def _is_check(statement: ast.stmt, defined: set[str]) -> bool:
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        match node:
            case ast.Assert() | ast.Raise():
                return True
            case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name))):
                if name in defined or re.match("assert|raises|main$|exit$", name):
                    return True
            case ast.withitem(ast.Call(ast.Attribute(attr="raises"))):
                return True
    return False


def _calls_left_to_a_runner(body: list[ast.stmt], source: str, entry_point: str | None) -> Iterable[str]:
    """Tests written for pytest or unittest, or HumanEval's `check`, would otherwise pass without running."""
    for node in body:
        if not isinstance(node, ast.FunctionDef) or not re.match("test|check$", node.name):
            continue
        if len(re.findall(rf"(?m)^[^#\n]*\b{node.name}\(", source)) > 1:
            continue
        if len(node.args.args) == len(node.args.defaults):
            yield f"{node.name}()"
        elif len(node.args.args) == 1 and entry_point and node.name == "check":
            yield f"check({entry_point})"
        elif node.name.startswith("test_"):
            raise ValueError(f"{node.name} takes arguments, and nothing calls it")
    has_cases = any(isinstance(node, ast.ClassDef) and "TestCase" in ast.unparse(node.bases) for node in body)  # type: ignore[arg-type]
    if has_cases and not re.search(r"unittest\.main\(", source):
        yield "__import__('unittest').main()"
