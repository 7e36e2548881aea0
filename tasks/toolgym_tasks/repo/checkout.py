"""A project's files in a sandbox: where the model works, and where its changes are tested."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable

from toolgym_sandboxes import Result
from toolgym_tasks.repo.issue import Issue, files_of
from toolgym_tasks.repo.outcomes import Outcomes
from toolgym_tasks.repo.project import Changes

MAX_CHANGED_FILES = 1000
MAX_FILE_BYTES = 4 * 2**20
FIRST_COMMIT = "git config user.name toolgym && git config user.email '' && git commit -qnm Start"
KILLED = 128 + 9, 128 + 15


class UnreadableError(Exception):
    """The model left its checkout in a state from which no changes can be taken."""


class Checkout(ABC):
    """A relative path starts at the project's root. `scratch` is a folder outside it that can be written."""

    scratch = "/var/tmp"

    @abstractmethod
    def set_up_for_the_model(self) -> None:
        """Leave the files as the issue found them, with no history and none of its `secrets`."""

    @abstractmethod
    def run(self, command: str, timeout: float) -> Result: ...

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def write(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def apply(self, patch: str, reverse: bool = False) -> None: ...

    @abstractmethod
    def original(self, path: str) -> bytes | None:
        """A file as it was at the start. Ask before anything is changed."""

    @abstractmethod
    def changes(self) -> Changes:
        """What differs from the start. A file over `MAX_FILE_BYTES` counts as unchanged."""

    @abstractmethod
    def test(self, changes: Changes, timeout: float) -> Outcomes:
        """Apply the changes and then the issue's test patch, and run the tests."""

    @abstractmethod
    def close(self) -> None: ...


def pytest_command(issue: Issue, options: Iterable[str] = ()) -> str:
    """A file that is missing must not keep the others from running."""
    files = shlex.join(f"./{path}" for path in files_of(issue.tests))
    present = f'set --; for file in {files}; do [ -e "$file" ] && set -- "$@" "$file"; done; ' * bool(files)
    options = shlex.join(["-rA", "--tb=line", "--continue-on-collection-errors", "--maxfail=0", *options])
    return f'{present}"$(command -v python || echo python3)" -m pytest {options} "$@"'


def ended(outcomes: Outcomes, result: Result, timeout: float) -> Outcomes:
    if result.limit:
        outcomes.fault = f"the tests took over {timeout:g} s" if result.limit == "time" else "too much output"
    outcomes.was_killed = not result.limit and result.exit_code in KILLED
    return outcomes
