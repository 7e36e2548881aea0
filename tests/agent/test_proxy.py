"""Existing agents, through the real `openai` client and the OpenAI Agents SDK."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import gymnasium as gym
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolgym
from scripted import Says, assert_exact, scripted_policy
from support import ROWS, call, eventually, exact, reverse
from toolgym import InfrastructureError, InputError, ModelUser, SimulatedUser
from toolgym.chat.threads import Threads
from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject
from toolgym_agent import AgentEnv, Budget, Proxy, StopReason, rollout

sys.path.append(str(Path(__file__).parents[2] / "examples"))

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "reverse", "parameters": {"type": "object"}}}]
KEY = "a-key-of-enough-length"

toolgym.register("test/Agent-v0", AgentEnv, data=ROWS, verifier=exact)


def client(base_url, key="none"):
    return openai.AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0)


async def ask(base_url, messages, **more):
    async with client(base_url) as own:
        return (await own.chat.completions.create(model="policy", messages=messages, **more)).choices[0]


async def play(agent, replies, budget=None, **kwargs):
    policy = scripted_policy(replies)
    (episode,) = await rollout(gym.make_vec("test/Agent-v0", 1, agent=agent, **kwargs), policy, budget=budget)
    return episode, policy.sampler


async def tool_user(task, base_url):
    messages = [{"role": "user", "content": task["question"]}]
    while (reply := (await ask(base_url, messages, tools=TOOLS)).message).tool_calls:
        messages.append(reply)
        for each in reply.tool_calls:
            result = reverse(**json.loads(each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    return reply.content


async def test_an_agents_calls_merge_into_one_sequence_of_exact_tokens():
    episode, sampler = await play(
        tool_user, [call("reverse", text="ab") * 2, call("reverse", text="abc"), "cba"]
    )
    assert (episode.rewards, episode.tool_calls, len(episode.branches)) == ([0.0, 0.0, 1.0], 3, 1)
    assert_exact(episode, sampler)


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_runs_unchanged(streamed):
    import agents

    agents.set_tracing_disabled(True)

    async def run(task, base_url):
        async with client(base_url) as own:
            model = agents.OpenAIChatCompletionsModel("policy", own)
            agent = agents.Agent(
                "speller", instructions="Spell.", model=model, tools=[agents.function_tool(reverse)]
            )
            if not streamed:
                return (await agents.Runner.run(agent, task["question"])).final_output
            result = agents.Runner.run_streamed(agent, task["question"])
            async for _ in result.stream_events():
                pass
            return result.final_output

    episode, sampler = await play(run, [f"Let me see.\n{call('reverse', text='abc')}", "cba"])
    assert (episode.reward, len(episode.branches), episode.messages[-2]["content"]) == (1.0, 1, "cba")
    assert_exact(episode, sampler)


async def test_a_rewritten_history_is_a_new_branch_and_an_old_one_can_go_on():
    async def run(task, base_url):
        first = (await ask(base_url, HELLO)).message
        await ask(base_url, [*HELLO, {"role": "assistant", "content": "Something else"}, *HELLO])
        return (await ask(base_url, [*HELLO, first, *HELLO])).message.content

    episode, sampler = await play(run, ["ab", "two", "cba"])
    assert (episode.reward, [sorted({*branch.turns}) for branch in episode.branches]) == (1.0, [[0, 2], [1]])
    assert_exact(episode, sampler)


async def test_calls_that_come_together_are_each_trained_once():
    async def run(task, base_url):
        await asyncio.gather(*(ask(base_url, [{"role": "user", "content": word}]) for word in "xyz"))
        return "cba"

    episode, sampler = await play(run, "123")
    assert (episode.reward, len(episode.branches)) == (1.0, 3)
    assert_exact(episode, sampler)


async def test_a_blocking_agent_hears_of_its_own_limit():
    def run(task, base_url):
        with openai.OpenAI(base_url=base_url, api_key="none") as own:
            choice = own.chat.completions.create(model="x", messages=HELLO, max_tokens=3).choices[0]
        return choice.message.content * (choice.finish_reason == "length")

    assert (await play(run, ["cbacba"]))[0].reward == 1.0


async def test_an_agent_that_never_stops_is_cancelled():
    ended = []

    async def run(task, base_url):
        try:
            while True:
                await ask(base_url, HELLO)
        finally:
            ended.append(base_url)

    episode, _ = await play(run, "123", max_turns=3)
    assert (episode.stop, episode.reward, len(ended)) == (StopReason.TURN_LIMIT, 0.0, 1)
    with pytest.raises(openai.NotFoundError):
        await ask(ended[0], HELLO)


async def test_an_agent_that_hangs_meets_the_deadline():
    async def run(task, base_url):
        await ask(base_url, HELLO)
        await asyncio.sleep(600)

    assert (await play(run, ["Hi"], Budget(max_seconds=2)))[0].stop is StopReason.TIME_LIMIT
    with pytest.raises(InfrastructureError, match="before it asked"):
        await play(lambda task, base_url: asyncio.sleep(600), [], Budget(max_seconds=0.05))


async def test_the_deadline_does_not_break_off_an_agents_verifier():
    async def run(task, base_url):
        await ask(base_url, HELLO, tools=TOOLS)

    async def slow(response, task):
        return await asyncio.sleep(2.1, True)

    assert (await play(run, [call("reverse")], Budget(max_seconds=2), verifier=slow))[0].reward == 1.0


def test_a_reply_that_the_agent_stopped_waiting_for_is_no_reward():
    async def run(task, base_url):
        with contextlib.suppress(openai.APITimeoutError):
            await ask(base_url, HELLO, timeout=1)
        return ""

    env = gym.make("test/Agent-v0", agent=run)
    env.reset()
    assert eventually(env.unwrapped._question.reply.cancelled)
    with pytest.raises(InfrastructureError, match="gave up waiting"):
        env.step("cba")


async def stopping(task, base_url):
    first = (await ask(base_url, HELLO, stop="END")).message
    await ask(base_url, [*HELLO, first, *HELLO], stop="END")


async def test_a_stop_string_is_neither_graded_nor_a_rewrite():
    episode, sampler = await play(stopping, ["ab END", "cbaEND"])
    assert (episode.reward, len(episode.branches)) == (1.0, 1)
    assert_exact(episode, sampler)
    async with Proxy(scripted_policy(["ab END", "cbaEND"])) as proxy:
        with proxy.episode() as recording:
            await stopping(None, recording.base_url)
    assert len(recording.trajectory.branches) == 1


@pytest.mark.parametrize("failure", [OSError("the disk is gone"), SystemExit("the disk is gone")])
async def test_an_agents_crash_is_no_reward(failure):
    async def run(task, base_url):
        await ask(base_url, HELLO)
        raise failure

    with pytest.raises(InfrastructureError, match="the disk is gone"):
        await play(run, "123")


async def test_a_group_judge_scores_an_agent():
    def longest(conversations, task):
        return [len(conversation[-1]["content"]) for conversation in conversations]

    envs = gym.make_vec("test/Agent-v0", 1, agent=tool_user, verifier=None, group_verifier=longest)
    episodes = await rollout(envs, scripted_policy(["x", "xyz"]), group_size=2)
    assert [episode.reward for episode in episodes] == [1.0, 3.0]


async def test_many_agents_keep_to_their_own_episodes():
    policy = Says(lambda episode: episode.messages[0]["content"].split()[1][::-1])
    episodes = await rollout(
        gym.make_vec("test/Agent-v0", 12, agent=tool_user), policy, range(3), group_size=8
    )
    assert [episode.reward for episode in episodes] == [1.0] * 24


@pytest.mark.parametrize("check", checks_of(Subject("")))
def test_the_example_agent_is_a_conformant_task(check):
    checks_of(Subject("openai_agent:me/Agent-v0"))[check]()


async def test_the_proxy_records_an_episode_and_streams():
    policy = scripted_policy([call("reverse", text="ab"), "ba", "unrecorded"])
    async with Proxy(policy) as proxy:
        with proxy.episode() as recording:
            async with (
                client(recording.base_url) as own,
                own.chat.completions.stream(model="policy", messages=HELLO, tools=TOOLS) as stream,
            ):
                (made,) = (await stream.get_final_completion()).choices[0].message.tool_calls
            assert (made.function.name, json.loads(made.function.arguments)) == ("reverse", {"text": "ab"})
            said = {"role": "assistant", "tool_calls": [made.model_dump()]}
            result = {"role": "tool", "tool_call_id": made.id, "content": "ba"}
            await ask(recording.base_url, [*HELLO, said, result], tools=TOOLS)
            episode = recording.finish(0.5)
        assert (episode.rewards, len(episode.branches)) == ([0.0, 0.5], 1)
        assert (await ask(proxy.base_url, HELLO, stop="cord")).message.content == "unre"
    del policy.sampler.prompts[2], policy.sampler.replies[2]
    assert_exact(episode, policy.sampler)


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"content": b"{"}, 400, "JSON"),
        ({"json": {"messages": []}}, 400, "messages"),
        ({"json": {"messages": [{"role": "king", "content": ""}]}}, 400, "known role"),
        ({"json": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}}, 400, "data URL"),
        ({"json": {"messages": HELLO, "n": 2}}, 400, "n must be 1"),
        ({"json": {"messages": HELLO, "logprobs": True}}, 400, "logprobs"),
        ({"json": {"messages": HELLO, "temperature": -1}}, 400, "temperature"),
        ({"json": {"messages": HELLO, "tools": [{}]}}, 400, "function with a name"),
        ({"json": {"messages": HELLO * 100}}, 400, "maximum context length"),
        ({"content": b" " * (64 * 2**20 + 1)}, 413, "at most"),
        ({"json": {"messages": HELLO}, "headers": {"Origin": "http://localhost"}}, 403, "localhost"),
        ({"json": {"messages": HELLO}, "headers": {"Host": "rebound.invalid"}}, 403, "localhost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_and_records_nothing(request_, status, cause):
    async with Proxy(scripted_policy(["Hi"], context=500)) as proxy, httpx.AsyncClient(verify=False) as http:
        with proxy.episode() as recording:
            refusal = await http.post(f"{recording.base_url}/chat/completions", **request_)
            assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (status, True)
            await http.post(f"{recording.base_url}/chat/completions", json={"messages": HELLO})
            assert [message["content"] for message in recording.finish(1).messages] == ["Hello", "Hi"]


async def test_only_loopback_needs_no_key():
    with pytest.raises(InputError, match="TOOLGYM_API_KEY"):
        Proxy(scripted_policy([]), host="0.0.0.0")
    async with Proxy(scripted_policy(["Hi"]), key=KEY) as proxy, client(proxy.base_url, KEY) as own:
        with pytest.raises(openai.AuthenticationError):
            await ask(proxy.base_url, HELLO)
        assert [model.id async for model in own.models.list()] == ["policy"]


async def test_a_model_plays_the_user_and_sees_only_its_persona():
    person = scripted_policy(["The word is abc.", "[DONE]"])
    rows = [{"question": "Spell my word backwards.", "persona": "Your word is abc.", "answer": "SECRET"}]
    replies = iter(["Which?", "SECRET"])
    async with Proxy(person) as proxy:
        user = ModelUser(proxy.base_url, "policy")
        envs = gym.make_vec(
            "test/Reverse-v0", 1, data=rows, slot_wrappers=[lambda env: SimulatedUser(env, user)]
        )
        (episode,) = await rollout(envs, Says(lambda episode: next(replies)))
    assert (episode.rewards, episode.messages[2]["content"]) == ([0.0, 1.0], "The word is abc.")
    first_prompt = person.renderer.decode(person.sampler.prompts[0])
    assert ("Your word is abc." in first_prompt, "SECRET" in first_prompt) == (True, False)


@given(st.lists(st.tuples(st.integers(0, 3), st.text(max_size=3), st.booleans()), max_size=20))
def test_a_request_continues_only_a_conversation_that_it_repeats(requests):
    threads, histories, conversations = Threads(), {}, {}
    for turn, (agent, text, rewrites) in enumerate(requests):
        before = [] if rewrites else histories.get(agent, [])
        news = [{"role": "user", "content": text}]
        placed = threads.place(before + news, [])
        assert placed.news == news
        assert conversations.get(placed.conversation, []) == before
        threads.note_reply(placed, reply := {"role": "assistant", "content": f"reply {turn}"})
        histories[agent] = conversations[placed.conversation] = [*before, *news, reply]
