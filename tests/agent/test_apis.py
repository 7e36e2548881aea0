"""Chat Completions, Responses and Messages, through real clients with their default settings."""

import asyncio
import json

import anthropic
import gymnasium as gym
import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toolgym
from scripted import Scripted, assert_exact, scripted_policy
from support import ROWS, call, exact, make_tokenizer, real_template, reverse
from toolgym import InfrastructureError, InputError
from toolgym.concurrency import start_task
from toolgym_agent import AgentEnv, Proxy, Renderer, TokenPolicy, rollout
from toolgym_agent.serving.http import parse_json
from toolgym_agent.serving.messages import MessagesRequest
from toolgym_agent.serving.responses import ResponsesRequest

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TURNS = [
    f"<think>\nFirst.\n</think>\n\n{call('reverse', text='ab')}",
    f"<think>\nSecond.\n</think>\n\nOnce more.\n{call('reverse', text='abc')}\n{call('reverse', text='é')}",
    "<think>\nThird.\n</think>\n\ncba",
]

toolgym.register("test/Apis-v0", AgentEnv, data=ROWS, verifier=exact)


@pytest.fixture(autouse=True)
def nothing_is_sent_elsewhere(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "LITELLM_LOCAL_MODEL_COST_MAP"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def thinking(replies, template="qwen3"):
    tokenizer = make_tokenizer(real_template(template))
    return TokenPolicy(Scripted(tokenizer, replies), Renderer(tokenizer), context_length=10_000)


async def play(agent, policy, **kwargs):
    (episode,) = await rollout(gym.make_vec("test/Apis-v0", 1, agent=agent, **kwargs), policy)
    return episode


def sdk_agent(client, **settings):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent("speller", instructions="Spell.", tools=[agents.function_tool(reverse)], **settings)
    return agent, agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))


async def agents_sdk(question, base_url, streams):
    import agents

    async with openai.AsyncOpenAI(base_url=base_url) as client:
        agent, config = sdk_agent(client)
        if not streams:
            return (await agents.Runner.run(agent, question, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, question, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


def pydantic_ai(model):
    async def run(question, base_url, streams):
        from pydantic_ai import Agent

        async def listen(_, events):
            async for _ in events:
                pass

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPENAI_BASE_URL", base_url)
            patch.setenv("ANTHROPIC_BASE_URL", base_url)
            agent = Agent(model, instructions="Spell.", tools=[reverse])
        async with agent:
            return (await agent.run(question, event_stream_handler=listen if streams else None)).output

    return run


def langchain(**settings):
    async def run(question, base_url, streams):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        agent = create_agent(
            ChatOpenAI(model="policy", base_url=base_url, streaming=streams, **settings), [reverse]
        )
        return (await agent.ainvoke({"messages": [("user", question)]}))["messages"][-1].text

    return run


def litellm(model):
    async def run(question, base_url, streams):
        import litellm

        tools = [{"type": "function", "function": {"name": "reverse", "parameters": SCHEMA}}]
        messages = [{"role": "user", "content": question}]
        while True:
            reply = await litellm.acompletion(model, messages, tools=tools, base_url=base_url, stream=streams)
            reply = litellm.stream_chunk_builder([chunk async for chunk in reply]) if streams else reply
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content
            for own in message.tool_calls:
                result = reverse(**json.loads(own.function.arguments))
                messages.append({"role": "tool", "tool_call_id": own.id, "content": result})

    return run


async def anthropic_sdk(question, base_url, streams):
    @anthropic.beta_async_tool(name="reverse")
    async def tool(text: str) -> str:
        """Reverse a text."""
        return reverse(text)

    async with anthropic.AsyncAnthropic(base_url=base_url) as client:
        messages = [{"role": "user", "content": question}]
        runner = client.beta.messages.tool_runner(
            model="policy", max_tokens=500, system="Spell.", messages=messages, tools=[tool], stream=streams
        )
        return (await runner.until_done()).content[-1].text


CLIENTS = {
    "agents": agents_sdk,
    "pydantic-ai": pydantic_ai("openai:policy"),
    "pydantic-ai on chat": pydantic_ai("openai-chat:policy"),
    "pydantic-ai on messages": pydantic_ai("anthropic:policy"),
    "langchain": langchain(),
    "langchain on responses": langchain(use_responses_api=True),
    "litellm": litellm("openai/policy"),
    "litellm on messages": litellm("anthropic/policy"),
    "anthropic": anthropic_sdk,
}


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", CLIENTS)
async def test_three_turns_of_a_thinking_model_are_one_branch(name, streams):
    async def agent(task, base_url):
        return await CLIENTS[name](task["question"], base_url, streams)

    trained = await play(agent, first := thinking(TURNS))
    async with Proxy(second := thinking(TURNS)) as proxy:
        with proxy.episode() as recording:
            # On the loop of the first run, since LangChain keeps its connections.
            assert await asyncio.wrap_future(start_task(agent(ROWS[0], recording.base_url))) == "cba"
    assert trained.reward == 1
    for episode, policy in ((trained, first), (recording.trajectory, second)):
        assert (len(episode.rewards), len(episode.branches), episode.tool_calls) == (3, 1, 3)
        assert_exact(episode, policy.sampler)
    assert first.sampler.prompts == second.sampler.prompts


async def test_a_thought_that_the_prompt_opens_is_kept_apart_too():
    function = (
        "<tool_call>\n<function=reverse>\n<parameter=text>\nab\n</parameter>\n</function>\n</tool_call>"
    )
    policy = thinking([f"First.\n</think>\n\n{function}"] * 2 + ["Third.\n</think>\n\ncba"], "qwen3_5_think")
    episode = await play(lambda task, base_url: anthropic_sdk("Hi", base_url, False), policy)
    assert (episode.reward, len(episode.branches)) == (1, 1)
    assert_exact(episode, policy.sampler)


async def test_reasoning_goes_out_in_each_apis_field_and_is_taken_back():
    async with (
        Proxy(policy := thinking(TURNS[2:] * 6)) as proxy,
        openai.AsyncOpenAI(base_url=proxy.base_url) as first,
        anthropic.AsyncAnthropic(base_url=proxy.base_url.removesuffix("/v1")) as second,
    ):
        chat = (await first.chat.completions.create(model="m", messages=HELLO)).choices[0].message
        response = await first.responses.create(model="m", input="Hello")
        message = await second.messages.create(model="m", messages=HELLO, max_tokens=99)
        thoughts = chat.reasoning_content, response.output[0].content[0].text, message.content[0].thinking
        assert thoughts == ("Third.",) * 3
        assert (chat.content, response.output_text, message.content[1].text) == ("cba",) * 3
        openai.types.responses.Response.model_validate(response.to_dict())
        anthropic.types.Message.model_validate(message.to_dict())
        # After a tool's result, this template shows the reasoning.
        result = {"type": "function_call_output", "call_id": "a", "output": "x"}
        await first.responses.create(model="m", input=[*HELLO, *response.output, result])
        result = {"role": "tool", "tool_call_id": "a", "content": "x"}
        await first.chat.completions.create(model="m", messages=[*HELLO, chat, result])
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "x"}]}
        said = {"role": "assistant", "content": message.content}
        await second.messages.create(model="m", messages=[*HELLO, said, result], max_tokens=99)
    (prompt,) = {policy.renderer.decode(own) for own in policy.sampler.prompts[3:]}
    assert "<think>\nThird.\n</think>\n\ncba" in prompt


async def test_typed_output_parses_and_a_bad_reply_can_be_a_low_reward():
    import agents
    import pydantic

    class Spelling(pydantic.BaseModel):
        word: str

    async def agent(task, base_url):
        async with openai.AsyncOpenAI(base_url=base_url) as client:
            own, config = sdk_agent(client, output_type=Spelling)
            return (await agents.Runner.run(own, "Hi", run_config=config)).final_output.word

    assert (await play(agent, policy := thinking(['<think>\nHm.\n</think>\n\n{"word": "cba"}']))).reward == 1
    assert '"word"' in policy.renderer.decode(policy.sampler.prompts[0])
    with pytest.raises(InfrastructureError, match="ModelBehaviorError"):
        await play(agent, thinking(["cba"] * 9))
    episode = await play(
        agent, thinking(["cba"]), model_errors=["agents:ModelBehaviorError"], error_reward=-1
    )
    assert (episode.reward, "raised ModelBehaviorError" in episode.reason) == (-1, True)
    with pytest.raises(InputError, match="particular exception"):
        gym.make("test/Apis-v0", agent=agent, model_errors=[Exception])


async def test_an_agent_that_returns_its_sdks_object_is_warned(caplog):
    async def agent(task, base_url):
        async with anthropic.AsyncAnthropic(base_url=base_url) as client:
            return await client.messages.create(model="m", messages=HELLO, max_tokens=9)

    assert (await play(agent, scripted_policy(["cba"]))).reward == 0
    assert "returned a Message" in caplog.text


async def test_counts_stops_and_limits():
    async def agent(task, base_url):
        async with (
            anthropic.AsyncAnthropic(base_url=base_url) as own,
            openai.AsyncOpenAI(base_url=base_url) as other,
        ):
            asked = {"model": "m", "messages": HELLO}
            counts = [(await own.messages.count_tokens(**asked)).input_tokens]
            counts.append((await other.responses.input_tokens.count(model="m", input=HELLO)).input_tokens)
            stopped = await own.messages.create(**asked, max_tokens=99, stop_sequences=["x", "END"])
            cut = await own.messages.create(**asked, max_tokens=2)
            incomplete = await other.responses.create(model="m", input=HELLO, max_output_tokens=2)
        assert [*counts, stopped.usage.input_tokens] == [len(policy.sampler.prompts[0])] * 3
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
            "12",
            "stop_sequence",
            "END",
        )
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
        assert (incomplete.status, incomplete.output_text) == ("incomplete", "12")
        return "cba"

    assert (await play(agent, policy := scripted_policy(["12END"] * 3))).reward == 1
    async with Proxy(policy := scripted_policy(["12END"] * 3)) as proxy:
        await agent(None, proxy.base_url)


@pytest.mark.slow
@pytest.mark.parametrize("size", [600, 60_000])
async def test_clients_recognise_an_overflow(size):
    import litellm

    messages = [{"role": "user", "content": "x" * size}]
    async with (
        Proxy(scripted_policy([], context=500)) as proxy,
        openai.AsyncOpenAI(base_url=proxy.base_url) as own,
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            await own.responses.create(model="m", input=messages)
        assert refusal.value.code == "context_length_exceeded"
        for model in ("openai/policy", "anthropic/policy"):
            with pytest.raises(litellm.ContextWindowExceededError):
                await litellm.acompletion(model, messages, base_url=proxy.base_url)


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"input": "a", "previous_response_id": "b"}, "whole history"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ("responses", {"input": IMAGE}, "input_text"),
        ("responses", {"input": "a", "tool_choice": {"type": "function", "name": "b"}}, "one of the tools"),
        ("messages", {"messages": IMAGE}, "image.source"),
        (
            "messages",
            {"messages": HELLO, "tools": [{"type": "bash_20250124", "name": "bash"}]},
            "tools.0.type",
        ),
    ],
)
async def test_what_is_not_served_is_refused(path, body, cause):
    async with Proxy(scripted_policy([])) as proxy, httpx.AsyncClient(verify=False) as http:
        refusal = await http.post(f"{proxy.base_url}/{path}", json=body)
    assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (400, True), refusal.text


KINDS = "user assistant message text thinking tool_use tool_result reasoning function_call"
WORDS = st.sampled_from(KINDS.split())
KEYS = "type role content text thinking id name input tool_use_id call_id arguments output summary"
ITEMS = st.recursive(
    WORDS | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=12,
)


@given(st.lists(st.fixed_dictionaries({"role": WORDS, "content": ITEMS}) | ITEMS, max_size=3))
def test_any_history_is_read_or_refused(items):
    for shape, key in ((ResponsesRequest, "input"), (MessagesRequest, "messages")):
        try:
            messages = parse_json(json.dumps({key: items}).encode(), shape).as_chat().conversation()
        except InputError:
            continue
        assert all(isinstance(message["content"], str) for message in messages)
