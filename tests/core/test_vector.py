import asyncio
import functools
import pickle
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from support import call
from toolgym import ChatVectorEnv, InputError

ACTIONS = [call("calculator", expression="2*3"), r"\boxed{1}", "é🙂"]


def history(envs):
    steps = [envs.reset(seed=7)]
    for turn in range(5):
        steps.append(envs.step([ACTIONS[(turn + slot) % 3] for slot in range(3)]))
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and steps[-1][2].any():
            steps.append(envs.reset(options={"reset_mask": steps[-1][2].copy()}))
    envs.close()
    return steps


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("kind", "options"), [("sync", {}), ("async", {"shared_memory": False})])
def test_ours_agrees_with_gymnasiums_vector_envs(mode, kind, options):
    theirs = gym.make_vec("toolgym/Calculator-v0", 3, kind, {"autoreset_mode": mode, **options})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = gym.make_vec("toolgym/Calculator-v0", 3, autoreset_mode=mode)
        assert isinstance(ours, ChatVectorEnv)
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        our_steps = history(ours)
    their_steps = history(theirs)
    for our_step, their_step in zip(our_steps, their_steps, strict=True):
        assert data_equivalence(our_step[-1], their_step[-1], exact=True)
        assert data_equivalence(our_step[1:-1], their_step[1:-1], exact=True)
        # A masked reset in the async env leaves the other slots' observations as None.
        assert all(
            theirs is None or ours == theirs for ours, theirs in zip(our_step[0], their_step[0], strict=True)
        )


def test_symbolic_answers_are_verified_in_daemonic_workers():
    data = [{"question": "Simplify.", "answer": r"3\sqrt{5}"}]
    envs = gym.make_vec(
        "toolgym/Math-v0", 2, "async", {"shared_memory": False, "context": "spawn"}, data=data
    )
    envs.reset()
    assert envs.step([r"\boxed{\sqrt{45}}", r"\boxed{\sqrt{46}}"])[1].tolist() == [1.0, 0.0]
    envs.close()


def test_vector_and_slot_wrappers_apply():
    double = functools.partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)
    envs = gym.make_vec("test/Reverse-v0", 2, slot_wrappers=[double])
    envs = gym.wrappers.vector.DictInfoToList(gym.wrappers.vector.RecordEpisodeStatistics(envs))
    envs.reset(seed=[0, 0])
    *_, infos = envs.step(["cba", "no"])
    assert [info["episode"]["r"] for info in infos] == [2.0, 0.0]


def test_a_pickled_vector_env_goes_on():
    envs = gym.make_vec("test/Reverse-v0", 2)
    envs.reset(seed=0)
    assert pickle.loads(pickle.dumps(envs)).step(["cba", "olléh"])[1].tolist() == [1.0, 1.0]


def test_the_callers_options_are_left_alone():
    envs = gym.make_vec("test/Reverse-v0", 2)
    options = {"reset_mask": np.array([True, False]), "index": 2}
    assert envs.reset(options=options)[1]["_index"].tolist() == [True, False]
    assert options.keys() == {"reset_mask", "index"}


@pytest.mark.parametrize("actions", [["a"], "ab"])
def test_actions_must_match_the_slots(actions):
    with pytest.raises(InputError, match="each of 2 slots"):
        gym.make_vec("test/Reverse-v0", 2).step(actions)


@pytest.mark.anyio
async def test_a_blocked_slot_holds_up_no_other():
    gate = threading.Event()

    def wait() -> bool:
        return gate.wait(30)

    envs = gym.make_vec("test/Reverse-v0", 2, tools=[wait])
    await envs.reset_slot(0)
    blocked = asyncio.create_task(envs.step_slot(0, call("wait")))
    for _ in range(3):
        await envs.reset_slot(1, options={"index": 0})
        assert (await envs.step_slot(1, "cba"))[1] == 1.0
    assert not blocked.done()
    gate.set()
    assert (await blocked)[0][0]["content"] == "true"


def test_threads_are_bounded_and_run_side_by_side():
    together, seen = threading.Barrier(3, timeout=30), set()

    def meet() -> int:
        seen.add(threading.current_thread())
        return together.wait()

    envs = gym.make_vec("test/Reverse-v0", 12, tools=[meet], max_threads=3)
    envs.reset()
    assert not envs.step([call("meet")] * 12)[-1]["tool_errors"].any()
    assert len(seen) == 3


def test_every_env_is_closed_when_one_fails_to_open_or_to_close():
    opened, closed = [], []

    class Fragile(gym.Wrapper):
        def __init__(self, env):
            if len(opened) == 5:
                raise OSError("cannot open")
            super().__init__(env)
            opened.append(self)

        def close(self):
            closed.append(self)
            if self is opened[1]:
                raise OSError("cannot close")

    with pytest.raises(OSError, match="cannot close"):
        gym.make_vec("test/Reverse-v0", 3, slot_wrappers=[Fragile]).close()
    with pytest.raises(OSError, match="cannot open"):
        gym.make_vec("test/Reverse-v0", 3, slot_wrappers=[Fragile])
    assert set(closed) == set(opened)
