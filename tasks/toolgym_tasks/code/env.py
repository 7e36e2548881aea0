"""The env of every coding task."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from toolgym import ChatEnv, InputError, Task, Verdict
from toolgym.arguments import Flag, Natural, Seconds, checked
from toolgym.chat.markup import fenced, last_fence
from toolgym.chat.messages import Message
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym_sandboxes import Limits
from toolgym_tasks.code.contests import read_contest
from toolgym_tasks.code.generated import LEVELS, make_problem
from toolgym_tasks.code.grading import (
    HARNESS,
    Case,
    Grader,
    Suite,
    first_checks,
    read_suite,
    run_program,
)
from toolgym_tasks.code.isolation import is_plain, need_for_one_process
from toolgym_tasks.code.rules import rules_of
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.sandboxing import Sandboxes, show_result

INSTRUCTION = "Give your code in a ```python block."
TIMEOUT = 10.0
CONTEST_TIMEOUT = 120.0  # in all, where each test has a limit of its own
_MAX_SAMPLE_CHARACTERS = 2000
_PYTHON = re.compile(r"(?:python|py)[\d.]*", re.IGNORECASE)
_trials: dict[bytes, str | None] = {}  # what `_need_for_one_process` found, shared by this process's envs


class _Unstated(float):
    """A default that a row's own rules may replace, unlike the same number when the user gives it."""


def extract_code(response: str) -> str | None:
    return last_fence(response, _PYTHON)


def _fenced_solution(task: Task) -> str:
    return fenced(task.text("solution"))


class CodeEnv(ChatEnv):
    """Programming problems in four levels, or your own rows of `question` and `tests`, run in a sandbox.

    Args:
        level: 1 to 4, for generated problems. By default, all levels.
        partial_credit: The reward is the fraction of tests that pass, instead of all or nothing.
        interactive: Show the first tests, and give the model a tool that runs its code on them.
        sample_tests: How many tests are shown then. At least one always stays unseen.
        timeout: Seconds for all of one solution's tests together. By default 10, or a contest's own limit.
        tolerance: How far a printed decimal may be from the expected one.
        processes: Run Python tests in the solution's own process (1) or apart from it (2). By default, the
            tests and the row's `solution` decide.
        sandbox: "auto", "local", "docker", "unconfined", or the name of a backend of your own.
        image: The Docker image.
        limits: Any of `memory_mb`, `processes`, `disk_mb` and `output_mb`.
        packages: Python packages that the code and the tests may import, named as for pip.
    """

    @checked
    def __init__(
        self,
        data: Data | None = None,
        *,
        level: int | None = None,
        partial_credit: Flag = False,
        interactive: Flag = False,
        sample_tests: Natural = 2,
        timeout: Seconds = _Unstated(TIMEOUT),  # noqa: B008  a number
        tolerance: float = 0.0,
        processes: Literal[1, 2] | None = None,
        sandbox: str = "auto",
        image: str | None = None,
        limits: Limits | Mapping[str, int] | None = None,
        packages: Iterable[str] = (),
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        data = generated_unless(data, level, LEVELS, make_problem)
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise InputError(f"tolerance must be from 0 to 1, not {tolerance!r}")
        self._timeout, self._tolerance = None if isinstance(timeout, _Unstated) else timeout, tolerance
        self._partial_credit = partial_credit
        self._processes = processes
        self._shown = sample_tests if interactive else 0
        self._instruction = instruction
        self._suite: Suite = ()
        tools = [*[self.run] * interactive, *kwargs.pop("tools", ())]
        defaults: dict[str, Any] = {"verifier": self._verify, "solution": _fenced_solution}
        super().__init__(data, tools=tools, **defaults | kwargs)
        self._sandboxes = Sandboxes(sandbox, image, limits, packages, (HARNESS,))

    @property
    def sandbox(self) -> str:
        """The backend in use."""
        return self._sandboxes.backend

    @classmethod
    def read_row(cls, row: Task) -> Row:
        row = Task(read_contest(row) or row, row.origin)
        read_suite(row)
        rules_of(row)
        return {**row, "question": row.text("question", "problem", "prompt")}

    def begin(self, task: Task) -> str | list[Message]:
        self._suite = read_suite(task)
        samples = _describe(first_checks(self._suite, self._shown))
        parts = [task["question"].strip(), samples, self._instruction]
        return own_prompt(task) or "\n\n".join(filter(None, parts))

    def run(self, code: str, stdin: str = "") -> str:
        """Run a Python program and see its output, and how it does on the sample tests."""
        pool, grader = self._sandboxes.pool, dataclasses.replace(self._grader(), partial_credit=False)
        timeout = grader.rules.seconds_per_test or grader.timeout
        samples = first_checks(self._suite, self._shown)
        report = []
        if samples:
            verdict = self._grade(grader, code, samples)
            report.append(
                "The sample tests pass." if verdict.score else f"A sample test fails: {verdict.reason}"
            )
            if isinstance(samples[0], Case) and not stdin:
                stdin = samples[0].input
        with pool.open_timed() as sandbox:
            report.append(show_result(run_program(sandbox, self._sources(code), stdin, timeout), timeout))
        return "\n".join(report)

    def close(self) -> None:
        super().close()
        self._sandboxes.release()

    def _verify(self, response: str, task: Task) -> Verdict:
        if (code := extract_code(response)) is None:
            return Verdict(0.0, "no Python code block")
        grader = self._grader()
        verdict = self._grade(grader, code, self._suite)
        if isinstance(self._suite[0], Case):
            return verdict
        reason = verdict.reason + " (in one process)" * grader.one_process
        return Verdict(verdict.score, reason, parts={"one_process": float(grader.one_process)})

    def _audit_note(self) -> str | None:
        if isinstance(self._suite[0], Case):
            return None
        if need := self._need_for_one_process():
            return f"The tests run in the solution's own process, which is easier to cheat, since {need}"
        return "The tests run apart from the solution, in two processes"

    def _grade(self, grader: Grader, code: str, suite: Suite) -> Verdict:
        entry_point = self.task.get("entry_point") or None
        return grader.grade(self._sandboxes.pool, self._sources(code), suite, entry_point)

    def _grader(self, one_process: bool | None = None) -> Grader:
        """The env's own `timeout` and `tolerance` take the place of those in the row's rules."""
        rules = rules_of(self.task)
        seconds = None if self._timeout else rules.seconds_per_test
        rules = dataclasses.replace(
            rules, seconds_per_test=seconds, tolerance=self._tolerance or rules.tolerance
        )
        if one_process is None:
            one_process = self._need_for_one_process() is not None
        timeout = self._timeout or (CONTEST_TIMEOUT if seconds else TIMEOUT)
        return Grader(timeout, rules, self._partial_credit, one_process)

    def _need_for_one_process(self) -> str | None:
        """Say why the tests must share the solution's process. The response has no say in it."""
        if isinstance(self._suite[0], Case) or self._processes == 2:
            return None
        if self._processes == 1:
            return "processes=1"
        if self.task.get("grader") not in (None, "", "plain"):  # a contest's tests are plain, and may be huge
            return None
        steps, solution = self._suite, self.task.get("solution")
        guess = (need := need_for_one_process(steps)) and f"they {need}"
        if not isinstance(solution, str) or not solution or is_plain(steps):
            return guess
        key = hashlib.sha256(
            repr((steps, self._sources(solution), self._sandboxes.settings)).encode()
        ).digest()
        if key not in _trials:
            _trials[key] = self._trial(solution, guess)
        return _trials[key]

    def _trial(self, solution: str, guess: str | None) -> str | None:
        """Use the first way in which the row's solution passes. If it passes in neither, keep the guess."""
        for need in (None, guess or "the row's solution fails in two"):
            if self._grade(self._grader(one_process=bool(need)), solution, self._suite).score == 1:
                return need
        return guess

    def _sources(self, code: str) -> list[str]:
        """Return what runs as the solution: the rules' prelude, the row's, and then the model's code."""
        return [rules_of(self.task).prelude, self.task.get("prelude") or "", code]


def _describe(samples: Suite) -> str:
    cases = [
        f"Input:\n{test.input.rstrip()}\nOutput:\n{test.outputs[0].rstrip()}"
        for test in samples
        if isinstance(test, Case)
    ]
    steps = "\n".join(
        test.source.strip("\n") for test in samples if not isinstance(test, Case) and test.is_check
    )
    text = "\n\n".join(cases) or steps
    if len(text) > _MAX_SAMPLE_CHARACTERS:
        text = text[:_MAX_SAMPLE_CHARACTERS] + "…"
    return f"Sample tests:\n{fenced(text) if steps else text}" if text else ""
