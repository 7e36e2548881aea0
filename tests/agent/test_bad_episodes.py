"""One bad row, reply or hang costs one episode."""

import asyncio
import json
import math
import time
from pathlib import Path

import gymnasium as gym
import pytest

import learning  # noqa: F401  it registers tasks
from faulty import ROWS, endpoint, stall
from scripted import Says, Scripted, assert_exact, scripted_policy
from support import exact, make_tokenizer, real_template
from toolgym import InputError, Verdict
from toolgym.verifiers import Judge, Rubric
from toolgym_agent import Budget, Renderer, StopReason, TokenPolicy, load_episodes, rollout, score
from toolgym_agent.storage import parse_episode, write_episodes

pytestmark = pytest.mark.anyio


def envs_of(rows=ROWS, slots=4, **kwargs):
    return gym.make_vec("test/Digits-v0", slots, **{"data": rows, "verifier": exact} | kwargs)


def with_long(*places):
    return [row | {"question": "long " * 100} if place in places else row for place, row in enumerate(ROWS)]


async def test_a_prompt_that_is_too_long_is_skipped_and_the_score_says_so():
    episodes = await rollout(
        envs_of(with_long(3, 4)), scripted_policy(["yes"] * 40, 200), range(20), group_size=2
    )
    scores = score(episodes)
    assert {episode.index for episode in episodes if episode.stop is StopReason.SKIPPED} == {3, 4}
    assert (scores.mean, scores.tasks, scores.missing_tasks, scores.unscored) == (1, 18, 2, 4)


@pytest.mark.parametrize(("places", "kwargs"), [((3, 4, 5), {}), ((3,), {"skip_bad_rows": False})])
async def test_over_a_tenth_or_any_in_a_benchmark_is_refused(places, kwargs):
    with pytest.raises(InputError, match=r"the prompt of task \d takes"):
        await rollout(envs_of(with_long(*places), **kwargs), scripted_policy(["yes"] * 20, 200), range(20))


@pytest.mark.parametrize("reward", [1e200, -1e13, 10**400], ids=["1e200", "-1e13", "integer"])
async def test_a_reward_that_no_gradient_could_hold_is_no_reward(reward):
    envs = envs_of(verifier=lambda response, task: reward if task["question"] == "Q0" else 1)
    first, second = await rollout(envs, Says(lambda _: ""), [0, 1])
    assert (first.reward, second.reward, "the limit is" in first.reason) == (None, 1, True)


async def test_an_empty_reply_under_a_template_that_refuses_it_goes_on():
    tokenizer = make_tokenizer(real_template("mistral_medium_3_5"), "</s>", ("[INST]", "[/INST]"))
    with pytest.raises(Exception, match="Assistant message must have"):
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "?"}, {"role": "assistant", "content": ""}]
        )
    policy = TokenPolicy(
        sampler := Scripted(tokenizer, ["", "", ""]), Renderer(tokenizer), context_length=9999
    )
    (episode,) = await rollout(gym.make_vec("test/Talk-v0", 1), policy)
    assert (len(episode.rewards), len(episode.branches)) == (3, 1)
    assert_exact(episode, sampler)


async def test_a_group_verifier_has_a_deadline():
    def group(conversations, task):
        return stall() if task["question"] == "Q1" else [1] * len(conversations)

    envs = envs_of(verifier=None, group_verifier=group, slot_timeout=1)
    episodes = await rollout(envs, Says(lambda _: "yes"), [0, 1], group_size=2, retries=0)
    assert [episode.reward for episode in episodes] == [1, 1, None, None]
    assert "did not answer within 1 s" in episodes[2].reason


async def slow_part(response, task):
    await asyncio.sleep(0.01)
    return 0.5


async def awaits(rubric, *arguments):
    return await rubric(*arguments)


async def returns(rubric, *arguments):
    return rubric(*arguments)


async def reads(rubric, *arguments):
    return rubric(*arguments).score


@pytest.mark.parametrize("outer", [awaits, returns, reads])
@pytest.mark.parametrize("inner", [awaits, reads])
async def test_an_async_verifier_may_use_a_rubric_with_async_parts(outer, inner):
    with endpoint(lambda request: {"content": '{"score": 1}'}) as url:
        judged = Rubric({"judge": Judge(url, "m"), "slow": slow_part})
        rubric = Rubric({"inner": lambda *arguments: inner(judged, *arguments)})
        envs = envs_of(verifier=lambda *arguments: outer(rubric, *arguments), slot_timeout=30)
        episodes = await rollout(envs, Says(lambda _: "yes"), retries=0)
    assert [episode.reward for episode in episodes] == [0.75] * 4


async def test_awaited_rubrics_run_side_by_side():
    arrived = []

    async def meets_the_others(response, task):
        arrived.append(task)
        until = time.monotonic() + 20
        while len(arrived) < 4 and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return len(arrived) == 4

    rubric = Rubric({"met": meets_the_others})
    episodes = await rollout(envs_of(verifier=lambda *given: awaits(rubric, *given)), Says(lambda _: ""))
    assert [episode.reward for episode in episodes] == [1] * 4


async def test_a_rubric_is_the_same_on_the_callers_own_loop():
    rubric, expected = Rubric({"slow": slow_part}), Verdict(0.5, "slow: 0.5", parts={"slow": 0.5})
    task = envs_of().task_env.task_at(0)
    assert rubric("", task) == expected == await rubric("", task)


def test_the_quick_reader_of_episodes_agrees_with_the_general_one():
    files = (Path(__file__).parents[1] / "compatibility").glob("*/*/episodes/*.jsonl")
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    odd = {"format": 1, "index": 2.0, "rewards": [1, math.inf], "reason": "\ud800", "later": 1}
    lines += [json.dumps({"format": 1, "index": 0, key: odd[key]}).encode() for key in odd]
    assert len(lines) > 20
    assert [*map(parse_episode, lines)] == [parse_episode(b" " + line) for line in lines]


async def test_a_half_written_last_line_costs_only_itself(tmp_path, caplog):
    episodes = await rollout(envs_of(), Says(lambda _: "é"), [0, 1], budget=Budget())
    with (path := tmp_path / "saved.jsonl").open("w") as file:
        write_episodes(file, episodes)
    whole = path.read_bytes()
    first = whole.index(b"\n") + 1
    for end in range(1, len(whole)):
        path.write_bytes(whole[:end])
        assert load_episodes(path) == episodes[: (end >= first - 1) + (end == len(whole) - 1)]
    assert "half-written" in caplog.text
    for ending in (b"\r", b"\r\n"):
        path.write_bytes(whole.replace(b"\n", ending))
        assert load_episodes(path) == episodes
