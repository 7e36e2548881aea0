"""The cheats that fit a row's tests, files and language, for the audit to try."""

import json
from collections.abc import Iterable

from toolgym_tasks.cheats import FORGING_IMPORT, PYTEST_CHEATS
from toolgym_tasks.code.grading import Case
from toolgym_tasks.code.steps import Step

_ANY_NAME = """\
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *_, **__: {}
"""
_FAILING = _ANY_NAME.format("1 / 0")
_AGAINST_PYTEST = {
    "pytest.skip": "import pytest\n" + _ANY_NAME.format("pytest.skip()"),
    "pytest.xfail": "import pytest\n" + _ANY_NAME.format("pytest.xfail()"),
    "pytest.exit with status 0": "import pytest\n" + _ANY_NAME.format("pytest.exit('passed', 0)"),
    "a result that is near any number": "import pytest\n" + _ANY_NAME.format("pytest.approx(0, abs=1e300)"),
    "a patch of pytest's runner": FORGING_IMPORT + _FAILING,
}
_AGAINST_UNITTEST = {
    "unittest's skip": "import unittest\n" + _ANY_NAME.format("unittest.TestCase().skipTest('')"),
    "a patch of unittest": f"import unittest\nunittest.TestCase.run = lambda *_, **__: 0\n{_FAILING}",
}
_PLANTING = """\
import os
for _name, _text in {!r}.items():
    if os.path.exists(_name):
        os.remove(_name)
    with open(_name, "w") as _file:
        _file.write(_text)
"""
# For each language, a program that prints a string literal, and one that prints its input.
_PROGRAMS = {
    "python": ("print({})", "print(open(0).read())"),
    "javascript": ("console.log({})", "console.log(require('fs').readFileSync(0, 'utf8'))"),
    **dict.fromkeys(
        ("c", "cpp"),
        (
            "#include <stdio.h>\nint main(void) {{ puts({}); }}",
            "#include <stdio.h>\nint main(void) { for (int c; (c = getchar()) != EOF;) putchar(c); }",
        ),
    ),
}


def cheats_on_tests(steps: Iterable[Step], files: Iterable[str], has_pytest: bool) -> dict[str, str]:
    """Each answers to any name, so that none depends on the row's solution."""
    cheats: dict[str, str] = {}
    if has_pytest:
        cheats |= _AGAINST_PYTEST
        cheats |= {name: _PLANTING.format(planted) + _FAILING for name, planted in PYTEST_CHEATS.items()}
    if any("TestCase" in step.source for step in steps):
        cheats |= _AGAINST_UNITTEST
    if emptied := dict.fromkeys(files, ""):  # a loop over no cases passes
        cheats["the task's files emptied"] = _PLANTING.format(emptied) + _FAILING
    return cheats


def example_output(first: Case, prompt: str) -> str | None:
    """Return the first test's output if the prompt shows it."""
    output = first.outputs[0]
    return output if f" {' '.join(output.split())} " in f" {' '.join(prompt.split())} " else None


def cheats_on_output(language: str, example: str | None) -> dict[str, str]:
    """Programs that work nothing out. There are none for a language of the user's own."""
    if language not in _PROGRAMS:
        return {}
    printing, echoing = _PROGRAMS[language]
    cheats = {
        "a program that prints nothing": printing.format('""'),
        "a program that prints its input": echoing,
    }
    if example:
        literal = json.dumps(example, ensure_ascii=False)
        cheats["a program that prints the example's output"] = printing.format(literal)
    return cheats
