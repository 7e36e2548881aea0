"""A repository task, and how each public set's rows are read as one."""

import json
import re
import reprlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from toolgym import InputError, Task
from toolgym.data.task import unpacked
from toolgym_tasks.repo.patches import make_patch, paths_in

_SWE_BENCH = """astropy/astropy django/django matplotlib/matplotlib mwaskom/seaborn pallets/flask psf/requests
pydata/xarray pylint-dev/pylint pytest-dev/pytest scikit-learn/scikit-learn sphinx-doc/sphinx sympy/sympy
marshmallow-code/marshmallow pvlib/pvlib-python pydicom/pydicom pylint-dev/astroid pyvista/pyvista
sqlfluff/sqlfluff"""
_SWE_GYM = (
    *(
        "bokeh/bokeh",
        "conan-io/conan",
        "dask/dask",
        "facebookresearch/hydra",
        "getmoto/moto",
        "iterative/dvc",
    ),
    *("modin-project/modin", "pandas-dev/pandas", "project-monai/monai", "pydantic/pydantic", "python/mypy"),
)
_R2E_SECRETS = (
    *("/r2e_tests", "r2e_tests", "run_tests.sh", "expected_test_output.json", "parsed_commit.json"),
    *("modified_files.json", "modified_entities.json", "syn_issue.json", "execution_result.json"),
)
_R2E_TESTS = "[ -e r2e_tests ] || cp -r /r2e_tests .\nbash run_tests.sh"
COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NOT_A_TEST = re.compile(r"\[\d+%?\]")  # pieces of a log, which a set's parser took for tests


@dataclass(frozen=True, kw_only=True)
class Issue:
    """The checkout is `files`, or a folder named by `repo`, or lies in an image.

    Attributes:
        setup_patch: Makes the checkout that the model gets.
        patch: The reference fix. With `is_reversed`, it makes the bug instead.
        test_patch: Applied after the model's changes.
        expected: Every test's status, in place of the two lists.
        secrets: Paths that are deleted from the model's sandbox.
        script: Runs the tests. By default, pytest runs the files in the lists.
        seconds: The tests' time limit.
    """

    id: str
    files: Mapping[str, str] | None = None
    repo: str = ""
    commit: str = ""
    image: str = ""
    setup_patch: str = ""
    patch: str = ""
    is_reversed: bool = False
    test_patch: str = ""
    fail_to_pass: tuple[str, ...] = ()
    pass_to_pass: tuple[str, ...] = ()
    expected: Mapping[str, str] = field(default_factory=dict)
    only_failures_are_logged: bool = False
    secrets: tuple[str, ...] = ()
    script: str = ""
    log_parser: str = ""
    version: str = ""
    seconds: float | None = None

    @property
    def tests(self) -> tuple[str, ...]:
        return *self.fail_to_pass, *self.pass_to_pass


def files_of(tests: tuple[str, ...]) -> list[str]:
    """The files of those tests that are named as pytest names them."""
    return sorted({test.partition("::")[0] for test in tests if "::" in test.partition(" ")[0]})


def read_issue(row: Task) -> tuple[str, Issue]:
    """Return the issue's text, and the rest."""
    text = row.text("problem_statement", "question")
    try:
        if "expected_output_json" in row:
            tagged = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", text, re.DOTALL)
            return (tagged[1] if tagged else text).strip(), _of_r2e_gym(row)
        interface = _text(row, "interface")
        needs_it = interface and not interface.startswith("No new interface")
        return f"{text.strip()}\n\n{interface}" if needs_it else text.strip(), _of_lists(row)
    except InputError as error:
        raise InputError(f"{row.origin}: {str(error).removeprefix(row.origin).lstrip(': ')}") from None


def is_relative(path: str) -> bool:
    """Whether it is a plain path that stays inside a checkout."""
    parts = PurePosixPath(path).parts
    return bool(parts) and "/".join(parts) == path and not {"..", ".git"} & set(parts) and path.isprintable()


def _of_lists(row: Task) -> Issue:
    """SWE-bench's layout, which SWE-Gym, SWE-smith and SWE-rebench extend."""
    config, patch = unpacked(row.get("install_config")) or {}, row.get("patch") or ""
    if not isinstance(config, Mapping):
        raise InputError(f"'install_config' must be an object, not {config!r:.60}")
    fail_to_pass, pass_to_pass = _tests(row["FAIL_TO_PASS"]), _tests(row.get("PASS_TO_PASS") or [])
    if not fail_to_pass:
        raise InputError("'FAIL_TO_PASS' is empty, so doing nothing would pass")
    is_smith = "image_name" in row and "test_patch" not in row and not config
    issue = Issue(
        id=_text(row, "instance_id") or row.origin,
        files=_files(row),
        repo=_text(row, "repo"),
        commit="" if is_smith else _text(row, "base_commit"),
        image=_text(row, "image")
        or _text(row, "image_name")
        or _text(row, "docker_image")
        or _published_image(row),
        setup_patch=patch if is_smith else row.get("setup_patch") or "",
        patch=patch,
        is_reversed=is_smith,
        test_patch=row.get("test_patch") or "",
        fail_to_pass=fail_to_pass,
        pass_to_pass=pass_to_pass,
        only_failures_are_logged=row.get("eval_type") == "fail_only",
        secrets=tuple(files_of(fail_to_pass)) if is_smith else (),
        script=_text(row, "eval_script") or _command(row, config),
        log_parser=_text(row, "log_parser") or config.get("log_parser") or "",
        version=_text(row, "version"),
        seconds=float(row.text("seconds")) if row.get("seconds") else None,
    )
    patches = issue.setup_patch, issue.patch, issue.test_patch
    for path in (*(issue.files or ()), *issue.secrets, *(path for own in patches for path in paths_in(own))):
        if not is_relative(path):
            raise InputError(f"the path {path!r:.80} is not inside the checkout")
    if not issue.script and not files_of(fail_to_pass):
        raise InputError("its tests are not named as pytest's are, so it needs 'eval_script' or 'test_cmd'")
    return issue


def _published_image(row: Task) -> str:
    """Older rows of two sets name no image. Theirs are named after their ids."""
    repo, name = _text(row, "repo").lower(), _text(row, "instance_id").lower()
    if repo in _SWE_GYM:
        return f"xingyaoww/sweb.eval.x86_64.{name.replace('__', '_s_')}"
    return f"swebench/sweb.eval.x86_64.{name.replace('__', '_1776_')}" if repo in _SWE_BENCH.split() else ""


def _command(row: Task, config: Mapping[str, Any]) -> str:
    """The first SWE-rebench leaves it to the harness to name the test files."""
    command = row.get("test_cmd") or config.get("test_cmd") or ""
    script = command if isinstance(command, str) else "\n".join(command)
    if script and "python" in config and "language" not in row:
        return f"{script} {shlex.join(files_of(_tests(row['FAIL_TO_PASS']) + _tests(row['PASS_TO_PASS'])))}"
    return script


def _of_r2e_gym(row: Task) -> Issue:
    try:
        expected = {
            COLOUR.sub("", test).partition(" - ")[0]: status
            for test, status in _json(row["expected_output_json"]).items()
        }
        commit = _json(row.get("parsed_commit_content") or {"file_diffs": []})
        diffs = {diff["header"]["file"]["path"]: diff for diff in commit["file_diffs"]}
        before, after = (
            {path: diff[side] for path, diff in diffs.items() if diff[side] and path.endswith(".py")}
            for side in ("old_file_content", "new_file_content")
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"it is not laid out as R2E-Gym's rows are: {error!r:.80}") from None
    if "PASSED" not in expected.values():
        raise InputError("it expects no test to pass")
    image = row.text("docker_image")
    return Issue(
        id=image,
        repo=_text(row, "repo_name"),
        image=image,
        patch=make_patch(before, after),
        expected={test: status for test, status in expected.items() if test},
        secrets=_R2E_SECRETS,
        script=_R2E_TESTS,
    )


def _tests(value: Any) -> tuple[str, ...]:
    tests = unpacked(value)
    if not isinstance(tests, list | tuple) or not all(isinstance(test, str) for test in tests):
        raise InputError(
            f"'FAIL_TO_PASS' and 'PASS_TO_PASS' must be lists of tests, not {reprlib.repr(value)}"
        )
    return tuple(test for test in tests if not _NOT_A_TEST.fullmatch(test))


def _files(row: Task) -> dict[str, str] | None:
    if not (files := unpacked(row.get("files"))):
        return None
    if not isinstance(files, Mapping) or not all(isinstance(text, str | None) for text in files.values()):
        raise InputError(f"'files' must map each path to its text, not {files!r:.60}")
    return {path: text for path, text in files.items() if text is not None}  # Parquet pads with nulls


def _text(row: Task, name: str) -> str:
    return row.text(name) if str(row.get(name) or "").strip() else ""


def _json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value
