"""Faults from a scripted server. test_real_server.py has a real one."""

import asyncio
import email.utils
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gymnasium as gym
import pytest

from support import call
from toolgym import InfrastructureError, InputError
from toolgym.chat import client
from toolgym_agent import EndpointPolicy, StopReason, rollout

pytestmark = pytest.mark.anyio


def says(content=None, finish="stop", arguments=None):
    message = {"role": "assistant", "content": content}
    if arguments:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": "reverse", "arguments": arguments}}
        ]
    body = {"choices": [{"message": message, "finish_reason": finish}], "usage": {"completion_tokens": 5}}
    return 200, {}, json.dumps(body)


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            http.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
            answer = http.answers.pop(0)
            if answer == "hang":
                ended.wait(30)
            if isinstance(answer, str):
                return
            status, headers, text = answer
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    ended = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.requests, http.url = [], f"http://127.0.0.1:{http.server_port}/v1/"
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        ended.set()
        http.shutdown()


@pytest.fixture
def delays(monkeypatch):
    """The client's waits, which are recorded and skipped."""
    waits, real_sleep = [], asyncio.sleep

    async def sleep(seconds):
        if threading.current_thread() is not threading.main_thread():  # such as an earlier test's server
            return await real_sleep(seconds)
        waits.extend([seconds] * (seconds > 0))
        return await real_sleep(0)

    monkeypatch.setattr(client.asyncio, "sleep", sleep)
    return waits


async def play(server, *answers, **settings):
    server.answers = list(answers)
    async with EndpointPolicy(server.url, "some-model", api_key="secret-key", **settings) as policy:
        (episode,) = await rollout(gym.make_vec("test/Reverse-v0", 1), policy, retries=0)
    return episode


async def test_native_calls_go_both_ways(server):
    episode = await play(
        server, says(arguments='{"text": "abc"}'), says("cba"), extra_body={"seed": None, "top_k": 3}
    )
    first, second = server.requests
    assert (episode.reward, episode.sampled_tokens, episode.branches) == (1.0, 10, [])
    assert (first["path"], first["key"], first["top_k"]) == ("/v1/chat/completions", "Bearer secret-key", 3)
    assert (first["tools"], "seed" in first) == (episode.tools, False)
    _, asked, answered = second["messages"]
    assert answered == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "cba"}


@pytest.mark.parametrize(
    ("turn", "result"), [(says(call("reverse", text="abc")), "cba"), (says(arguments='{"text": '), "Error")]
)
async def test_text_calls_and_broken_calls_go_back_as_text(server, turn, result):
    await play(server, turn, says("cba"))
    _, asked, answered = server.requests[1]["messages"]
    assert "tool_calls" not in asked
    assert answered["role"] == "user"
    assert answered["content"].startswith(f"<tool_response>{result}")


async def test_retry_after_is_honoured_in_both_forms(server, delays):
    date = email.utils.formatdate(time.time() + 120, usegmt=True)
    episode = await play(
        server, (429, {"Retry-After": "7"}, ""), (503, {"Retry-After": date}, ""), says("cba")
    )
    assert episode.reward == 1.0
    assert delays == [7, pytest.approx(120, abs=20)]


async def test_passing_faults_are_retried_with_growing_waits(server, delays):
    faults = [
        (500, {"Retry-After": "soon"}, ""),
        "drop",
        (200, {}, "<html>"),
        (200, {}, '{"choices": []}'),
        "hang",
    ]
    episode = await play(server, *faults, says("cba"), retries=5, timeout=2)
    assert episode.reward == 1.0
    assert len(delays) == 5
    assert delays == sorted(delays)


async def test_an_outage_is_never_a_reward(server, delays):
    with pytest.raises(InfrastructureError, match="failed 3 times, last with HTTP 502 down"):
        await play(server, *[(502, {}, "down")] * 3, retries=2)
    with pytest.raises(InfrastructureError, match="asks to wait 86400 s"):
        await play(server, (429, {"Retry-After": "86400"}, ""))


async def test_a_refusal_is_not_retried_and_does_not_show_the_key(server):
    with pytest.raises(InputError, match=r"refused: HTTP 401 bad key \*\*\*$"):
        await play(server, (401, {}, "bad key secret-key"))


async def test_one_refused_conversation_leaves_the_others_scored(server):
    server.answers = [(400, {}, "filtered"), says("cba")]
    async with EndpointPolicy(server.url, "some-model") as policy:
        episodes = await rollout(gym.make_vec("test/Reverse-v0", 1), policy, [0, 0])
    assert [episode.reward for episode in episodes] == [None, 1.0]


async def test_limits_give_their_stop_reasons(server):
    overflow = 400, {}, "This model's maximum context length is 8 tokens"
    assert (await play(server, says("cba", "length"))).stop is StopReason.REPLY_LIMIT
    assert (await play(server, says(arguments='{"text": "a"}'), overflow)).stop is StopReason.CONTEXT_FULL
    with pytest.raises(InputError, match="prompt of task 0 is too long"):
        await play(server, overflow)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://"])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(InputError, match="must look like"):
        EndpointPolicy(url, "model")


def raw(**message):
    return 200, {}, json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})


def refuses(text):
    return 400, {}, json.dumps({"error": {"message": text}})


@pytest.mark.parametrize("finish", ["abort", "error", "content_filter", "insufficient_system_resource"])
async def test_a_reply_that_broke_off_is_asked_for_again_and_never_graded(server, delays, finish):
    assert (await play(server, says("no", finish), says("cba"))).reward == 1
    with pytest.raises(InfrastructureError, match=f"broke off, with finish_reason '{finish}'"):
        await play(server, says("cba", finish), says("cba", finish), retries=1)


@pytest.mark.parametrize("arguments", ['{"text": "abc"}', '{"text": '])
async def test_reasoning_goes_back_between_calls_and_is_not_the_answer(server, arguments):
    reasoning = {"reasoning_content": "", "reasoning": "hm", "reasoning_details": [{"data": "x", "index": 0}]}
    calls = [{"id": "a", "type": "function", "function": {"name": "reverse", "arguments": arguments}}]
    episode = await play(server, raw(tool_calls=calls, **reasoning), raw(content="cba", **reasoning))
    assert episode.reward == 1
    assert server.requests[1]["messages"][1].items() >= reasoning.items()


async def test_content_may_be_a_list_of_parts(server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    first = [thought, {"type": "text", "text": call("reverse", text="abc")}]
    last = [thought, {"type": "text", "text": "cb"}, {"type": "text", "text": "a"}]
    assert (await play(server, raw(content=first), raw(content=last))).reward == 1
    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": first}


async def test_sglangs_words_for_a_full_context(server):
    full = refuses("Input length (4100 tokens) exceeds the maximum allowed length (4090 tokens).")
    assert (await play(server, says(arguments='{"text": "a"}'), full)).stop is StopReason.CONTEXT_FULL


async def test_fields_that_a_reasoning_model_refuses_are_adapted_once(server, caplog):
    limit = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    )
    heat = "Unsupported value: 'temperature' does not support 0 with this model."
    answers = refuses(limit), refuses(heat), says(arguments='{"text": "abc"}'), says("cba")
    assert (await play(server, *answers, temperature=0)).reward == 1
    for request in server.requests[2:]:
        assert (request.keys() & {"max_tokens", "temperature"}, request["max_completion_tokens"]) == (
            set(),
            512,
        )
    assert "refuses the temperature" in caplog.text
