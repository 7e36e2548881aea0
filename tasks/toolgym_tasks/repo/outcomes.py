"""What a run of the tests showed, and whether that resolves the issue."""

import difflib
import importlib.resources
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace

from toolgym import InputError, Verdict
from toolgym.errors import require_extra
from toolgym_tasks.repo.issue import COLOUR, Issue

LogParser = Callable[[str], Mapping[str, str]]
Place = tuple[str, int]  # a function's file and first line

START, END, EXIT = ">>>>> Start Test Output", ">>>>> End Test Output", ">>>>> Test Exit Code"  # SWE-bench's
_CANARY = "::test_nothing_passes_by_itself"
_FROM_BEST = ("PASSED", "XFAIL", "SKIPPED", "ERROR", "FAILED")
_PASSING, _FAILING = frozenset(_FROM_BEST[:2]), frozenset(_FROM_BEST[3:])
_STATUS = "|".join(_FROM_BEST)
_PYTEST_LINE = re.compile(
    rf"^(?:({_STATUS}) (\S.*?)(?: - .*)?|(\S+::\S.*?) ({_STATUS})\b.*)\r?$", re.MULTILINE
)
_TIMING = re.compile(r"\s*[\[(]\s*[\d.]+\s*m?s\s*[\])]\s*$|\s+in\s+[\d.]+\s+m?sec\b", re.IGNORECASE)
_READ_AS_PYTEST = re.compile(
    r"|parse_log_(pytest\w*|astropy|astroid|flask|marshmallow|matplotlib|pvlib|pydicom|pylint|pyvista|requests"
    r"|scikit|seaborn|sphinx|sqlfluff|xarray)"
)


@dataclass
class Outcomes:
    """`fault` says why the run proves nothing. A traced run has each test's place, and what it called."""

    statuses: dict[str, str] = field(default_factory=dict)
    fault: str = ""
    log: str = ""
    was_killed: bool = False
    messages: dict[str, str] = field(default_factory=dict)
    called: dict[str, list[Place]] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def add(self, test: str, status: str) -> None:
        """A test's worst status stands, so no later line can make up for a failure."""
        self.statuses[test] = max(status, self.statuses.get(test, status), key=_FROM_BEST.index)

    def having(self, *statuses: str) -> list[str]:
        return [test for test, status in self.statuses.items() if status in statuses]


@dataclass(frozen=True)
class Reporter:
    """The files and variables that load `reporter.py` into pytest, under a name that no file can shadow."""

    only: Iterable[str] = ()
    trace: bool = False
    name: str = field(default_factory=lambda: f"report_{secrets.token_hex(8)}")

    @property
    def files(self) -> dict[str, bytes]:
        only = sorted({test.partition("[")[0] for test in self.only})
        settings = {"only": only, "trace": self.trace}
        plugin = importlib.resources.files(__package__).joinpath("reporter.py").read_bytes()
        return {f"{self.name}.py": plugin, f"{self.name}.json": json.dumps(settings).encode()}

    @property
    def output(self) -> str:
        return f"{self.name}.json.out"

    def exports(self, folder: str) -> str:
        """`folder` is where the files are, as the shell writes it."""
        return (
            f'export PYTEST_PLUGINS={self.name} TOOLGYM_REPORT="{folder}/{self.name}.json" '
            f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{folder}"'
        )


def read_report(report: bytes, log: str) -> Outcomes:
    """The code under test shares the plugin's process, so the report may hold anything."""
    outcomes, canaries = Outcomes(log=log), 0
    for line in report.splitlines():
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(line)
            canaries += record.get("canary") is True
            if (test := record["test"]).endswith(_CANARY):
                if record["status"] == "PASSED":
                    outcomes.fault = "a test that cannot pass has passed, so pytest was tampered with"
                canaries -= 1
                continue
            outcomes.add(test, record["status"])
            outcomes.messages.setdefault(test, str(record.get("message", "")))
            outcomes.called[test] = [(file, number) for file, number in record["called"]]
            outcomes.places[test] = tuple(record["place"])
    if canaries > 0 and not outcomes.having(*_FAILING):
        outcomes.fault = outcomes.fault or "the tests ended early"
    return outcomes


def read_log(log: str, parser: LogParser | None) -> Outcomes:
    """For a runner that the plugin cannot reach. With no parser, it is pytest's log."""
    outcomes = Outcomes(log=log)
    part = COLOUR.sub("", log.partition(START)[2].rpartition(END)[0])
    if parser:
        found = list(parser(part).items())
    else:
        found = [(line[2] or line[3], line[1] or line[4]) for line in _PYTEST_LINE.finditer(part)]
    for test, status in found:
        outcomes.add(test, status if status in _FROM_BEST else "FAILED")
    codes = re.findall(rf"^{EXIT}: (\d+)", log, re.MULTILINE)
    if codes[-1:] != ["0"] and not outcomes.having(*_FAILING):
        outcomes.fault = "the tests did not end well, though their log shows no failure"
    return outcomes


def parser_of(issue: Issue) -> LogParser | None:
    if _READ_AS_PYTEST.fullmatch(issue.log_parser):
        return None
    require_extra("swebench", f"the log parser {issue.log_parser}", ["swebench"])
    from swebench.harness.log_parsers import PARSER_REGISTRY

    if not (parser := PARSER_REGISTRY.get(issue.log_parser)):
        raise InputError(f"swebench has no {issue.log_parser}; give a function of the log as log_parser=")
    about = SimpleNamespace(instance_id=issue.id, repo=issue.repo, version=issue.version)
    return lambda log: parser(log, about)


def judge(issue: Issue, outcomes: Outcomes) -> Verdict:
    if outcomes.fault:
        return Verdict(0.0, outcomes.fault)
    if issue.expected:
        return _against_expected(issue.expected, outcomes)
    status_of, shares, first = _lookup(outcomes), {}, ""
    absent = {"absent"} if issue.only_failures_are_logged and outcomes.statuses else set()
    for name, tests, good in (
        ("fail_to_pass", issue.fail_to_pass, _PASSING | absent),
        ("pass_to_pass", issue.pass_to_pass, _PASSING | absent | {"SKIPPED"}),
    ):
        wrong = [test for test in tests if status_of(test) not in good]
        shares[name] = 1 - len(wrong) / max(len(tests), 1)
        if wrong and not first:
            cause = outcomes.messages.get(wrong[0]) or outcomes.messages.get(wrong[0].partition("::")[0], "")
            cause = cause or _nearest(wrong[0], outcomes)
            first = f"{wrong[0]:.200}: {status_of(wrong[0]).lower()}. {' '.join(cause.split()):.200}".strip()
    return Verdict(float(not first), first or "all tests passed", parts=shares)


def _nearest(test: str, outcomes: Outcomes) -> str:
    """A hint for a test that did not run. pytest escapes a parameter's odd characters, for one."""
    if test in outcomes.statuses:
        return ""
    cases = [own[:300] for own in outcomes.statuses if own.partition("[")[0] == test.partition("[")[0]]
    close = difflib.get_close_matches(test[:300], cases[:1000], n=1)
    return f"The nearest that ran is {close[0]}" if close else "No test of that name ran."


def knows_any(issue: Issue, outcomes: Outcomes) -> bool:
    """Whether the run got as far as one of the issue's tests."""
    status_of = _lookup(outcomes)
    return bool(issue.expected and outcomes.having("PASSED")) or any(
        status_of(own) != "absent" for own in issue.tests
    )


def _lookup(outcomes: Outcomes) -> Callable[[str], str]:
    """A set names a test as its parser read it in a log. Of several with that name, the worst counts."""
    named = defaultdict(list)
    for test, status in outcomes.statuses.items():
        short = re.sub(r"\[/[^/*][^*]*(/[^/*]*\])$", r"[\1", test)
        numbered = test.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
        for name in {
            _TIMING.sub("", test).strip(),
            " ".join(test.split()),
            short,
            numbered,
            test.partition("[")[0],
        }:
            named[name].append(status)

    def status_of(test: str) -> str:
        found = (
            [outcomes.statuses[test]]
            if test in outcomes.statuses
            else named.get(_TIMING.sub("", test).strip())
        )
        if not found and test.count("[") > test.count("]"):
            found = [status for name, status in outcomes.statuses.items() if name.startswith(test)]
        return max(found, key=_FROM_BEST.index) if found else "absent"

    return status_of


def _against_expected(expected: Mapping[str, str], outcomes: Outcomes) -> Verdict:
    """R2E-Gym names a test without its file, and expects the failures too."""
    found = Outcomes()
    for test in outcomes.having("PASSED", *_FAILING):
        if name := ".".join(test.split("::")[1:]).partition(" - ")[0]:
            found.add(name, outcomes.statuses[test])
    for test in (*expected, *found.statuses):
        if (status := found.statuses.get(test, "absent")) != (wanted := expected.get(test, "absent")):
            return Verdict(0.0, f"{test:.200}: {status.lower()}, and should be {wanted.lower()}")
    return Verdict(1.0, "every test has its expected status")
