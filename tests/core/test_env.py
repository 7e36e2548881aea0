import asyncio
import math
import threading

import gymnasium as gym
import numpy as np
import pytest

import toolgym
from support import ROWS, call, exact, reverse
from toolgym import ChatEnv, InfrastructureError, InputError, Verdict


def started(**kwargs):
    env = ChatEnv(**{"data": ROWS, "verifier": exact, "tools": [reverse], **kwargs})
    env.reset(seed=0)
    return env


def test_an_episode_with_a_text_call():
    env = gym.make("test/Reverse-v0")
    messages, info = env.reset(options={"index": 1})
    assert messages == [{"role": "user", "content": "Say héllo backwards."}]
    assert [tool["function"]["name"] for tool in info["tools"]] == ["reverse"]
    assert env.step(call("reverse", text="héllo")) == (
        [{"role": "tool", "tool_call_id": "call_1_0", "content": "olléh"}],
        0.0,
        False,
        False,
        {"tool_calls": 1, "tool_errors": 0},
    )
    assert env.step("olléh")[:4] == ([], 1.0, True, False)


def test_native_calls_are_answered_in_order_under_their_ids():
    calls = [
        {"id": "x", "type": "function", "function": {"name": "reverse", "arguments": '{"text": "ab"}'}},
        {"id": "y", "type": "function", "function": {"name": "reverse", "arguments": {"text": "cd"}}},
    ]
    messages, *_ = started().step({"role": "assistant", "content": None, "tool_calls": calls})
    assert [(message["tool_call_id"], message["content"]) for message in messages] == [
        ("x", "ba"),
        ("y", "dc"),
    ]


def test_a_call_beside_an_answer_is_not_graded():
    _, reward, terminated, *_ = started(verifier=lambda *_: True).step("cba " + call("reverse", text="a"))
    assert (reward, terminated) == (0.0, False)


def test_without_tools_a_call_is_just_text():
    text = call("reverse", text="a")
    assert started(tools=[], verifier=lambda response, _: response == text).step(text)[1:3] == (1.0, True)


def test_the_turn_limit_truncates_and_an_answer_on_the_last_turn_counts():
    for last, expected in [(call("reverse", text="a"), (0.0, False, True)), ("cba", (1.0, True, False))]:
        env = started(max_turns=2)
        env.step(call("reverse", text="a"))
        assert env.step(last)[1:4] == expected


def test_a_finished_episode_cannot_be_paid_twice():
    env = started()
    env.step("cba")
    with pytest.raises(gym.error.ResetNeeded):
        env.step("cba")


def test_rows_come_in_order_from_the_seed_with_duplicates():
    env = ChatEnv([*ROWS, ROWS[0]], verifier=exact)
    assert [env.reset()[1]["index"] for _ in range(5)] == [0, 1, 2, 3, 0]
    assert [env.reset(seed=6)[1]["index"], env.reset()[1]["index"]] == [2, 3]


def test_a_generator_depends_on_split_and_index_alone():
    def first(split, **reset):
        return ChatEnv(lambda rng, split: {"question": rng.random()}, verifier=exact, split=split).reset(
            **reset
        )

    messages, info = first("train", seed=5)
    assert first("train", options={"index": info["index"]})[0] == messages
    assert first("test", options={"index": info["index"]})[0] != messages
    assert first("train", seed=6)[0] != messages


@pytest.mark.parametrize(
    "options", [{"index": 3}, {"index": -1}, {"index": "1"}, {"index": True}, {"idx": 0}]
)
def test_bad_reset_options_are_refused(options):
    with pytest.raises(InputError, match="index"):
        started().reset(options=options)


@pytest.mark.parametrize("action", [None, 5, b"x", {"role": "user", "content": "x"}, {"content": "x"}])
def test_an_action_outside_the_space_is_the_callers_error(action):
    with pytest.raises(InputError, match="an action is text"):
        started().step(action)


@pytest.mark.parametrize(
    ("result", "reward"),
    [(True, 1.0), (0, 0.0), (np.True_, 1.0), (np.float32(0.5), 0.5), (Verdict(-1), -1.0)],
)
def test_every_kind_of_score_becomes_a_float(result, reward):
    paid = started(verifier=lambda *_: result).step("x")[1]
    assert (paid, type(paid)) == (reward, float)


@pytest.mark.parametrize("result", [math.nan, math.inf, None, "1", [1], Verdict(math.nan)])
def test_a_score_that_is_no_finite_number_is_never_a_reward(result):
    with pytest.raises(InfrastructureError, match="finite number"):
        started(verifier=lambda *_: result).step("x")


def test_a_crashing_verifier_is_never_a_reward():
    with pytest.raises(InfrastructureError, match=r"data\[0\]: ZeroDivisionError"):
        started(verifier=lambda *_: 1 / 0).step("x")


def test_a_field_that_the_verifier_misses_is_named():
    with pytest.raises(InputError, match=r"^data\[0\] has no field 'label'; it has question, answer$"):
        started(verifier=lambda _, task: task["label"]).step("x")


def test_async_verifiers_and_tools_share_one_loop_even_inside_another():
    threads = set()

    async def wait(seconds: float) -> str:
        threads.add(threading.current_thread())
        await asyncio.sleep(seconds)
        return "waited"

    async def verifier(response, task):
        return Verdict(0.25, await wait(0))

    async def play():
        env = started(verifier=verifier, tools=[wait])
        return env.step(call("wait", seconds=0))[0][0]["content"], env.step("x")

    result, (_, reward, _, _, info) = asyncio.run(play())
    assert (result, reward, info["reason"], len(threads)) == ("waited", 0.25, "waited", 1)


def test_a_stateful_task_pays_each_turn_and_starts_afresh():
    env = gym.make("test/Countdown-v0")
    for _ in range(2):
        env.reset()
        assert [env.step(text)[1:3] for text in "3x1"] == [(1.0, False), (0.0, False), (1.0, True)]


def test_end_follows_each_begin_once_however_the_episode_ends():
    events = []

    class Holding(ChatEnv):
        def begin(self, task):
            events.append("(")
            return "Hello."

        def end(self):
            events.append(")")

    env = Holding(ROWS, verifier=lambda response, _: 1 / int(response))
    env.reset()
    env.reset()
    env.step("1")
    assert "".join(events) == "()()"
    env.reset()
    with pytest.raises(InfrastructureError):
        env.step("0")
    assert "".join(events) == "()()()"
    env.reset()
    env.close()
    env.close()
    assert "".join(events) == "()()()()"


def test_changing_what_was_returned_changes_no_later_episode():
    env = ChatEnv([{"prompt": [{"role": "user", "content": "hi"}]}], verifier=exact, tools=[reverse])
    messages, info = env.reset()
    messages[0]["content"] = info["tools"][0]["function"]["name"] = "changed"
    assert env.messages == [{"role": "user", "content": "hi"}]
    messages, info = env.reset()
    assert (messages[0]["content"], info["tools"][0]["function"]["name"]) == ("hi", "reverse")


def test_the_system_prompt_solution_and_rendering():
    env = started(system_prompt="Be brief.", render_mode="ansi")
    assert env.solution() == "cba"
    assert started(solution=lambda task: task["answer"].upper()).solution() == "CBA"
    env.step("cba")
    assert env.render() == "system: Be brief.\nuser: Say abc backwards.\nassistant: cba"


def test_lone_surrogates_never_leave_the_env():
    env = started(data=[{"question": "a\ud800"}])
    assert env.reset()[0][0]["content"] == "a?"
    assert env.step(call("reverse", text="\ud800b"))[0][0]["content"].encode()


@pytest.mark.parametrize(
    "kwargs", [{"verifier": None}, {"split": "dev"}, {"max_turns": 0}, {"data": {"a": 1}}]
)
def test_bad_arguments_are_named(kwargs):
    with pytest.raises(InputError, match=next(iter(kwargs))):
        started(**kwargs)


def test_spaces_take_any_unicode_and_nothing_else():
    assert all(text in toolgym.ReplySpace() for text in ("", " ", "é中🙂\x00"))
    assert [{"role": "user", "content": "中"}] in toolgym.MessagesSpace()
    for wrong in ("text", [{"role": "user"}], [{"role": [], "content": ""}], [{"role": "x", "content": ""}]):
        assert wrong not in toolgym.MessagesSpace()
    assert toolgym.ReplySpace(seed=1).sample() == toolgym.ReplySpace(seed=1).sample()
