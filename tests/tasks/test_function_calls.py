"""FunctionCall-v0, and BFCL-v0 against the leaderboard's own checker."""

import copy
import importlib
import json
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import call
from toolgym import InputError, tool_calls
from toolgym.chat.calls import call_text
from toolgym_tasks.calls.bfcl import CATEGORIES, verify_bfcl

PARAMETERS = {
    "id": {"type": "int"},
    "unit": {"type": "str, optional", "default": "km"},
    "fast": {"type": "bool, optional"},
}
XLAM = {
    "id": 0,
    "query": "How far are 1 and 2?",
    "tools": json.dumps([{"name": "geo.distance", "description": "Measure.", "parameters": PARAMETERS}]),
    "answers": json.dumps([{"name": "geo.distance", "arguments": {"id": id}} for id in (1, 2)]),
}


def far(**arguments):
    return call("geo.distance", **arguments)


def reward(env, action, index=0):
    env.reset(options={"index": index})
    return env.step(action)[1]


@pytest.mark.parametrize(
    ("action", "paid"),
    [
        (far(id=1) + far(id=2), 1),
        (f"<think>{far(id=9)}</think>Here: {far(id=2.0, unit='km')}{far(id=1, fast=None)}", 1),
        (far(id=1), 0),
        (far(id=1) * 2, 0),
        (far(id=1) + far(id=2) * 2, 0),
        (far(id=True) + far(id=2), 0),
        (far(id="1") + far(id=2), 0),
        (far(id=1, unit="mi") + far(id=2), 0),
        (far(id=1, other=0) + far(id=2), 0),
        (far(id=1) + far(id=2) + "<tool_call>", 0),
    ],
)
def test_an_xlam_row_pays_its_calls_in_any_order_and_no_others(action, paid):
    assert reward(gym.make("toolgym/FunctionCall-v0", data=[XLAM]), action) == paid


def test_rows_with_other_tools_survive_parquet(tmp_path):
    generated = gym.make("toolgym/FunctionCall-v0").unwrapped
    rows = [dict(generated.task_at(index)) for index in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    loaded = gym.make("toolgym/FunctionCall-v0", data=tmp_path / "rows.parquet").unwrapped
    assert [dict(loaded.task_at(index)) for index in range(60)] == rows


def test_an_answer_that_calls_no_listed_tool_is_refused():
    with pytest.raises(InputError, match="its answer calls other, which is not in 'tools'"):
        gym.make("toolgym/FunctionCall-v0", data=[XLAM | {"answers": [{"name": "other"}]}])


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_a_generated_request_says_every_value_and_the_splits_share_none(level):
    train, test = (
        gym.make("toolgym/FunctionCall-v0", level=level, split=split).unwrapped for split in ("train", "test")
    )
    tasks = [[env.task_at(index) for index in range(300)] for env in (train, test)]
    assert not set.intersection(*({task["question"] for task in own} for own in tasks))
    for task in tasks[0]:
        assert all(
            str(value) in task["question"] for own in task["answer"] for value in own["arguments"].values()
        )
    assert any(not task["answer"] for task in tasks[0]) == (level == 4)


@pytest.fixture
def their_verdict(monkeypatch):
    """BFCL's checker, without its table of models, which imports every provider's SDK."""
    folder = Path(pytest.importorskip("bfcl_eval").__path__[0], "data")
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=True))
    monkeypatch.setitem(
        sys.modules, "bfcl_eval.constants.model_config", SimpleNamespace(MODEL_CONFIG_MAPPING=models)
    )
    checker = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    rows = defaultdict(dict)
    for path in (path for name in CATEGORIES[:8] for path in folder.rglob(f"BFCL_v4_{name}.json")):
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            rows[row["id"]] |= row

    def verdict(task, calls):
        row, output = rows[task["id"]], [{own["name"]: own["arguments"]} for own in calls]
        arguments = row["function"], output, row["ground_truth"], checker.Language.PYTHON, task["category"]
        try:
            return checker.ast_checker(*arguments, "model")["valid"]
        except (AttributeError, TypeError):  # it raises on some values of the wrong type
            return False

    return verdict


def changed(value, rng):
    if isinstance(value, list | dict) and value and rng.random() < 0.8:
        value, key = copy.copy(value), rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[key] = changed(value[key], rng)
        return rng.choice([value, value, value[::-1] if isinstance(value, list) else {**value, "more": 1}])
    if isinstance(value, str):
        return rng.choice(
            [value.upper(), f"{value}.", f"{value}s", value[1:], value.replace(" ", "_"), "", 0, [value]]
        )
    if isinstance(value, int | float):
        return rng.choice([value + 1, float(value), int(value), str(value), bool(value), -value, None])
    return rng.choice([None, "", [], {}])


def seeded_answers(task, solution, rng):
    yield solution
    yield from (solution[::-1], solution[1:], solution + solution[:1])
    for _ in range(12):
        calls = copy.deepcopy(solution)
        own, allowed = calls[at := rng.randrange(len(calls))], task["answer"][at]["arguments"]
        name, choice = rng.choice([*allowed] or ["more"]), rng.random()
        if choice < 0.1:
            own["name"] = rng.choice(task["tools"])["function"]["name"]
        elif choice < 0.2:
            own["arguments"].pop(name, None)
        else:
            value = own["arguments"].get(name) if choice < 0.6 else rng.choice(allowed.get(name) or [1])
            own["arguments"][name] = value if choice > 0.8 else changed(value, rng)
        yield calls


@pytest.mark.slow
def test_bfcl_s_verdicts_are_its_own_checker_s(their_verdict):
    env, rng, counts = (
        gym.make("toolgym/BFCL-v0", category=list(CATEGORIES[:8])).unwrapped,
        random.Random(0),
        Counter(),
    )
    unsolved = []
    for index in range(env.num_tasks):
        env.reset(options={"index": index})
        for place, calls in enumerate(seeded_answers(env.task, tool_calls(env.solution()), rng)):
            response = "".join(call_text(**own) for own in calls)
            ours, theirs = (
                bool(verify_bfcl(response, env.task).score),
                their_verdict(env.task, tool_calls(response)),
            )
            counts[ours, theirs] += 1
            unsolved += [env.task["id"]] * (place == 0 and not ours)
            if ours != theirs:
                # Its checker pairs calls greedily, so it refuses some right answers in one order only.
                assert ours, (env.task["id"], calls)
                assert their_verdict(env.task, tool_calls(response)[::-1]), (env.task["id"], calls)
    assert len(unsolved) == 4  # their answers contradict their schemas, so its own checker pays nothing
    assert min(counts[True, True], counts[False, False]) > 10_000


def test_irrelevance_pays_for_no_call_and_relevance_for_any():
    pytest.importorskip("bfcl_eval")
    for category, paid in (("irrelevance", [1, 0]), ("live_irrelevance", [1, 0]), ("live_relevance", [0, 1])):
        env = gym.make("toolgym/BFCL-v0", category=category)
        assert [reward(env, action) for action in ("I cannot.", call("any"))] == paid


def test_an_answer_with_a_parameter_that_its_tool_lacks_is_refused():
    tool = {"name": "ring", "description": "Ring.", "parameters": {"who": {"type": "str"}}}
    row = {"question": "q", "tools": [tool], "answer": [{"name": "ring", "arguments": {"whom": "Al"}}]}
    with pytest.raises(InputError, match="passes whom, which ring lacks"):
        gym.make("toolgym/FunctionCall-v0", data=[row])
