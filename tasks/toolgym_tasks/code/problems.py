"""Programming problems made from a seed, in four levels, with disjoint train and test splits."""

import random
import zlib
from collections.abc import Callable
from typing import Any

from toolgym.data.sources import Row
from toolgym_tasks.code.kinds import KINDS, Kind

LEVELS = (1, 2, 3, 4)
_TESTS = 10
_TEST_SHARE = 4  # one set of constants in this many
_MIN_DISTINCT_RESULTS = 4


def make_problem(rng: random.Random, split: str, level: int | None = None) -> Row:
    """A problem is a kind and its constants, and those alone decide its split."""
    level = level or rng.choice(LEVELS)
    kind = rng.choice(
        [each for each in KINDS if each.level == level and (split == "test" or not each.test_only)]
    )
    while True:
        constants = {name: rng.choice(options) for name, options in kind.constants.items()}
        is_test = zlib.crc32(repr((kind.name, constants)).encode()) % _TEST_SHARE == 0
        if kind.test_only or is_test == (split == "test"):
            break
    signature = f"{kind.name}({kind.parameters})"
    body = kind.body.format(**constants).replace("\n", "\n    ")
    solution = f"def {signature}:\n    {body}\n"
    namespace: dict[str, Any] = {}
    exec(solution, namespace)  # our own text, with no input of a user or a model in it
    calls = _calls(kind, namespace[kind.name], constants, rng)
    return {
        "question": f"Write a Python function `{signature}` that returns {kind.goal.format(**constants)}.",
        "tests": "\n".join(
            f"assert {kind.name}({', '.join(map(repr, given))}) == {result!r}" for given, result in calls
        ),
        "entry_point": kind.name,
        "solution": solution,
        "kind": kind.name,
        "level": level,
    }


def _calls(kind: Kind, solve: Callable[..., Any], constants: dict[str, Any], rng: random.Random) -> list[Any]:
    """Draw until the results vary, so that no constant passes. The kind's edge cases come last."""
    while True:
        inputs = [*(kind.draw(rng) for _ in range(_TESTS)), *kind.edges(**constants)]
        calls = [(given, solve(*given)) for given in inputs]
        if len({repr(result) for _, result in calls}) >= _MIN_DISTINCT_RESULTS:
            return calls
