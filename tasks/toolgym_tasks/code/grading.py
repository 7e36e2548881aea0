"""Running a solution against a suite, each time in a clean sandbox."""

import base64
import json
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import cast

from toolgym import InfrastructureError, InputError, Task, Verdict
from toolgym.data.task import unpacked
from toolgym_sandboxes import Sandbox, SandboxExhaustedError, SandboxPool
from toolgym_sandboxes.sandbox import hand_over
from toolgym_tasks.code.languages import PYTHON, Language
from toolgym_tasks.code.programs import Program, first_error
from toolgym_tasks.code.pytest_files import PytestStep, plan_of, pytest_steps, sample_steps, uses_pytest
from toolgym_tasks.code.renaming import importing_solution
from toolgym_tasks.code.rules import Rules, outputs_match
from toolgym_tasks.code.steps import Step, split_steps
from toolgym_tasks.row_files import Files, optional_field

HARNESS = "toolgym_tasks.code.harness"
PYTEST_HARNESS = f"{HARNESS}.pytests"
MAX_CODE_CHARACTERS = 1_000_000
_MODULE_HINT = "; add it with packages=, or if it is the solution, set the row's 'solution_module'"
_SHOWN = 200
_RUNS_IF_KILLED = 3
_SIGNALLED = 128  # an exit status above this is a signal's
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}  # which are the code's own doing


class _Death(str):
    """A failure in which a process was lost, at no limit of ours."""


@dataclass(frozen=True)
class Case:
    """A program's standard input, and each output that is right."""

    input: str
    outputs: tuple[str, ...]


Suite = tuple[Step, ...] | tuple[Case, ...]


def read_suite(task: Task, conftest: bytes = b"") -> Suite:
    tests, entry_point = unpacked(task["tests"]), task.get("entry_point") or None
    if not isinstance(entry_point, str | None) or (entry_point and not entry_point.isidentifier()):
        raise InputError(f"{task.origin}: 'entry_point' must be a Python name, not {entry_point!r:.60}")
    module = optional_field(task, "solution_module") or "solution"
    if not (isinstance(module, str) and all(part.isidentifier() for part in module.split("."))):
        raise InputError(f"{task.origin}: 'solution_module' must be a module's name, not {module!r:.60}")
    if isinstance(tests, list | tuple) and tests and all(isinstance(test, Mapping) for test in tests):
        if conftest or module != "solution":
            raise InputError(f"{task.origin}: a conftest.py or a 'solution_module' needs Python tests")
        return tuple(
            _case(Task(test, f"{task.origin}, test {number}")) for number, test in enumerate(tests, 1)
        )
    if isinstance(tests, list | tuple) and all(isinstance(test, str) for test in tests):
        tests = "\n".join(tests)
    if not isinstance(tests, str):
        raise InputError(f"{task.origin}: 'tests' must be Python source, or a list of input and output")
    try:
        steps = _read_steps(tests, conftest.decode("utf-8-sig"), module, entry_point)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        fault = "cannot be run" if type(error) is ValueError else "is not valid Python"
        raise InputError(f"{task.origin}: 'tests' {fault}: {error}") from None
    if not any(step.is_check for step in steps):
        raise InputError(f"{task.origin}: 'tests' checks nothing, so any code would pass")
    return steps


def _read_steps(tests: str, conftest: str, module: str, entry_point: str | None) -> tuple[Step, ...]:
    if module != "solution":
        given = tests, conftest
        tests, conftest = (importing_solution(source, module) for source in given)
        if (tests, conftest) == given:
            raise ValueError(f"they never import {module}, which is the row's 'solution_module'")
    if (for_pytest := pytest_steps(tests, conftest)) is not None:
        return for_pytest
    if conftest:
        raise ValueError("there is a conftest.py, and no test function for pytest to run")
    return split_steps(tests, entry_point)


def first_checks(suite: Suite, count: int) -> Suite:
    """Return the sample tests: up to `count` leading checks and their set-up. One check stays hidden."""
    if isinstance(suite[0], PytestStep):
        return sample_steps(suite, count) if count else ()
    count = min(count, sum(not isinstance(test, Step) or test.is_check for test in suite) - 1)
    if isinstance(suite[0], Case):
        return suite[:count]
    steps = [test for test in suite if isinstance(test, Step)]
    usable = takewhile(lambda step: step.stands_alone or step.is_definition, steps)
    alone = [step for step in usable if step.stands_alone]
    shown = [place for place, step in enumerate(alone) if step.is_check][:count]
    return tuple(alone[: shown[-1] + 1]) if shown else ()


def _case(case: Task) -> Case:
    given, output = case["input"], case["output"]
    outputs = output if isinstance(output, list) else [output]
    if not outputs or not all(isinstance(value, str | int | float) for value in (given, *outputs)):
        raise InputError(f"{case.origin}: 'input' and 'output' must be text")
    return Case(str(given), tuple(map(str, outputs)))


@dataclass(frozen=True)
class Grader:
    """`timeout` is for the whole suite. `one_process` runs Python tests in the solution's own process."""

    timeout: float
    rules: Rules
    partial_credit: bool = False
    one_process: bool = False
    language: Language = PYTHON
    files: Files = field(default_factory=dict)

    def grade(
        self, pool: SandboxPool, sources: Sequence[str], suite: Suite, entry_point: str | None
    ) -> Verdict:
        """`sources` run in order as the solution."""
        if len(sources[-1]) > MAX_CODE_CHARACTERS:
            return Verdict(0.0, f"the code is over {MAX_CODE_CHARACTERS} characters")
        # A kill from outside looks like the code's own, but does not come again.
        for _ in range(_RUNS_IF_KILLED):
            with pool.open_timed() as sandbox:
                passed, total, failures = self._run(sandbox, sources, suite, entry_point)
            if not any(isinstance(failure, _Death) for failure in failures):
                break
        if not failures:
            return Verdict(1.0, "all tests passed")
        return Verdict(passed / max(total, passed + 1) if self.partial_credit else 0.0, str(failures[0]))

    def _run(
        self, sandbox: Sandbox, sources: Sequence[str], suite: Suite, entry_point: str | None
    ) -> tuple[int, int, list[str]]:
        """Return how many tests passed, of how many, and why the others failed."""
        try:
            if isinstance(suite[0], Case):
                return self._run_cases(sandbox, sources, cast("Sequence[Case]", suite))
            return self._run_steps(sandbox, sources, suite, entry_point)
        except SandboxExhaustedError as error:
            return 0, 0, [_Death(error)]

    def _run_steps(
        self, sandbox: Sandbox, sources: Sequence[str], steps: tuple[Step, ...], entry_point: str | None
    ) -> tuple[int, int, list[str]]:
        plan = plan_of(steps) if isinstance(steps[0], PytestStep) else None
        job = {
            "sources": list(sources),
            "steps": [(step.source, step.is_check) for step in steps],
            "entry_point": entry_point,
            "keep_going": self.partial_credit,
            "one_process": self.one_process,
            "step_seconds": self.rules.seconds_per_test,
            "files": {name: base64.b64encode(content).decode() for name, content in self.files.items()},
            "pytest": plan,
            "has_pytest": uses_pytest(steps),
        }
        runner = f"{PYTEST_HARNESS}.session" if plan else f"{HARNESS}.runner"
        reports = hand_over(sandbox, runner, json.dumps(job).encode(), self.timeout)
        if "exhausted" in reports[-1]:  # none of the model's code has run yet
            raise InfrastructureError("the grader was killed before it started")
        if cause := reports[-1].get("unready"):
            raise InfrastructureError(f"the grader cannot set up the tests: {cause}")
        if reason := reports[-1].get("void"):
            return 0, 0, [reason]
        if broken := reports[-1].get("broken"):
            raise InputError(f"the task's tests cannot run: {broken}{_MODULE_HINT * ('no module' in broken)}")
        failed = (report for report in reports if "failure" in report)
        failures = [_Death(report["failure"]) if "lost" in report else report["failure"] for report in failed]
        if "last" not in reports[-1]:
            failures.append(self._abnormal_end(reports[-1]["exit_code"], reports[-1]["limit"]))
        elif not failures and not reports[-1]["used_solution"]:
            raise InputError("the task's tests never use the solution, so any code would pass")
        totals = [report["total"] for report in reports if "total" in report]
        passed = sum("passed" in report for report in reports) if totals or not plan else 0
        return passed, max(totals, default=sum(step.is_check for step in steps)), failures

    def _run_cases(
        self, sandbox: Sandbox, sources: Sequence[str], cases: Sequence[Case]
    ) -> tuple[int, int, list[str]]:
        """The expected outputs never enter the sandbox. The timeout starts after compiling."""
        program = Program(sources, self.language, self.files)
        if failed := program.build(sandbox):
            failure = f"compiling failed: {first_error(failed)}"
            was_killed = not failed.limit and (failed.exit_code > _SIGNALLED or "Killed signal" in failure)
            return 0, 0, [_Death(failure) if was_killed else failure]
        deadline = time.monotonic() + self.timeout
        passed, failures = 0, []
        for number, case in enumerate(cases, 1):
            left = max(deadline - time.monotonic(), 1e-3)
            seconds = min(left, self.rules.seconds_per_test or left)
            result = program.run(sandbox, case.input, seconds)
            place = f"test {number}: "
            if result.limit == "time" and seconds < left:
                failures.append(f"{place}over {seconds:g} s")
            elif result.exit_code or result.limit:
                stderr = result.stderr if self.language == PYTHON else result.stderr and first_error(result)
                failures.append(self._abnormal_end(result.exit_code, result.limit, stderr, place))
            elif any(outputs_match(result.stdout, output, self.rules) for output in case.outputs):
                passed += 1
            else:
                failures.append(
                    f"{place}expected {case.outputs[0][:_SHOWN]!r}, got {result.stdout[:_SHOWN]!r}"
                )
            if failures and (not self.partial_credit or result.limit == "time"):
                break
        return passed, len(cases), failures

    def _abnormal_end(self, exit_code: int, limit: str | None, stderr: str = "", place: str = "") -> str:
        if limit:
            return place + (f"over {self.timeout:g} s" if limit == "time" else "too much output")
        last_line = stderr.strip().rpartition("\n")[2][:_SHOWN]
        failure = f"{place}exit status {exit_code}{': ' if last_line else ''}{last_line}"
        is_killed = exit_code > _SIGNALLED and exit_code - _SIGNALLED not in _CRASHES
        return _Death(failure) if is_killed else failure
