"""Contest rows: LiveCodeBench's (Jain et al., 2024), CodeContests' (Li et al., 2022), APPS's and verl's."""

import base64
import json
import pickletools
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from toolgym import InputError, Task
from toolgym.data.fields import own_prompt
from toolgym.data.sources import Row
from toolgym.data.task import unpacked
from toolgym.errors import describe

# JSON has neither tuples nor keys that are not text, so results are compared as JSON would hold them.
_CALL_HEADER = """\
import math, solution
from math import inf, nan
def same(got, expected):
    if isinstance(expected, dict) and isinstance(got, dict):
        got, expected = ({{str(key): value for key, value in each.items()}} for each in (got, expected))
        return got.keys() == expected.keys() and all(same(got[key], expected[key]) for key in got)
    if isinstance(expected, (list, tuple)) and isinstance(got, (list, tuple)):
        return len(got) == len(expected) and all(map(same, got, expected))
    if isinstance(expected, float) and isinstance(got, (int, float)):
        return math.isclose(got, expected, rel_tol=1e-6, abs_tol=1e-9)
    return got == expected
def is_one_of(got, accepted):
    return any(same(got, each) for each in accepted)
def call(*arguments):
    is_method = hasattr(getattr(solution, "Solution", None), {name!r})
    return getattr(solution.Solution() if is_method else solution, {name!r})(*arguments)
"""
MAX_TEST_BYTES = 2**29
MAX_DIGITS = 100_000
_LONG_DIGITS = 4000  # a little under what Python converts between text and integers
_LONG_RUN = re.compile(rf"(?<!\d)\d{{{_LONG_DIGITS}}}")
_PYTHON_3 = (3, "PYTHON3")  # in CodeContests' list of languages
_CPP = (2, "CPP")
_TEXT_OPCODES = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "UNICODE"}
_IDLE_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP"}


@dataclass(frozen=True)
class _LongInteger:
    """Written as hexadecimal in a test's source, where Python has no limit on digits."""

    digits: str

    def __str__(self) -> str:
        return self.digits

    def __repr__(self) -> str:
        return hex(int(Decimal(self.digits)))


def read_contest(row: Task) -> Row | None:
    """Return the row with `question`, `tests` and `grader`, or None if it is in no contest's layout."""
    with reading_tests(row):
        if "question_content" in row:
            return _read_livecodebench(row)
        if "public_tests" in row:
            return _read_codecontests(row)
        if "tests" not in row and "input_output" in row:
            return read_apps(row)
        if "tests" not in row and own_prompt(row):
            return {**row, **_read_ground_truth(row["answer"])}
        if isinstance(tests := row.get("tests"), Mapping) or (
            isinstance(tests, str) and re.match(r'\s*\{\s*"', tests)
        ):
            return {**row, **_read_ground_truth(tests)}
    return None


def with_starter(question: str, starter: str) -> str:
    if not starter.strip():
        return f"{question.strip()}\n\nRead from standard input, and write to standard output."
    return f"{question.strip()}\n\nComplete this code:\n```python\n{starter.strip()}\n```"


def _call_tests(name: str, cases: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> str:
    """Return a test module from (arguments, accepted results), for a function or a method of `Solution`."""
    checks = (
        f"assert is_one_of(call({', '.join(map(repr, arguments))}), {list(accepted)!r})"
        for arguments, accepted in cases
    )
    return _CALL_HEADER.format(name=name) + "\n".join(checks)


@contextmanager
def reading_tests(row: Task) -> Iterator[None]:
    """Report a malformed field as an `InputError` that names the row."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, zlib.error) as error:
        raise InputError(f"{row.origin}: its tests cannot be read: {describe(error)}") from error


def read_apps(row: Task) -> Row:
    """TACO's rows have this layout too."""
    question, starter = row.text("question", "description"), row.get("starter_code") or ""
    table = _decoded(row["input_output"])
    name = table.get("fn_name")
    return {
        "question": with_starter(question, (starter.strip() or f"def {name}(...):") if name else ""),
        "tests": _read_table(table, arguments_as_text=False),
        "grader": "apps",
        "solution": next(iter(_decoded(row.get("solutions") or [])), None),
        "solution_language": "python",
        "difficulty": row.get("difficulty"),
    }


def _read_livecodebench(row: Task) -> Row:
    question, starter = row.text("question_content"), row.get("starter_code") or ""
    cases = [*_decoded(row["public_test_cases"]), *_decoded(row.get("private_test_cases") or [])]
    name = unpacked(row.get("metadata") or {}).get("func_name")
    return {"question": with_starter(question, starter if name else ""), **_read_cases(cases, name)}


def _read_codecontests(row: Task) -> Row:
    groups = (row.get(f"{group}_tests") for group in ("public", "private", "generated"))
    tests = [test for group in groups for test in _records(group)]
    if not tests:
        raise ValueError("there are none")
    solutions = _records(row.get("solutions"))
    python, cpp = (
        next((entry["solution"] for entry in solutions if entry["language"] in names), None)
        for names in (_PYTHON_3, _CPP)
    )
    return {
        "question": with_starter(row.text("description"), ""),
        "tests": tests,
        "grader": "codecontests",
        "solution": python,
        "solution_language": "python",
        "cpp_solution": cpp,
        **{name: row[name] for name in ("name", "difficulty", "cf_rating") if name in row},
    }


def _records(field: Any) -> list[Any]:
    """The hub stores a list of records as a record of lists."""
    if isinstance(field := unpacked(field), Mapping):
        return [dict(zip(field, values, strict=True)) for values in zip(*field.values(), strict=True)]
    return list(field or ())


def _read_ground_truth(field: Any) -> Row:
    """Read SkyRL's list of cases, or verl's lists of inputs and outputs."""
    if isinstance(truth := _decoded(field), list):
        return _read_cases(truth, (truth[0].get("metadata") or {}).get("func_name"))
    if any(assertions := list(truth.get("assert_case") or ())):
        return {"tests": assertions}
    return {"tests": _read_table(truth, arguments_as_text=True), "grader": "verl"}


def _read_cases(cases: list[Any], name: str | None) -> Row:
    tests: Any = [_program_test(case["input"], case["output"]) for case in cases]
    if name:
        tests = _call_tests(name, [(_arguments(case["input"]), [_json(case["output"])]) for case in cases])
    return {"tests": tests, "grader": "livecodebench"}


def _read_table(table: Mapping[str, Any], arguments_as_text: bool) -> Any:
    """`arguments_as_text` allows LiveCodeBench's form of a call, in which the result is JSON text too."""
    pairs = list(zip(table["inputs"], table["outputs"], strict=True))
    if not pairs:
        raise ValueError("there are none")
    if not (name := table.get("fn_name")):
        return [_program_test(given, output) for given, output in pairs]
    if arguments_as_text and all(isinstance(given, str) for given, _ in pairs):
        calls = [(_arguments(given), _json(output)) for given, output in pairs]
    else:
        calls = [([*map(_with_number_keys, given)], output) for given, output in pairs]
    # Some problems wrap each result in a list, and nothing says which.
    wrapped = all(isinstance(output, list) and len(output) == 1 for _, output in calls)
    return _call_tests(name, [(given, [output, *(output if wrapped else ())]) for given, output in calls])


def _program_test(given: Any, output: Any) -> Row:
    """A list is of lines."""
    texts = ["\n".join(map(str, part)) if isinstance(part, list) else str(part) for part in (given, output)]
    return dict(zip(("input", "output"), texts, strict=True))


def _arguments(lines: str) -> list[Any]:
    return [_json(line) for line in lines.strip().split("\n") if line]


def _with_number_keys(value: Any) -> Any:
    """Restore a dictionary's integer keys, which JSON stores as strings."""
    if isinstance(value, dict) and value and all(re.fullmatch(r"-?\d+", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _decoded(field: Any) -> Any:
    if not isinstance(field, str):
        return unpacked(field)
    try:
        return _json(field if field.lstrip().startswith(("[", "{")) else _out_of_pickle(field))
    except json.JSONDecodeError:
        if (literal := unpacked(field)) is field:  # a CSV file may hold it as Python prints it
            raise
        return literal


def _json(text: str) -> Any:
    return json.loads(text, parse_int=_integer if _LONG_RUN.search(text) else None)


def _integer(digits: str) -> int | _LongInteger:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"an integer has over {MAX_DIGITS:,} digits")
    return int(digits) if len(digits) < _LONG_DIGITS else _LongInteger(digits)


def _out_of_pickle(field: str) -> str:
    """Private tests are JSON text inside a pickle. The text is read out of it, and nothing is unpickled."""
    inflater = zlib.decompressobj()
    pickled = inflater.decompress(base64.b64decode(field), MAX_TEST_BYTES)
    if not inflater.eof:
        raise ValueError(f"they are cut short, or over {MAX_TEST_BYTES // 2**20} MiB")
    found = (
        (opcode.name, value)
        for opcode, value, _ in pickletools.genops(pickled)
        if opcode.name not in _IDLE_OPCODES
    )
    (name, text), *others = islice(found, 2)
    if others or name not in _TEXT_OPCODES:
        raise ValueError("their pickle holds more than one string")
    return str(text)
