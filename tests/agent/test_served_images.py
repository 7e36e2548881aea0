"""Images through the three APIs, with their real clients, and from the endpoint policy."""

import asyncio
import base64
import json
import socket
import threading

import anthropic
import gymnasium as gym
import httpx
import openai
import pytest

import toolgym
from scripted import Scripted, assert_exact, scripted_policy
from support import call, exact
from toolgym.chat import images
from toolgym.chat.messages import content_text, image_urls
from toolgym_agent import (
    AgentEnv,
    Budget,
    EndpointPolicy,
    Proxy,
    StopReason,
    TokenPolicy,
    Trajectory,
    rollout,
)
from toolgym_agent.image_tokens import NoVisionError, content_keys, images_in
from toolgym_cli.policies import local_policy
from toolgym_trainer.modeling.pretrained import inspect_model
from vision import noise, saying

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "Hello"}]
NO_ARGUMENTS = {"type": "object", "properties": {}}
LOOK = {"name": "look", "parameters": NO_ARGUMENTS}
TOOLS = [{"type": "function", "function": LOOK}]
TURNS = [call("look"), "Done."]

toolgym.register("test/SeeingAgent-v0", AgentEnv, verifier=exact)


def url(seed, *size):
    return toolgym.image_part(noise(seed, *size))["image_url"]["url"]


def shown(tokens):
    return [image.file.url for image in images_in(tokens)]


@pytest.fixture
def seeing(seeing_model):
    pretrained = inspect_model(seeing_model("qwen3_vl"))

    def make(replies, context=5000):
        return TokenPolicy(
            Scripted(pretrained.tokenizer, replies), pretrained.renderer(), context_length=context
        )

    return make


def chat_image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def responses_image(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def messages_image(url):
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "image", "source": inline if url.startswith("data:") else {"type": "url", "url": url}}


async def by_chat(base_url, first, second, streams):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        history = [{"role": "user", "content": [chat_image(first), {"type": "text", "text": "What?"}]}]
        while True:
            request = {"model": "policy", "messages": history, "tools": TOOLS}
            reply = await client.chat.completions.create(**request, stream=streams)
            message = (
                [chunk async for chunk in reply][-2].choices[0].delta if streams else reply.choices[0].message
            )
            if not message.tool_calls:
                return message.content
            result = {
                "role": "tool",
                "tool_call_id": message.tool_calls[0].id,
                "content": [chat_image(second)],
            }
            history += [message.model_dump(), result]


async def by_responses(base_url, first, second, streams):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        history = [
            {"role": "user", "content": [responses_image(first), {"type": "input_text", "text": "What?"}]}
        ]
        while True:
            request = {"model": "policy", "input": history, "tools": [{"type": "function", **LOOK}]}
            reply = await client.responses.create(**request, stream=streams)
            reply = [event async for event in reply][-1].response if streams else reply
            if (last := reply.output[-1]).type != "function_call":
                return reply.output_text
            result = {
                "type": "function_call_output",
                "call_id": last.call_id,
                "output": [responses_image(second)],
            }
            history += [*reply.output, result]


async def by_messages(base_url, first, second, streams):
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key="none") as client:
        history = [{"role": "user", "content": [messages_image(first), {"type": "text", "text": "What?"}]}]
        tools = [{"name": "look", "input_schema": NO_ARGUMENTS}]
        while True:
            request = {"model": "policy", "messages": history, "tools": tools, "max_tokens": 200}
            if streams:
                async with client.messages.stream(**request) as stream:
                    reply = await stream.get_final_message()
            else:
                reply = await client.messages.create(**request)
            if (last := reply.content[-1]).type != "tool_use":
                return last.text
            result = {"type": "tool_result", "tool_use_id": last.id, "content": [messages_image(second)]}
            history += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]


CLIENTS = pytest.mark.parametrize("client", [by_chat, by_responses, by_messages])
REFUSALS = openai.BadRequestError, anthropic.BadRequestError


@CLIENTS
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("server", ["proxy", "env"])
async def test_a_prompts_and_a_results_images_make_one_exact_branch(
    seeing, tmp_path, client, streams, server
):
    async def agent(task, base_url):
        (part,) = task["image_parts"]
        return await client(base_url, part["image_url"]["url"], url(1, 16, 32), streams)

    policy = seeing(TURNS)
    if server == "proxy":
        async with Proxy(policy) as proxy:
            with proxy.episode() as recording:
                answer = await agent({"image_parts": [chat_image(url(0))]}, recording.base_url)
                episode = recording.finish(float(answer == "Done."))
    else:
        (tmp_path / "0.png").write_bytes(images.read_image(url(0)).data())
        (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"image": "0.png", "answer": "Done."}))
        (episode,) = await rollout(gym.make_vec("test/SeeingAgent-v0", 1, data=rows, agent=agent), policy)
    (branch,) = episode.branches
    assert_exact(episode, policy.sampler)
    assert episode.reward == 1
    assert shown(branch.tokens) == image_urls(episode.messages) == [url(0), url(1, 16, 32)]
    last = policy.sampler.prompts[-1]
    assert content_keys(branch.tokens[: len(last)]) == content_keys(last)


@pytest.mark.parametrize("images", [True, False])
async def test_an_agent_gets_its_rows_images_and_a_damaged_one_costs_its_row(seeing, images):
    async def agent(task, base_url):
        given.append(task["image_parts"])
        async with httpx.AsyncClient(verify=False) as http:
            await http.post(f"{base_url}/chat/completions", json={"messages": HELLO})

    rows = [{"images": [noise(0), noise(1)]}, {"prompt": said("user", chat_image(url(2)))}, {"image": b"no"}]
    given, data = [], [row | {"answer": "Hi"} for row in rows + rows[:1] * 9]
    envs = gym.make_vec("test/SeeingAgent-v0", 1, data=data, agent=agent, images=images)
    episodes = await rollout(envs, seeing(["Hi"] * 12), range(12))
    assert given[:2] == ([[*map(chat_image, (url(0), url(1)))], [chat_image(url(2))]] if images else [[], []])
    assert [episode.reward for episode in episodes] == [1, 1, None if images else 1, *[1] * 9]
    assert not image_urls(episodes[0].messages)  # the agent did not send them


async def test_histories_that_differ_only_in_an_image_are_kept_apart(seeing):
    async with Proxy(policy := seeing(["Same."] * 4)) as proxy, httpx.AsyncClient(verify=False) as http:
        with proxy.episode() as recording:
            for more in ([], [{"role": "assistant", "content": "Same."}, *HELLO]):
                for seed in (0, 1):
                    body = {"messages": [saying("user", noise(seed), "What?"), *more]}
                    (await http.post(f"{recording.base_url}/chat/completions", json=body)).raise_for_status()
            episode = recording.finish(1)
    assert [shown(branch.tokens) for branch in episode.branches] == [[url(0)], [url(1)]]
    assert [shown(prompt) for prompt in policy.sampler.prompts] == [[url(0)], [url(1)]] * 2


@CLIENTS
async def test_bad_images_are_refused_and_nothing_is_fetched(seeing, tmp_path, client):
    noise(0).save(file := tmp_path / "0.png")
    too_large = "data:image/png;base64," + base64.b64encode(bytes(images.MAX_IMAGE_BYTES + 1)).decode()
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        causes = {
            f"http://127.0.0.1:{elsewhere.getsockname()[1]}/0.png": "no URL",
            str(file): "no URL",
            file.as_uri(): "no URL",
            url(0)[:422]: "cannot be decoded",
            too_large: "at most 20 MiB",
            url(0, 900, 2): "processor refused",
        }
        async with Proxy(seeing(["Hi"])) as proxy:
            for bad, cause in causes.items():
                with pytest.raises(REFUSALS, match=cause):
                    await client(proxy.base_url, bad, None, False)
            assert await client(proxy.base_url, url(0), None, False) == "Hi"
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


def said(role, *parts):
    return [{"role": role, "content": [*parts]}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"input": said("user", {"type": "input_image", "file_id": "a"})}, "file_id"),
        ("messages", {"messages": said("user", {"type": "image", "source": {"type": "file"}})}, "not 'file'"),
        ("chat/completions", {"messages": said("user", {"type": "file"})}, "not 'file'"),
        ("chat/completions", {"messages": said("user", chat_image(url(0))) * 257}, "at most 256 images"),
        ("chat/completions", {"messages": HELLO + said("assistant", chat_image(url(0)))}, "no image"),
        ("responses", {"input": HELLO + said("assistant", responses_image(url(0)))}, "no image"),
        ("messages", {"messages": HELLO + said("assistant", messages_image(url(0)))}, "no image"),
        ("chat/completions", {"messages": said("user", chat_image(url(0)), "a" * 200_000)}, "too long: over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_shown_is_refused(seeing, path, body, cause):
    async with Proxy(seeing([])) as proxy, httpx.AsyncClient(verify=False) as http:
        refusal = await http.post(f"{proxy.base_url}/{path}", json=body)
    assert (refusal.status_code, cause in refusal.json()["error"]["message"]) == (400, True), refusal.text


async def test_a_text_model_refuses_any_image_and_goes_on():
    async def agent(task, base_url):
        async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
            for messages in (said("user", chat_image(url(0))), HELLO + said("tool", chat_image(url(0)))):
                with pytest.raises(openai.BadRequestError, match="cannot be shown images"):
                    await client.chat.completions.create(model="policy", messages=messages)
            return (
                (await client.chat.completions.create(model="policy", messages=HELLO))
                .choices[0]
                .message.content
            )

    async with Proxy(scripted_policy(["Hi"])) as proxy:
        assert await agent({}, proxy.base_url) == "Hi"
    envs = gym.make_vec("test/SeeingAgent-v0", 1, data=[{"answer": "Hi"}], agent=agent)
    assert (await rollout(envs, scripted_policy(["Hi"])))[0].reward == 1


async def test_a_large_image_fits_and_others_are_answered_while_it_is_decoded(seeing, monkeypatch):
    decoding, answered, checked = threading.Event(), threading.Event(), images._checked

    def slowly(data):
        decoding.set()
        assert answered.wait(30)
        return checked(data)

    body = {"messages": said("user", messages_image(url(7, 2200, 2200)))}
    monkeypatch.setattr(images, "_checked", slowly)
    async with (
        Proxy(policy := seeing(["Hi"] * 2, 300)) as proxy,
        httpx.AsyncClient(verify=False, timeout=60) as http,
    ):
        large = asyncio.ensure_future(http.post(f"{proxy.base_url}/messages", json=body))
        await asyncio.to_thread(decoding.wait, 30)
        (await http.post(f"{proxy.base_url}/messages", json={"messages": HELLO})).raise_for_status()
        answered.set()
        (await large).raise_for_status()
        counted = await http.post(f"{proxy.base_url}/messages/count_tokens", json=body)
    assert counted.json() == {"input_tokens": len(policy.sampler.prompts[-1])}


def after_calls(*more, native=True):
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in "abc"]
    reply = {"content": "", "tool_calls": calls} if native else {"content": call("look") * 3}
    results = [saying("tool", "One", noise(1)), {"role": "tool", "content": "Two"}, saying("tool", noise(3))]
    results = [result | {"tool_call_id": id} for result, id in zip(results, "abc", strict=True)]
    return Trajectory(
        index=0, tools=TOOLS, messages=[*HELLO, {"role": "assistant", **reply}, *results, *more]
    )


async def received(policy, episode):
    async with Proxy(policy) as proxy:
        with proxy.episode() as recording:
            async with EndpointPolicy(recording.base_url, "policy") as endpoint:
                await endpoint.reply(episode, max_tokens=9, seed=0)
    messages = recording.trajectory.messages[2:-1]
    marks = {url(1): "<1>", url(3): "<3>"}
    return [(message["role"], content_text(message, marks.get)) for message in messages]


@pytest.mark.parametrize("more", [[], HELLO])
async def test_an_endpoint_gets_the_results_images_from_the_user(seeing, more):
    assert await received(seeing(["Hi"]), after_calls(*more)) == [
        ("tool", "One[image: see the user's next message]"),
        ("tool", "Two"),
        ("tool", "[image: see the user's next message]"),
        (
            "user",
            "From the result of tool call a:<1>From the result of tool call c:<3>" + "Hello" * len(more),
        ),
    ]


async def test_the_results_of_calls_in_text_keep_their_images(seeing):
    text = "\n".join(f"<tool_response>{result}</tool_response>" for result in ("One<1>", "Two", "<3>"))
    assert await received(seeing(["Hi"]), after_calls(native=False)) == [("user", text)]


async def test_a_text_endpoint_is_told_of_a_results_image_and_refused_a_prompts(caplog):
    found = await received(scripted_policy(["Hi"]), after_calls())
    assert (found[0], len(found)) == (("tool", "One[image content is not shown]"), 3)
    assert "told that it is not shown" in caplog.text
    with pytest.raises(NoVisionError, match="the task has images"):
        await received(scripted_policy([]), after_calls(saying("user", noise(0))))


async def test_a_real_model_says_through_an_endpoint_what_it_says_directly(seeing_model):
    async def replies(policy):
        budget = Budget(max_reply_tokens=6, unfinished="grade")
        episodes = await rollout(gym.make_vec("test/Slides-v0", 2), policy, range(2), budget=budget)
        assert StopReason.ERROR not in [episode.stop for episode in episodes]
        return [episode.messages[1]["content"] for episode in episodes]

    async with (
        local_policy(seeing_model("qwen3_5"), 0) as policy,
        Proxy(policy) as proxy,
        EndpointPolicy(proxy.base_url, "policy", temperature=0) as endpoint,
    ):
        assert (through := await replies(endpoint)) == await replies(policy)
    assert through[0] != through[1]
