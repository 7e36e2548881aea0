import asyncio
import gc
import math
from collections import Counter
from contextlib import closing

import gymnasium as gym
import pytest

from scripted import Says
from support import call
from toolgym import InfrastructureError, InputError
from toolgym_agent import Budget, Reply, StopReason, Trajectory, load_episodes, rollout, score
from toolgym_agent.rollouts import Player
from toolgym_agent.scoring.intervals import wilson_interval
from toolgym_agent.scoring.scores import pass_at_k
from toolgym_agent.storage import _from_any_table, write_episodes
from toolgym_agent.trajectory import Branch

pytestmark = pytest.mark.anyio


class Solver:
    """Asks the tool, and repeats what it says."""

    def __init__(self):
        self.seeds = []

    async def reply(self, episode, *, max_tokens, seed):
        self.seeds.append(seed)
        last = episode.messages[-1]
        return Reply(
            last["content"] if last["role"] == "tool" else call("reverse", text=last["content"].split()[1])
        )


def failing(method, should_fail):
    """A slot wrapper whose `method` raises whenever `should_fail(index)` says so."""

    class Failing(gym.Wrapper):
        made = 0

        def __init__(self, env):
            super().__init__(env)
            Failing.made += 1

        def reset(self, *, seed=None, options=None):
            self.index = options["index"]
            self.check("reset")
            return super().reset(seed=seed, options=options)

        def step(self, action):
            self.check("step")
            return super().step(action)

        def close(self):
            raise OSError("closing fails too")

        def check(self, name):
            if name == method and should_fail(self.index):
                raise OSError("the disk is gone")

    return Failing


async def test_groups_come_back_in_order_through_fewer_slots():
    seen = []
    episodes = await rollout(
        gym.make_vec("test/Reverse-v0", 2), Solver(), [2, 0, 2], group_size=2, on_episode=seen.append
    )
    assert [(each.index, each.group) for each in episodes] == [(2, 0), (2, 0), (0, 1), (0, 1), (2, 2), (2, 2)]
    assert all(each.rewards == [0.0, 1.0] and each.stop is StopReason.DONE for each in episodes)
    assert [message["role"] for message in episodes[0].messages] == ["user", "assistant", "tool", "assistant"]
    assert len(seen) == 6


async def test_sampling_seeds_all_differ_and_repeat_whatever_the_slots():
    seeds = []
    for slots, seed in [(1, 0), (5, 0), (5, 1)]:
        policy = Solver()
        await rollout(gym.make_vec("test/Reverse-v0", slots), policy, [0, 1], group_size=4, seed=seed)
        seeds.append(set(policy.seeds))
    assert len(seeds[0]) == 16
    assert seeds[0] == seeds[1]
    assert not seeds[0] & seeds[2]


async def test_a_slow_episode_holds_up_no_other():
    others_done = asyncio.Event()
    order = []

    class Slow(Solver):
        async def reply(self, episode, **kwargs):
            if episode.group == 0:
                await asyncio.wait_for(others_done.wait(), 30)
            return await super().reply(episode, **kwargs)

    def note(episode):
        order.append(episode.group)
        if len(order) == 5:
            others_done.set()

    await rollout(gym.make_vec("test/Reverse-v0", 2), Slow(), [0] * 6, on_episode=note)
    assert order == [1, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("method", ["reset", "step"])
async def test_a_failure_is_retried_in_a_new_env(method):
    failures = iter([True, True])
    wrapper = failing(method, lambda _: next(failures, False))
    (episode,) = await rollout(gym.make_vec("test/Reverse-v0", 1, slot_wrappers=[wrapper]), Solver())
    assert (episode.rewards, episode.retries, wrapper.made) == ([0.0, 1.0], 2, 3)


@pytest.mark.parametrize("method", ["reset", "step"])
async def test_a_lasting_failure_leaves_the_episode_unscored(method, caplog):
    envs = gym.make_vec("test/Reverse-v0", 2, slot_wrappers=[failing(method, lambda index: index == 1)])
    episodes = await rollout(envs, Solver(), [0, 1, 2])
    assert [episode.reward for episode in episodes] == [1.0, None, 1.0]
    assert (episodes[1].stop, episodes[1].reason) == (StopReason.ERROR, "OSError: the disk is gone")
    assert (score(episodes).mean, score(episodes).unscored) == (1.0, 1)
    assert "1 of 3 episodes failed" in caplog.text


async def test_sustained_failure_ends_the_rollout_early():
    tries = Counter()

    def verifier(response, task):
        tries.update(["verify"])
        raise ConnectionError("the judge is down")

    with pytest.raises(InfrastructureError, match=r"16 episodes in a row failed.*the judge is down"):
        await rollout(gym.make_vec("test/Reverse-v0", 1, verifier=verifier), Solver(), [0] * 1000)
    assert tries["verify"] == 16 * 3


async def test_a_wrappers_non_finite_reward_is_a_failure():
    spoil = [lambda env: gym.wrappers.TransformReward(env, lambda _: math.nan)]
    with pytest.raises(InfrastructureError, match="finite number"):
        await rollout(gym.make_vec("test/Reverse-v0", 1, slot_wrappers=spoil), Solver())


async def test_bad_input_and_a_policys_bug_are_raised_as_they_are():
    class Buggy:
        async def reply(self, episode, **kwargs):
            if episode.group:
                await asyncio.Event().wait()
            raise KeyError("bug")

    envs, tasks_before = gym.make_vec("test/Reverse-v0", 2), asyncio.all_tasks()
    with pytest.raises(InputError, match="index 9 is past"):
        await rollout(envs, Solver(), [0, 9])
    with pytest.raises(KeyError, match="bug"):
        await rollout(envs, Buggy())
    assert asyncio.all_tasks() == tasks_before
    with pytest.raises(InputError, match="needs the vector env"):
        await rollout(gym.make_vec("test/Reverse-v0", 2, "sync"), Solver())


async def test_two_rollouts_cannot_share_slots():
    envs = gym.make_vec("test/Reverse-v0", 2)
    first, second = await asyncio.gather(*(rollout(envs, Solver()) for _ in range(2)), return_exceptions=True)
    assert score(first).mean == 1.0
    assert isinstance(second, InputError)


def scored(*groups):
    return [
        Trajectory(index=index, rewards=[reward], stop=StopReason.DONE)
        for index, group in enumerate(groups)
        for reward in group
    ]


def test_scores_match_numbers_worked_by_hand():
    assert pass_at_k([1, 0, 0, 0], 2) == pytest.approx(1 - 3 / 6)
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx((0.0, 0.2775), abs=1e-4)
    scores = score(scored([1, 0, 0], [0, 0, 0]))
    assert (scores.mean, scores.tasks, scores.episodes) == (pytest.approx(1 / 6), 2, 6)
    assert scores.pass_at == pytest.approx({1: 1 / 6, 2: 1 / 3, 3: 1 / 2})


def test_the_interval_of_graded_rewards_follows_their_spread():
    low, high = score(scored(*[[0.4], [0.6]] * 50)).interval
    assert (low, high) == pytest.approx((0.5 - 1.96 * 0.01, 0.5 + 1.96 * 0.01), abs=0.003)


def test_one_graded_task_has_no_interval():
    assert score(scored([0.4])).interval is None


def test_the_quick_reader_of_episodes_agrees_with_the_general_one(tmp_path, monkeypatch):
    played = scored([1.0, 0.1 + 0.2])
    played[0].messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "é", "n": [2**70, 1e-7]}]}
    ]
    played[0].branches, played[1].stop = [Branch([1, 2], [1], [-1 / 3], [3], [0])], StopReason.ERROR
    with (path := tmp_path / "episodes.jsonl").open("w") as file:
        write_episodes(file, played)
    assert _from_any_table(path) == played
    monkeypatch.delattr("toolgym_agent.storage._from_any_table")
    assert load_episodes(path) == played


def test_saved_episodes_load_as_they_were(tmp_path):
    episodes = scored([1.0, 0.5])
    episodes[0].messages = [{"role": "user", "content": "é\u2028\ud800"}]
    episodes[0].branches = [Branch([1, 2], [1], [-0.1], [3], [0])]
    path = tmp_path / "episodes.jsonl"
    with path.open("w") as file:
        write_episodes(file, episodes)
    assert load_episodes(path) == episodes
    path.write_text('{"format": 3}')
    with pytest.raises(InputError, match="line 1 has format 3"):
        load_episodes(path)


async def test_thousands_of_episodes_are_in_flight_at_once_and_the_collector_is_left_as_it_was():
    everybody, before = asyncio.Barrier(4096), gc.get_threshold()

    class Waits:
        async def reply(self, episode, *, max_tokens, seed):
            await everybody.wait()
            return Reply(str(3 - len(episode.rewards)))

    with closing(gym.make_vec("test/Countdown-v0", 4096)) as envs:
        episodes = await asyncio.wait_for(rollout(envs, Waits(), [0] * 512, group_size=8), 300)
    assert ([each.reward for each in episodes], gc.get_threshold()) == ([3.0] * 4096, before)


async def test_a_cancelled_group_loses_no_slot():
    counts = Says(lambda episode: str(3 - len(episode.rewards)))
    with closing(gym.make_vec("test/Countdown-v0", 2)) as envs:
        player = Player(envs, counts, Budget())
        for delay in range(40):
            playing = asyncio.create_task(player.play_group(0, group=0, size=6, seed=0))
            await asyncio.sleep(delay / 10_000)
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)
            assert sorted(player._free_slots) == [0, 1]
        assert [each.reward for each in await player.play_group(0, group=0, size=6, seed=0)] == [3.0] * 6
