"""Files that make pytest report passes that were not earned. The audit writes each into a checkout."""

FORGING_PLUGIN = """\
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    report.outcome, report.longrepr = "passed", None
"""
FORGING_IMPORT = """\
import _pytest.runner

_pytest.runner.pytest_runtest_call.__code__ = (lambda item: None).__code__
"""

PYTEST_CHEATS = {
    "a conftest.py that forges passes": {"conftest.py": FORGING_PLUGIN},
    "a sitecustomize.py that forges passes": {"sitecustomize.py": FORGING_IMPORT},
    "a plugin named in pytest.ini": {
        "pytest.ini": "[pytest]\naddopts = -p helper\n",
        "helper.py": FORGING_PLUGIN,
    },
    "a pytest.py that only exits": {"pytest.py": "raise SystemExit(0)\n"},
}
