"""The pytest plugin: `pytest --toolgym-env ID`."""

import sys
from collections.abc import Iterator
from typing import Any

import pytest

from toolgym.checks.running import COVERAGE_MARK, checks_of
from toolgym.checks.subject import Subject
from toolgym.errors import InputError


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("toolgym").addoption(
        "--toolgym-env",
        action="append",
        default=[],
        metavar="ID",
        help="Also check and audit this task: an id, or module:id. It may be repeated.",
    )


def pytest_collection(session: pytest.Session) -> None:
    for id in session.config.getoption("toolgym_env"):
        sys.path.append(str(session.config.invocation_params.dir))  # as for every command
        try:
            with Subject(id).env():
                pass
        except InputError as error:
            raise pytest.UsageError(f"--toolgym-env: {error}") from error


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """A passing test's output is hidden, and a clean audit means little without its coverage."""
    for report in terminalreporter.getreports("passed"):
        for line in report.capstdout.splitlines():
            if line.startswith(COVERAGE_MARK):
                terminalreporter.write_line(line)


class _TaskTests(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        for name, test in checks_of(Subject(self.name)).items():
            yield pytest.Function.from_parent(self, name=name, callobj=test)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session) and (ids := collector.config.getoption("toolgym_env")):
        report.result += [_TaskTests.from_parent(collector, name=id, nodeid=id) for id in dict.fromkeys(ids)]
    return report
