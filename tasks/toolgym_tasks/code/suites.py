"""A task's tests, in the two forms that the grader runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from toolgym import InputError, Task
from toolgym.data.task import unpacked
from toolgym_tasks.code.steps import Step, split_steps

# JSON has neither tuples nor keys that are not text, so results are compared as JSON would hold them.
_CALL_HEADER = """\
import math, solution
from math import inf, nan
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
class Case:
    """A program's standard input, and each output that is right."""

    input: str
    outputs: tuple[str, ...]


Suite = tuple[Step, ...] | tuple[Case, ...]


def read_suite(task: Task) -> Suite:
    tests, entry_point = unpacked(task["tests"]), task.get("entry_point") or None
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
        steps = split_steps(tests, entry_point)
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
    """The first `count` checks that stand alone, and their set-up. Some check always stays unseen."""
    count = min(count, sum(not isinstance(each, Step) or each.is_check for each in suite) - 1)
    if isinstance(suite[0], Case):
        return suite[:count]
    steps = [each for each in suite if isinstance(each, Step)]
    usable = takewhile(lambda step: step.stands_alone or step.is_definition, steps)
    alone = [step for step in usable if step.stands_alone]
    shown = [place for place, step in enumerate(alone) if step.is_check][:count]
    return tuple(alone[: shown[-1] + 1]) if shown else ()


def _case(case: Task) -> Case:
    given, output = case["input"], case["output"]
    outputs = output if isinstance(output, list) else [output]
    if not outputs or not all(isinstance(each, str | int | float) for each in (given, *outputs)):
        raise InputError(f"{case.origin}: 'input' and 'output' must be text")
    return Case(str(given), tuple(map(str, outputs)))
