"""The envs of repository tasks."""

import functools
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from toolgym import ChatEnv, InputError, Task, Verdict
from toolgym.arguments import Count, Natural, Seconds, Text, checked
from toolgym.chat.calls import ToolCall, tool_calls
from toolgym.data.load import Data, load_rows
from toolgym.data.sources import SPLITS, Row, Rows
from toolgym.env import Outcome, Probes
from toolgym.errors import BadRowError, require_choice
from toolgym_sandboxes import Limits, SandboxExhaustedError
from toolgym_sandboxes.container import MAX_COMMAND_BYTES
from toolgym_tasks.code.generated import LEVELS
from toolgym_tasks.levels import generated_unless
from toolgym_tasks.repo.checkout import Checkout, UnreadableError
from toolgym_tasks.repo.generated import make_project
from toolgym_tasks.repo.grading import Checkouts, Grader
from toolgym_tasks.repo.issue import Issue, read_issue
from toolgym_tasks.repo.outcomes import LogParser
from toolgym_tasks.repo.patches import lines_of
from toolgym_tasks.repo.planting import planted_rows
from toolgym_tasks.repo.program import Forward, run_program
from toolgym_tasks.repo.project import Project
from toolgym_tasks.repo.reference import CLOSING, cheats, solution_calls
from toolgym_tasks.sandboxing import read_limits, read_packages, show_result

INSTRUCTION = (
    "Fix this in the repository's source, with the tools. Changes to tests and their configuration are left "
    "out. When you have finished, reply without calling a tool."
)
_BUGS = 32
_LIMITS = {"memory_mb": 4096, "disk_mb": 512, "processes": 128, "output_mb": 32}
_LIST = 'if [ -d "$1" ]; then find "$1" -maxdepth 2 -name .git -prune -o -print | sort; else exit 1; fi'
_SEARCH = """echo | grep -qP '' 2>/dev/null && syntax=P || syntax=E
grep -rnI$syntax --exclude-dir=.git --exclude-dir=.venv -e {} -- {} | cut -c-300 | sort -t: -k1,1 -k2,2n"""


class RepoEnv(ChatEnv):
    """An issue and a checkout. The model's changes are tested in a fresh sandbox, less those to tests.

    With no `data` or `repo`, it serves small generated projects.

    Args:
        data: Rows of SWE-bench, SWE-Gym, SWE-smith, R2E-Gym or SWE-rebench, or of your own in that layout.
        repo: A Python project with pytest tests, in which bugs are planted. With `data`, the rows' clone.
        bugs: How many to plant, by default 32. About a quarter are in the test split.
        seed: Chooses the planted bugs.
        level: 1 to 4, for generated projects. By default, all levels.
        timeout: Seconds for one run of the tests.
        command_timeout: Seconds for one of the model's commands.
        sandbox: "auto", "local", "docker", "kubernetes", or the name of a backend of your own.
        image: Takes the place of a row's own. `{instance_id}` stands for the row's id, in lower case.
        limits: Any of `memory_mb`, `processes`, `disk_mb` and `output_mb`.
        packages: What the tests need beyond the project's own requirements, named as for pip.
        log_parser: A function from a log to each test's status, for tests that pytest does not run.
    """

    _has_one_way = False

    @checked
    def __init__(
        self,
        data: Data | None = None,
        *,
        repo: str | os.PathLike[str] | None = None,
        bugs: Count | None = None,
        seed: Natural | None = None,
        level: int | None = None,
        timeout: Seconds | None = None,
        command_timeout: Seconds = 60.0,
        sandbox: Text = "auto",
        image: Text | None = None,
        limits: Limits | Mapping[str, int] | None = None,
        packages: Iterable[str] = (),
        log_parser: LogParser | None = None,
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        folder = None if repo is None else Path(repo).expanduser().resolve()
        if folder and not folder.is_dir():
            raise InputError(f"repo must be a project's folder, and there is no folder {repo}")
        if (bugs or seed is not None) and (data is not None or not folder):
            raise InputError("bugs and seed apply only to repo=, without data")
        if folder and level is not None:
            raise InputError("level applies only to generated projects, not to repo=")
        limits = read_limits(_LIMITS | dict(limits) if isinstance(limits, Mapping) else limits or _LIMITS)
        self._checkouts = Checkouts(folder, sandbox, image, limits, read_packages(packages), log_parser)
        self._grader = Grader(self._checkouts, timeout)
        self._command_timeout, self._instruction = command_timeout, instruction
        self._has_own_rows = data is None
        self._issue, self._fix = Issue(id=""), ""
        self._current: Checkout | None = None
        if folder and data is None:
            data = self._planted(folder, bugs or _BUGS, seed or 0, timeout, kwargs.get("split", "train"))
        tools: list[Any] = [self.run, self.view, self.search, self.edit, *kwargs.pop("tools", ())]
        defaults: dict[str, Any] = {"verifier": self._verify, "solution": self._solve, "max_turns": 50}
        super().__init__(
            generated_unless(data, level, LEVELS, make_project), tools=tools, **defaults | kwargs
        )
        first = next(self.usable_indices(range(self.num_tasks or 1)))
        self._checkouts.require_working(read_issue(self.task_at(first))[1])

    @classmethod
    def read_row(cls, row: Task) -> Row:
        return {**row, "question": read_issue(row)[0]}

    def begin(self, task: Task) -> str:
        self._issue, self._fix = read_issue(task)[1], ""
        return f"{task['question']}\n\n{self._instruction}".strip()

    def end(self) -> None:
        checkout, self._current = self._current, None
        if checkout:
            checkout.close()

    def close(self) -> None:
        super().close()
        self._checkouts.release()

    def probes(self) -> Probes:
        return {**cheats(self._issue), **super().probes()}

    def run(self, command: str) -> str:
        """Run a command in a new shell, from the repository's root. There is no network."""
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            raise ValueError(f"the command holds a NUL character, or is over {MAX_COMMAND_BYTES} bytes")
        return show_result(self._checkout.run(command, self._command_timeout), self._command_timeout)

    def view(self, path: str = ".", start: int = 1, lines: int = 200) -> str:
        """Show a file with line numbers, from the line `start`, or list a folder."""
        if start < 1 or lines < 1:
            raise ValueError("start and lines must be 1 or more")
        listing = self._checkout.run(f"set -- {_as_argument(path)}; {_LIST}", self._command_timeout)
        if not listing.exit_code:
            return listing.stdout.rstrip()
        text = lines_of(self._read(path).decode(errors="replace"))
        shown = [f"{number}\t{line}" for number, line in enumerate(text[start - 1 :][:lines], start)]
        rest = "" if len(shown) == len(text) > 0 else f"[the file has {len(text)} lines]"
        return "\n".join(filter(None, ["".join(shown).rstrip("\r\n"), rest]))

    def search(self, pattern: str, path: str = ".") -> str:
        """Find the lines that match a regular expression, in a file or under a folder."""
        return self.run(_SEARCH.format(shlex.quote(pattern), _as_argument(path)))

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace the one place in a file where `old` stands. With an empty `old`, write the whole file."""
        before, after = old.encode(errors="replace"), new.encode(errors="replace")
        if old:
            content = self._read(path)
            if content.count(b"\r\n") == content.count(b"\n") > 0 and b"\r" not in before + after:
                before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
            if (count := content.count(before)) != 1:
                raise ValueError(f"`old` must stand in the file once, and stands there {count} times")
            after = content.replace(before, after)
        self._checkout.write(path, after)
        return "Edited." if old else "Written."

    def __getstate__(self) -> dict[str, Any]:
        if self._current:
            raise InputError("a repository episode cannot be copied once its sandbox has started")
        return dict(vars(self))

    @property
    def _checkout(self) -> Checkout:
        self._current = self._current or self._checkouts.for_the_model(self._issue)
        return self._current

    def _outcome_of(self, reply: dict[str, Any]) -> Outcome:
        try:
            return super()._outcome_of(reply)
        except InputError as error:  # such as a patch that does not fit
            raise (
                error if isinstance(error, BadRowError) else BadRowError(f"{self._issue.id}: {error}")
            ) from error.__cause__

    def _run_calls(self, calls: list[ToolCall]) -> Outcome:
        self._checkout  # noqa: B018  inside a tool, a row's fault would be shown to the model as its own
        return super()._run_calls(calls)

    def _agent_program(self, command: str) -> Callable[[str, Forward], str]:
        """For `AgentEnv`: a function of the prompt, which runs the command in this episode's checkout."""
        return functools.partial(run_program, self._checkout, command)

    def _read(self, path: str) -> bytes:
        if (content := self._checkout.read(path)) is None:
            raise FileNotFoundError(f"there is no file {path:.200}")
        return content

    def _planted(self, folder: Path, count: int, seed: int, timeout: float | None, split: str) -> Rows:
        require_choice("split", split, SPLITS)
        made = planted_rows(Project.load(folder), self._checkouts.sandboxes, count, seed, timeout)
        if not (file := made / f"{split}.jsonl").stat().st_size:
            raise InputError(f"too few bugs were planted in {folder} to hold any out; raise bugs=")
        return Rows(load_rows(file), f"the bugs planted in {folder.name}", has_splits=True)

    def _verify(self, response: str, task: Task) -> Verdict:
        try:
            changes = self._current.changes() if self._current else {}
        except (UnreadableError, SandboxExhaustedError) as error:
            return Verdict(0.0, str(error))
        self.end()
        if not changes and not self._is_validating:
            return Verdict(0.0, "nothing was changed")
        checks_the_row = not (self._has_own_rows or self._is_validating)
        return self._grader.grade(self._issue, changes, checks_the_row=checks_the_row)

    def _solve(self, task: Task) -> str:
        self._fix = self._fix or solution_calls(self._issue, self._checkouts.project_of(self._issue))
        is_done = all(call in self._call_record for call in tool_calls(self._fix))
        return CLOSING if is_done else self._fix


class SWEBenchEnv(RepoEnv):
    """SWE-bench Verified: 500 issues of twelve Python projects, each tested in its published image."""

    def __init__(self, data: Data = "SWE-bench/SWE-bench_Verified", **kwargs: Any) -> None:
        super().__init__(data, **{"split": "test", **kwargs})


def _as_argument(path: str) -> str:
    if "\0" in path or len(path) > 4096:
        raise ValueError("the path holds a NUL character, or is too long")
    return shlex.quote(f"./{path}" if path.startswith(("-", "!", "(")) else path or ".")
