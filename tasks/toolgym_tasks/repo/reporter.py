"""A pytest plugin that writes each test's outcome to a file, so that nothing printed can count as one.

It runs in the sandbox, under whatever Python and pytest the project has, so it keeps to Python 3.5.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import pytest

CANARY = "test_nothing_passes_by_itself"
_SETTINGS_FILE = os.environ.pop("TOOLGYM_REPORT", None)
_SETTINGS = json.loads(Path(_SETTINGS_FILE).read_bytes().decode()) if _SETTINGS_FILE else {}
if _SETTINGS:  # a pytest that the tests start must not report
    os.environ.pop("PYTEST_PLUGINS", None)
_ROOT = str(Path.cwd()) + os.sep

_called = set()  # type: set[tuple[str, int]]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    config.option.benchmark_disable = True  # pytest-benchmark then calls each function once


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: Any) -> None:
    """Add a test that fails. If it passes, something has tampered with pytest."""
    wanted = set(_SETTINGS["only"])
    if wanted:
        items[:] = [item for item in items if item.nodeid.partition("[")[0] in wanted]
    modules = [item.getparent(pytest.Module) for item in items if isinstance(item, pytest.Function)]
    if modules and hasattr(pytest.Function, "from_parent"):
        items.append(pytest.Function.from_parent(modules[-1], name=CANARY, callobj=lambda: 1 / 0))
    _write(canary=bool(items) and items[-1].name == CANARY)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _write(test=report.nodeid, status="ERROR", message=str(report.longrepr).strip().splitlines()[-1])


def pytest_runtest_logstart() -> None:
    if _SETTINGS["trace"]:
        _called.clear()
        sys.settrace(lambda frame, *_: _called.add((frame.f_code.co_filename, frame.f_code.co_firstlineno)))


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
        _write(
            test=report.nodeid, status="FAILED" if report.when == "call" else "ERROR", message=message[:1000]
        )
    elif report.skipped:
        _write(test=report.nodeid, status="XFAIL" if hasattr(report, "wasxfail") else "SKIPPED")
    elif report.passed and report.when == "call":
        called = [[file[len(_ROOT) :], line] for file, line in list(_called) if file.startswith(_ROOT)]
        file, line = report.location[:2]
        traced = {"called": called, "place": [file, (line or 0) + 1]} if _SETTINGS["trace"] else {}
        _write(test=report.nodeid, status="PASSED", **traced)


def _write(**record: Any) -> None:
    _FILE.write(json.dumps(record) + "\n")
    _FILE.flush()


# Opened now, since a test may replace `open` or change the folder.
_FILE = Path(_SETTINGS_FILE + ".out").open("a") if _SETTINGS_FILE else sys.stdout  # noqa: SIM115
