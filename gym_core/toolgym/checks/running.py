"""Running one check, for pytest and for the command line."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

from toolgym.checks.audit.run import audit_subject
from toolgym.checks.subject import HangError, Subject, within
from toolgym.errors import InputError, describe

CHECK_SECONDS = 600.0
COVERAGE_MARK = "toolgym audit: "  # the pytest plugin repeats such lines at the end


def run_check(name: str, subject: Subject, timeout: float = CHECK_SECONDS) -> None:
    """Run a check. Any error becomes a `CheckFailedError` with the command that reproduces it."""
    from toolgym.checks.contract import CHECKS, CheckFailedError, CheckSkippedError

    __tracebackhide__ = True
    try:
        within(timeout, lambda: CHECKS[name](subject))
    except CheckSkippedError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001  it is raised again, with more to say
        is_worded = isinstance(error, CheckFailedError | HangError)
        again = subject.command("check", "--only", name)
        fault = f"{error if is_worded else describe(error, 600)}\nTo reproduce it: {again}"
        raise CheckFailedError(fault) from (error.__cause__ if is_worded else error)


def conformance(id: str, *, skip: Collection[str] = (), **kwargs: Any) -> type:
    """Return a pytest class with a test for each check, and one for the audit: `TestMine = conformance(id)`.

    Args:
        skip: The names of checks, or of the audit's findings, that do not apply to this task.
        **kwargs: The task's arguments.
    """
    return type(
        "Conformance",
        (),
        {name: staticmethod(test) for name, test in checks_of(Subject(id, kwargs), skip).items()},
    )


def checks_of(subject: Subject, skip: Collection[str] = ()) -> dict[str, Callable[[], None]]:
    import pytest

    from toolgym.checks.contract import CHECKS, CheckSkippedError

    if isinstance(skip, str):
        raise InputError(f"skip is a list of names, such as [{skip!r}]")

    def make(name: str) -> Callable[[], None]:
        def test() -> None:
            __tracebackhide__ = True
            if name in skip:
                pytest.skip("it is in skip=")
            if name == "audit":
                report = audit_subject(subject, ignore=set(skip) - CHECKS.keys())
                print(f"{COVERAGE_MARK}{subject.id}, {report.tasks} tasks. {report.coverage}.")
                if report.warning:
                    warnings.warn(report.warning, stacklevel=1)
                if report.findings:
                    pytest.fail(f"{report}\nTo reproduce it: {subject.command('audit')}", pytrace=False)
                return
            try:
                run_check(name, subject)
            except CheckSkippedError as reason:
                pytest.skip(str(reason))

        return test

    return {f"test_{name}": make(name) for name in (*CHECKS, "audit")}
