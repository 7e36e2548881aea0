"""Which of the model's changes reach the tests."""

import re
import sys
from collections.abc import Callable
from pathlib import PurePosixPath

from toolgym_tasks.repo.issue import Issue, files_of
from toolgym_tasks.repo.patches import paths_in
from toolgym_tasks.repo.project import Changes

_CONFIGURATION = re.compile(
    r"conftest\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|setup\.(cfg|py)|pyproject\.toml|noxfile\.py|\.coveragerc"
    r"|(site|user)customize(\.\w+)?|.*\.(pth|pyc|so|pyd|dist-info|egg-info|egg-link)|__pycache__"
    r"|package\.json|\.mocharc.*|(jest|vitest|karma)\.conf.*|phpunit\.xml.*|\.rspec|r2e_tests|run_tests\.sh"
)
_TEST = re.compile(r"tests|__tests__|test_.*\.py|tests\.py|.*_test\.\w+|.*\.(test|spec)\.[cm]?[jt]sx?")
_MAY_HOLD_TESTS = ("test", "testing", "spec")  # or source, as django/test and numpy/testing do
_RUNNERS = {*sys.stdlib_module_names, "pytest", "_pytest", "py", "pluggy", "iniconfig"}
_IMPORTS_A_RUNNER = re.compile(rb"(?m)^[ \t]*(?:import|from)[ \t]+(?:_?pytest|pluggy|unittest)\b")


def is_test(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return parts[0] in _MAY_HOLD_TESTS or any(
        _TEST.fullmatch(part) or _CONFIGURATION.fullmatch(part) for part in parts
    )


def kept(changes: Changes, issue: Issue, original: Callable[[str], bytes | None]) -> Changes:
    """Leave out changes to tests, to their configuration, and to how they are run."""
    tests = {*files_of(issue.tests), *paths_in(issue.test_patch)}
    folders = {up for path in tests for up in PurePosixPath(path).parents if up.name in _MAY_HOLD_TESTS}
    fixed = set(paths_in(issue.patch)) - tests
    needs_the_runner = re.search("pytest|pluggy|unittest", issue.patch)

    def is_kept(path: str, content: bytes) -> bool:
        pure = PurePosixPath(path)
        if path in tests or any(map(_CONFIGURATION.fullmatch, pure.parts)):
            return False
        if path not in fixed and (is_test(path) or folders.intersection(pure.parents)):
            return False
        top = PurePosixPath(path.removeprefix("src/")).parts[0].removesuffix(".py")
        if top in _RUNNERS and path not in fixed and original(path) is None:
            return False
        imports = 0 if needs_the_runner or pure.suffix != ".py" else len(_IMPORTS_A_RUNNER.findall(content))
        return not imports or imports <= len(_IMPORTS_A_RUNNER.findall(original(path) or b""))

    return {path: file for path, file in changes.items() if is_kept(path, file[1] if file else b"")}
