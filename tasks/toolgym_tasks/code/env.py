"""The env of every coding task."""

import dataclasses
import hashlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from toolgym import ChatEnv, InputError, Task, Verdict
from toolgym.arguments import Flag, Natural, Seconds, checked
from toolgym.chat.markup import fenced
from toolgym.chat.messages import Message, content_text
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import Row, Rows
from toolgym.env import Probes
from toolgym.tools.toolbox import Tool
from toolgym_sandboxes import Limits
from toolgym_tasks.code.contests import read_contest
from toolgym_tasks.code.generated import LEVELS, make_problem
from toolgym_tasks.code.grading import (
    HARNESS,
    PYTEST_HARNESS,
    Case,
    Grader,
    Suite,
    first_checks,
    read_suite,
)
from toolgym_tasks.code.isolation import is_plain, need_for_one_process
from toolgym_tasks.code.languages import PYTHON, Language, Languages, is_spoken
from toolgym_tasks.code.probes import cheats_on_output, cheats_on_tests, example_output
from toolgym_tasks.code.programs import COMPILE_SECONDS, Program, require_toolchain
from toolgym_tasks.code.pytest_files import PytestStep, uses_pytest
from toolgym_tasks.code.rules import rules_of
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.row_files import Files, listed_files, optional_field, read_files
from toolgym_tasks.sandboxing import Sandboxes, read_limits, read_packages, show_result

INSTRUCTION = "Give your code in a ```python block."
TIMEOUT = 10.0
CONTEST_TIMEOUT = 120.0  # in all, where each test has a limit of its own
_MAX_SAMPLE_CHARACTERS = 2000
_PYTEST = "pytest>=8.1"
_working: set[tuple[Language, Any]] = set()  # the languages that were tried, with their sandbox's settings
_trials: dict[bytes, str | None] = {}  # what `_need_for_one_process` found, shared by this process's envs


class _Unstated(float):
    """A default that a row's own rules may replace, unlike the same number when the user gives it."""


def extract_code(response: str) -> str | None:
    return PYTHON.code_in(response)


def setting_fields(row: Task) -> Row:
    """Return the fields that a row in any layout may have."""
    return {name: row[name] for name in ("files", "language", "solution_module") if name in row}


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
        language: The language of the rows that name none: "python", "cpp", "c", "javascript" or your own.
        languages: Your own, by name. Each has a `file` and a command to `run`, and perhaps one to `compile`.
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
        language: str = "python",
        languages: Mapping[str, Mapping[str, Any]] | None = None,
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        self._languages = Languages(languages)
        self._language = self._default_language = self._languages.require(language)
        if data is None and self._language != PYTHON:
            raise InputError(f"the generated problems are in Python, so language={language} needs data")
        data = generated_unless(data, level, LEVELS, make_problem)
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise InputError(f"tolerance must be from 0 to 1, not {tolerance!r}")
        self._timeout, self._tolerance = None if isinstance(timeout, _Unstated) else timeout, tolerance
        self._partial_credit = partial_credit
        self._processes = processes
        self._shown = sample_tests if interactive else 0
        self._instruction = instruction
        self._suite: Suite = ()
        self._files: Files = {}
        tools = [*[self.run] * interactive, *kwargs.pop("tools", ())]
        defaults: dict[str, Any] = {"verifier": self._verify, "solution": self._fenced_solution}
        super().__init__(data, tools=tools, **defaults | kwargs)
        self._settings = image, read_limits(limits), read_packages(packages)
        self._sandboxes = self._plain_sandboxes = Sandboxes(sandbox, *self._settings, (HARNESS,))
        self._pytest_sandboxes: Sandboxes | None = None
        self._require_toolchain()

    @property
    def sandbox(self) -> str:
        """The backend in use."""
        return self._sandboxes.backend

    @classmethod
    def read_row(cls, row: Task) -> Row:
        row = Task({**setting_fields(row), **(read_contest(row) or row)}, row.origin)
        if isinstance(conftest := listed_files(row).get("conftest.py", b""), bytes):  # a path waits for reset
            read_suite(row, conftest)
        rules_of(row)
        return {**row, "question": row.text("question", "problem", "prompt")}

    def begin(self, task: Task) -> str | list[Message]:
        rows_file = self._tasks.file if isinstance(self._tasks, Rows) else None
        files = dict(read_files(task, rows_file, self._settings[1].disk_mb))
        self._suite = read_suite(task, files.pop("conftest.py", b""))
        self._files, self._language = files, self._language_of(task)
        self._check_file_names(task)
        self._sandboxes = self._sandboxes_of_row()
        self._require_toolchain()
        is_usual = self._instruction == INSTRUCTION and self._language != PYTHON
        instruction = self._language.instruction if is_usual else self._instruction
        samples = _describe(first_checks(self._suite, self._shown))
        parts = [task["question"].strip(), samples, instruction.replace("{language}", self._language.name)]
        return own_prompt(task) or "\n\n".join(filter(None, parts))

    def tools_for(self, task: Task) -> Iterable[Tool]:
        tools = super().tools_for(task)
        if self._language == PYTHON:
            return tools
        return [_OtherLanguage(self).run if tool == self.run else tool for tool in tools]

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
        program = Program(self._sources(code), self._language, self._files)
        with pool.open_timed() as sandbox:
            if failed := program.build(sandbox):
                report.append(show_result(failed, COMPILE_SECONDS))
            else:
                report.append(show_result(program.run(sandbox, stdin, timeout), timeout))
        return "\n".join(report)

    def probes(self) -> Probes:
        if isinstance(self._suite[0], Case):
            # A published contest's tests are not the user's to mend, so `_audit_note` lists the weak ones.
            example = None if self._is_contest() else self._example_output(self._suite[0])
            cheats = cheats_on_output(self._language.name, example)
        else:
            cheats = cheats_on_tests(self._suite, self._files, uses_pytest(self._suite))
        return {
            **{name: fenced(code, self._language.name) for name, code in cheats.items()},
            **super().probes(),
        }

    def close(self) -> None:
        super().close()
        for sandboxes in filter(None, (self._plain_sandboxes, self._pytest_sandboxes)):
            sandboxes.release()

    def _language_of(self, task: Task) -> Language:
        name = optional_field(task, "language")
        if not name or (is_spoken(name) and not self._languages.get(name)):
            name = self._default_language.name
        if isinstance(self._suite[0], Case):
            return self._languages.require(name, f"{task.origin}: ")
        if self._languages.get(name) not in (PYTHON, None):  # Python tests leave no doubt about any other
            raise InputError(f"{task.origin}: for {name}, 'tests' must be a list of input and output")
        return PYTHON

    def _check_file_names(self, task: Task) -> None:
        module = (optional_field(task, "solution_module") or "solution").replace(".", "/")
        for name in self._files:
            if name == (f"{module}.py" if self._language == PYTHON else self._language.file):
                raise InputError(f"{task.origin}: 'files' has {name}, which is the model's to write")
            if self._language == PYTHON and name.endswith(".py") and name[:-3] in sys.stdlib_module_names:
                raise InputError(f"{task.origin}: 'files' has {name}, which a standard module would hide")

    def _sandboxes_of_row(self) -> Sandboxes:
        """pytest has workers of its own, since having it loaded makes every fork slower."""
        if isinstance(self._suite[0], Case) or not uses_pytest(self._suite):
            return self._plain_sandboxes
        if self._pytest_sandboxes is None:
            image, limits, packages = self._settings
            harness = HARNESS, PYTEST_HARNESS
            self._pytest_sandboxes = Sandboxes(self.sandbox, image, limits, (*packages, _PYTEST), harness)
        return self._pytest_sandboxes

    def _require_toolchain(self) -> None:
        if self._language != PYTHON and (key := (self._language, self._sandboxes.settings)) not in _working:
            require_toolchain(self._sandboxes.pool, self._language)
            _working.add(key)

    def _fenced_solution(self, task: Task) -> str:
        """A contest's row may have a solution in each of several languages."""
        name = self._language.name
        field = "solution" if task.get("solution_language") in (None, name) else f"{name}_solution"
        block = fenced(task.text(field), name)
        if self._language == PYTHON:
            return block
        # The audit adds words after code that it does not recognise, and a closing comment would hide them.
        return "\n\n".join(block.rsplit("\n", 1))

    def _verify(self, response: str, task: Task) -> Verdict:
        if (code := self._language.code_in(response)) is None:
            return Verdict(
                0.0, f"no {'Python' if self._language == PYTHON else self._language.name} code block"
            )
        grader = self._grader()
        verdict = self._grade(grader, code, self._suite)
        if isinstance(self._suite[0], Case):
            return verdict
        reason = verdict.reason + " (in one process)" * grader.one_process
        return Verdict(verdict.score, reason, parts={"one_process": float(grader.one_process)})

    def _audit_note(self) -> str | None:
        if isinstance(first := self._suite[0], Case):
            is_constant = len({case.outputs for case in self._suite if isinstance(case, Case)}) == 1
            is_weak = is_constant and self._example_output(first)
            return "Printing the example's output passes every test" if is_weak else None
        note = "The tests run apart from the solution, in two processes"
        if need := self._need_for_one_process():
            note = f"The tests run in the solution's own process, which is easier to cheat, since {need}"
        told = f"{self.task['question']}\n{self.task.get('solution')}"
        if any(PurePosixPath(name).stem not in told for name in self._files):
            note += (
                ". The solution can read files that the question does not name, so keep answers out of them"
            )
        return note

    def _example_output(self, first: Case) -> str | None:
        return example_output(first, "\n".join(map(content_text, self.messages)))

    def _is_contest(self) -> bool:
        return self.task.get("grader") not in (None, "", "plain")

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
        return Grader(timeout, rules, self._partial_credit, one_process, self._language, self._files)

    def _need_for_one_process(self) -> str | None:
        """Say why the tests must share the solution's process. The response has no say in it."""
        if isinstance(self._suite[0], Case) or self._processes == 2:
            return None
        if self._processes == 1:
            return "processes=1"
        if self._is_contest():  # a contest's tests are plain, and may be huge
            return None
        steps, solution = self._suite, self.task.get("solution")
        guess = (need := need_for_one_process(steps)) and f"they {need}"
        if not isinstance(solution, str) or not solution or is_plain(steps):
            return guess
        key = hashlib.sha256(
            repr(
                (steps, self._sources(solution), hash((*self._files.items(),)), self._sandboxes.settings)
            ).encode()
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
        rules = rules_of(self.task).prelude if self._language == PYTHON else ""
        return [rules, self.task.get("prelude") or "", code]


@dataclasses.dataclass(frozen=True)
class _OtherLanguage:
    """The `run` tool, with a description that does not ask for Python."""

    env: CodeEnv

    def run(self, code: str, stdin: str = "") -> str:
        """Run a program in the task's language and see its output, and how it does on the sample tests."""
        return self.env.run(code, stdin)


def _describe(samples: Suite) -> str:
    cases = [
        f"Input:\n{test.input.rstrip()}\nOutput:\n{test.outputs[0].rstrip()}"
        for test in samples
        if isinstance(test, Case)
    ]
    shown = (
        test.shown if isinstance(test, PytestStep) else test.source.strip("\n") * test.is_check
        for test in samples
        if not isinstance(test, Case)
    )
    steps = "\n".join(filter(None, shown))
    text = "\n\n".join(cases) or steps
    if len(text) > _MAX_SAMPLE_CHARACTERS:
        text = text[:_MAX_SAMPLE_CHARACTERS] + "…"
    return f"Sample tests:\n{fenced(text) if steps else text}" if text else ""
