import base64
import json
import os
import pickle
import random
import warnings
import zlib

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from support import call, containers_of
from toolgym import InputError
from toolgym.chat.markup import fenced
from toolgym_tasks.code.generated import KINDS, make_problem


def reward(env, index, code=None):
    env.reset(options={"index": index})
    _, paid, _, _, info = env.step(env.unwrapped.solution() if code is None else fenced(code))
    return paid, info["reason"]


@pytest.mark.parametrize(
    ("task", "settings"), [("Code", {}), ("Code", {"interactive": True}), ("Math", {"python": True})]
)
def test_check_env_and_pickling(backend, task, settings):
    with warnings.catch_warnings(action="error"):
        env = gym.make(f"toolgym/{task}-v0", sandbox=backend, **settings)
        check_env(env.unwrapped)
    env.reset(seed=1)
    twin = pickle.loads(pickle.dumps(env))
    assert twin.step(twin.unwrapped.solution())[1] == 1.0
    env.close()
    twin.close()


@pytest.mark.parametrize(
    "mode", [{}, {"vectorization_mode": "async", "vector_kwargs": {"shared_memory": False}}]
)
def test_vector_envs_grade_and_leave_nothing_open(backend, mode):
    before = backend == "docker" and containers_of(os.getpid())
    envs = gym.make_vec("toolgym/Code-v0", 3, sandbox=backend, limits={"disk_mb": 7}, **mode)
    envs.reset(seed=0)
    assert envs.step([*envs.call("solution")[:2], "No."])[1].tolist() == [1.0, 1.0, 0.0]
    envs.close()
    assert before == (backend == "docker" and containers_of(os.getpid()))


def test_every_generated_kind_pays_its_solution_and_no_constant(local):
    env, seen = gym.make("toolgym/Code-v0", split="test"), set()
    for index in range(250):
        assert reward(env, index)[0] == 1.0
        task = env.unwrapped.task
        first_result = task["tests"].partition("\n")[0].partition(" == ")[2]
        assert reward(env, index, f"{task['entry_point']} = lambda _: {first_result}")[0] == 0.0
        seen.add(task["kind"])
    assert len(seen) == len(KINDS) >= 20


def test_generated_splits_are_disjoint():
    train, test = (
        [make_problem(random.Random(n), split) for n in range(3000)] for split in ("train", "test")
    )
    assert not {row["question"] for row in train} & {row["question"] for row in test}
    only_in_test = {row["kind"] for row in test} - {row["kind"] for row in train}
    assert only_in_test == {kind.name for kind in KINDS if kind.test_only} != set()


def test_the_interactive_mode_shows_and_runs_only_the_samples(local):
    row = {"question": "Double it.", "tests": "assert f(1) == 2\nassert f(2) == 4\nassert f(345) == 690"}
    env = gym.make("toolgym/Code-v0", data=[row], interactive=True, sample_tests=9)
    prompt = env.reset()[0][0]["content"]
    fails, passes = (
        env.step(call("run", code=code))[0][0]["content"]
        for code in ("f = abs\nprint(7)", "f = [0, 2, 4].__getitem__")
    )
    assert "assert f(2) == 4" in prompt
    assert fails == "A sample test fails: `assert f(1) == 2` raised AssertionError\n7"
    assert passes.startswith("The sample tests pass.")
    assert "345" not in prompt + passes
    assert env.step(fenced("f = [0, 2, 4].__getitem__"))[1:3] == (0.0, True)


@pytest.mark.parametrize(
    ("tests", "shown"),
    [
        ("def test_a(): assert f(11) == 22\ndef test_b(): assert f(345) == 690", True),
        ("def expected(x): return 345\nassert f(11) == 22\nassert f(1) == expected(1)", True),
        ("cases = [(11, 22), (345, 690)]\nassert f(11) == 22\nfor x, y in cases: assert f(x) == y", False),
        ("def check(g):\n    assert g(11) == 22\n    assert g(345) == 690\ncheck(f)", False),
    ],
)
def test_samples_never_show_another_tests_data(local, tests, shown):
    env = gym.make("toolgym/Code-v0", data=[{"question": "q", "tests": tests}], interactive=True)
    seen = env.reset()[0][0]["content"] + env.step(call("run", code="f = lambda x: 22"))[0][0]["content"]
    assert ("f(11) == 22" in seen, "sample tests pass" in seen, "345" in seen) == (shown, shown, False)


def test_maths_python_tool_keeps_its_state_for_one_episode(backend):
    env = gym.make("toolgym/Math-v0", python=True, sandbox=backend)

    def python(code):
        return env.step(call("python", code=code))[0][0]["content"]

    env.reset()
    assert [python("x = 6"), python("x * 7")] == ["[no output]", "42"]
    env.reset()
    assert "NameError" in python("x")
    assert "restarted" in python("import os; os.kill(-1, 9)")
    assert python("1 + 1") == "2"
    env.close()


@pytest.mark.parametrize(
    "settings",
    [{"timeout": 0}, {"limits": {"memory": 1}}, {"sandbox": "none"}, {"level": 5}, {"interactive": "no"}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings)).removesuffix("s")):
        gym.make("toolgym/Code-v0", **settings)


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def test_livecodebench_rows_of_both_kinds(local):
    def row(cases, **more):
        public, private = (json.dumps([{"input": given, "output": output}]) for given, output in cases)
        return {
            "question_content": "Add.",
            "public_test_cases": public,
            "private_test_cases": packed(private),
            **more,
        }

    starter = "class Solution:\n    def add(self, a: List[int], b: int):"
    rows = [
        row([("1 2", "3"), ("2 2", "4")], metadata="{}"),
        row([("[1]\n2", "[1, 2]"), ("[]\n3", "[3]")], metadata='{"func_name": "add"}', starter_code=starter),
    ]
    env = gym.make("toolgym/Code-v0", data=rows)
    attempts = [
        (0, "print(sum(map(int, input().split())))"),
        (0, "print(3)"),
        (1, f"{starter} return a + [b]"),
        (1, f"{starter} return [1, 2]"),
    ]
    assert [reward(env, *attempt)[0] for attempt in attempts] == [1.0, 0.0, 1.0, 0.0]


def test_a_pickled_object_in_a_row_is_never_built(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    row = {"question_content": "q", "public_test_cases": "[]", "private_test_cases": packed(Trap())}
    with pytest.raises(InputError, match="more than one string"):
        gym.make("toolgym/Code-v0", data=[row])
    assert not (tmp_path / "sprung").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "file", "count"),
    [
        ("HumanEval", "humaneval/HumanEval.jsonl.gz", 164),
        ("MBPP", "mbpp/mbpp.jsonl", 974),
        ("MBPP", "mbpp/sanitized-mbpp.json", 427),
        ("APPS", "apps/train", 5),
    ],
)
def test_every_published_solution_passes(public_data, backend, task, file, count):
    env = gym.make(f"toolgym/{task}-v0", data=public_data / file, sandbox=backend, timeout=120)
    assert env.unwrapped.num_tasks == count
    assert {index: result for index in range(count) if (result := reward(env, index))[0] != 1.0} == {}
    env.close()


def test_humanevals_helpers_cannot_be_replaced_and_a_body_alone_is_enough(public_data, local):
    env = gym.make("toolgym/HumanEval-v0", data=public_data / "humaneval/HumanEval.jsonl.gz")
    assert reward(env, 50, "encode_shift = decode_shift = lambda s: s")[0] == 0.0
    assert reward(env, 50, env.unwrapped.task["canonical_solution"])[0] == 1.0


def disagreements(task, file, **settings):
    env = gym.make(f"toolgym/{task}-v0", data=file, **settings)
    for index, row in enumerate(map(json.loads, file.read_text(encoding="utf-8").splitlines())):
        env.reset(options={"index": index})
        if env.step(row["responses"][0])[1] != row["is_solved"]:
            yield row


def test_verdicts_on_labelled_humaneval_outputs(public_data, local):
    file = public_data / "code_model_outputs/GPT4-Turbo-CoT-Human-Python3-0-1.jsonl"
    found = {
        row["task_id"].removeprefix("HumanEval/"): row["is_solved"]
        for row in disagreements("HumanEval", file)
    }
    assert found == {"91": True, "115": True, "38": False, "50": False}  # docs/code-tasks.md explains them


@pytest.mark.long
@pytest.mark.parametrize("prompting", ["CoT", "Direct"])
def test_verdicts_on_labelled_apps_outputs_differ_only_where_results_are_not_text(
    public_data, local, prompting
):
    file = public_data / f"code_model_outputs/GPT4-Turbo-{prompting}-APPS-Python3-0-1.jsonl"
    rows = list(disagreements("APPS", file, timeout=10))
    assert rows
    for row in rows:
        results = [result for test in row["test_list"] for result in test["output"]]
        assert not row["is_solved"], row["id"]
        is_slow = row["id"] == 2183  # right, but it ends within the limit only on a fast CPU
        assert is_slow or any(not isinstance(result, str) for result in results), row["id"]


def test_an_unusable_apps_row_costs_only_itself(local):
    tables = ['{"inputs": ["1"], "outputs": ["1"]}'] * 20
    tables[3] = '{"inputs": ["1", "2"], "outputs": ["1"]}'
    tables[8] = '{"fn_name": "f", "inputs": [[1]], "outputs": [' + "9" * 100_001 + "]}"
    rows = [{"question": f"Q{row}", "input_output": table} for row, table in enumerate(tables)]
    env = gym.make("toolgym/APPS-v0", data=rows)
    assert set(range(20)) - set(env.unwrapped.usable_indices(range(20))) == {3, 8}
    assert env.reset(options={"index": 9})[0][0]["content"].startswith("Q9")
    env.close()
