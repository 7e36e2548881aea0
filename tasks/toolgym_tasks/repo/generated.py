"""Small projects made from a seed, each with one bug. Their functions are those of the code tasks."""

import ast
import copy
import random
import textwrap
from collections.abc import Callable
from typing import Any

from toolgym.data.sources import Row
from toolgym_tasks.code.generated import LEVELS, make_problem
from toolgym_tasks.python_syntax import parse_python
from toolgym_tasks.repo.mutations import mutations_of
from toolgym_tasks.repo.planting import bug_row

_PACKAGES = ("abacus", "gadgets", "kit", "oddments", "tally", "workbench")
_MODULES = ("basics", "common", "core", "extras", "helpers", "misc")
_SHAPES = {1: (1, 1), 2: (1, 3), 3: (2, 4), 4: (3, 6)}  # each level's numbers of modules and functions
_FEWEST_FAILURES = 2


def make_project(rng: random.Random, split: str, level: int | None = None) -> Row:
    """The function with the bug is of the level and split. The others are of that level or lower ones."""
    level = level or rng.choice(LEVELS)
    while not (bug := _bug_in(target := make_problem(rng, split, level), rng)):
        pass
    broken, failures = bug
    module_count, function_count = _SHAPES[level]
    problems = {target["entry_point"]: target}
    while len(problems) < function_count:
        other = make_problem(rng, "train", rng.randint(1, level))
        problems.setdefault(other["entry_point"], other)
    package, modules = rng.choice(_PACKAGES), rng.sample(_MODULES, module_count)
    names = rng.sample(list(problems), function_count)
    files, tests = {f"{package}/__init__.py": ""}, {}
    for number, module in enumerate(modules):
        own, test_file = names[number::module_count], f"tests/test_{module}.py"
        files[f"{package}/__init__.py"] += f"from {package}.{module} import {', '.join(own)}\n"
        files[f"{package}/{module}.py"] = "\n\n".join(_documented(problems[name]) for name in own)
        files[test_file] = f"from {package} import {', '.join(own)}\n"
        for name in own:
            for case, assertion in enumerate(problems[name]["tests"].splitlines()):
                line = files[test_file].count("\n") + 3
                files[test_file] += f"\n\ndef test_{name}_{case}():\n    {assertion}\n"
                tests[name, case] = f"{test_file}::test_{name}_{case}", (test_file, line)
    name = target["entry_point"]
    path = f"{package}/{modules[names.index(name) % module_count]}.py"
    failing = [tests.pop((name, case)) for case in failures]
    source = files[path].replace(_documented(target), _documented({**target, "solution": broken}))
    where = f" It is in {path}." if level == 1 else ""
    return {
        "instance_id": f"{package}-{rng.getrandbits(40):010x}",
        "problem_statement": f"{package}.{min(failures.values(), key=len)}{where}",
        "files": files,
        **bug_row(files, path, source, [place for _, place in failing]),
        "FAIL_TO_PASS": [test for test, _ in failing],
        "PASS_TO_PASS": [test for test, _ in tests.values()],
        "level": level,
    }


def _documented(problem: Row) -> str:
    signature, _, body = problem["solution"].partition("\n")
    goal = textwrap.fill(f"Return {problem['question'].partition(' that returns ')[2]}", 96)
    docstring = textwrap.indent(f'"""{goal}"""', "    ")
    return f"{signature}\n{docstring}\n{body}"


def _bug_in(problem: Row, rng: random.Random) -> tuple[str, dict[int, str]] | None:
    """Return the function with a bug, and the symptom in each test that fails."""
    source = problem["solution"]
    if "while " in source:  # a bug might keep it from ending
        return None
    cases = [own.test for own in parse_python(problem["tests"]) if isinstance(own, ast.Assert)]
    mutations = mutations_of(source)
    for mutation in rng.sample(mutations, len(mutations)):
        namespace: dict[str, Any] = {}
        exec(broken := mutation.applied(source), namespace)  # our own text, with no input of anyone's in it
        symptoms = (_symptom(namespace[problem["entry_point"]], case) for case in cases)
        failures = {number: symptom for number, symptom in enumerate(symptoms) if symptom}
        if len({*failures.values()}) >= _FEWEST_FAILURES:
            return broken, failures
    return None


def _symptom(function: Callable[..., Any], case: Any) -> str:
    arguments, wanted = map(ast.literal_eval, case.left.args), ast.literal_eval(case.comparators[0])
    try:
        if (result := function(*copy.deepcopy([*arguments]))) == wanted:
            return ""
        outcome = f"returns {result!r}"
    except Exception as error:  # noqa: BLE001  a bug may raise anything
        outcome = f"raises {type(error).__name__}"
    return f"{ast.unparse(case.left)} {outcome}, but should return {wanted!r}."
