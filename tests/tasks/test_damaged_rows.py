"""In each family, a damaged line costs its own task and no other."""

import json

import gymnasium as gym
import pytest

from toolgym import InputError
from toolgym.checks.subject import play, solving, total

ROWS = {
    "Math": lambda n: {"question": f"{n}?", "answer": n},
    "SVAMP": lambda n: {"Question": f"a{n} number0", "Numbers": "4", "Equation": "number0", "Answer": 4},
    "Search": lambda n: {"question": f"Who is {n}?", "answer": f"Al{n}", "context": f"Al{n} is {n}."},
    "SQL": lambda n: {"question": "q", "answer": "SELECT n FROM t", "schema": "CREATE TABLE t (n INT)"},
    "FunctionCall": lambda n: {
        "question": "q",
        "tools": [{"name": "ring", "description": "Ring."}],
        "answer": [{"name": "ring"}],
    },
}


@pytest.mark.parametrize("place", [0, 7])
@pytest.mark.parametrize("family", ROWS)
def test_the_other_rows_are_served(family, place, tmp_path):
    lines = [json.dumps(ROWS[family](n)) for n in range(20)]
    lines[place] = lines[place][:-9]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with gym.make(f"toolgym/{family}-v0", data=path) as env:
        with pytest.raises(InputError, match=f"line {place + 1}"):
            env.unwrapped.reset(options={"index": place})
        env.reset(options={"index": 19})
        assert total(play(env, solving(env))) == 1
