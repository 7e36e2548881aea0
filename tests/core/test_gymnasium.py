"""Every task is a real Gymnasium env."""

import copy
import os
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from support import Countdown, call
from toolgym import InputError, register
from toolgym.registry import open_task

BENCHMARK_ROWS = {"data": [{"question": "6 x 7?", "answer": "42"}]}
TASKS = {
    "test/Reverse-v0": {},
    "test/Countdown-v0": {},
    "toolgym/Math-v0": {"retries": 1},
    "toolgym/Calculator-v0": {},
    "toolgym/GSM8K-v0": BENCHMARK_ROWS,
    "toolgym/MATH500-v0": BENCHMARK_ROWS,
    "toolgym/AIME-v0": BENCHMARK_ROWS,
}


def run_python(code, **env):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | env
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("task", TASKS)
def test_check_env_passes_without_a_warning(task):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = gym.make(task, **TASKS[task])
        check_env(env.unwrapped)
        assert env.reset(seed=0)[0] in env.observation_space
        assert env.step("x")[0] in env.observation_space


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_where_the_env_was(task, clone):
    env = gym.make(task, **TASKS[task])
    env.reset(seed=3)
    twin = clone(env)
    assert twin.step(call("calculator", expression="1+1")) == env.step(call("calculator", expression="1+1"))
    assert twin.reset() == env.reset()


def test_a_spec_survives_json():
    env = gym.make("toolgym/Math-v0", level=2)
    spec = EnvSpec.from_json(env.spec.to_json())
    assert gym.make(spec).reset(seed=1) == env.reset(seed=1)


def test_the_standard_wrappers_work():
    env = gym.make("test/Reverse-v0", render_mode="ansi_list", max_episode_steps=2)
    env = wrappers.TransformAction(env, str.lower, env.action_space)
    env = wrappers.TransformObservation(env, lambda messages: messages[-1:], env.observation_space)
    env = wrappers.ClipReward(wrappers.TransformReward(env, lambda reward: 3 * reward), max_reward=2)
    env = wrappers.Autoreset(wrappers.RecordEpisodeStatistics(env))
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step("CBA")
    assert (reward, terminated, info["episode"]["r"], len(env.render())) == (2, True, 2, 2)
    assert env.step("ignored")[1:3] == (0, False)
    assert [env.step(call("reverse", text="a"))[3] for _ in range(2)] == [False, True]


def test_a_registered_time_limit_applies_to_single_and_vector_envs():
    register("test/Limited-v0", Countdown, max_episode_steps=1)
    env, envs = gym.make("test/Limited-v0"), gym.make_vec("test/Limited-v0", 1)
    env.reset()
    envs.reset(seed=np.int64(1))
    assert env.step("3")[3]
    assert envs.step(["3"])[3].all()


def test_importing_loads_nothing_heavy():
    code = "import sys, toolgym, gymnasium; print('toolgym/Math-v0' in gymnasium.registry, *sys.modules)"
    registered, *modules = run_python(code).stdout.split()
    assert registered == "True"
    assert not {"torch", "sympy", "transformers", "datasets", "pydantic", "httpx"} & set(modules)


@pytest.mark.parametrize(
    "module", ["toolgym_tasks.pack", "toolgym_tasks.math", "toolgym_agent", "toolgym_cli.main"]
)
def test_any_package_may_be_imported_first(module):
    result = run_python(
        f"import sys, {module}, gymnasium; gymnasium.make('toolgym/Math-v0'); print(*sys.modules)"
    )
    assert not result.stderr
    assert "torch" not in result.stdout.split()


def test_packs_load_by_entry_point_and_a_broken_one_only_warns(tmp_path):
    (tmp_path / "good_pack.py").write_text("import toolgym; toolgym.register('me/A-v0', 'nowhere:Env')")
    (tmp_path / "bad_pack.py").write_text("1 / 0")
    info = tmp_path / "packs-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: packs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[toolgym.tasks]\nbad = bad_pack\ngood = good_pack\n")
    result = run_python("import toolgym, gymnasium; print(*gymnasium.registry)", PYTHONPATH=str(tmp_path))
    assert {"me/A-v0", "toolgym/Math-v0"} <= set(result.stdout.split())
    assert "task pack bad (bad_pack) failed: ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("toolgym/gsm8k-v0", {}, r"did you mean toolgym/GSM8K-v0\?"),
        ("./mine.py:me/A-v0", {}, "for the file mine.py, write mine"),
        ("test/Countdown-v0", {"data": "rows.jsonl"}, "sets data itself"),
        ("test/Countdown-v0", {"max_episode_steps": 0}, "max_episode_steps must be"),
        ("CartPole-v1", {}, "not a chat task"),
        ("no_such_module:me/A-v0", {}, "cannot import no_such_module"),
        ("toolgym/Calculator-v0", {"max_turn": 2}, r"no argument max_turn; did you mean max_turns\?"),
    ],
)
def test_what_a_user_mistyped_is_named(task, kwargs, message):
    with pytest.raises(InputError, match=message):
        open_task(task, 1, kwargs)
