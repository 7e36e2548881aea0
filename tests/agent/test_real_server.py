"""The endpoint policy against a real OpenAI-compatible server with a real model."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gymnasium as gym
import httpx
import pytest

import vision  # noqa: F401  it registers a task
from support import SMOL
from toolgym_agent import Budget, EndpointPolicy, StopReason, rollout
from toolgym_cli.policies import local_policy

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture(scope="module")
def base_url():
    with serving(SMOL) as url:
        yield url


@contextmanager
def serving(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    environment = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([*command, "--dtype", "float32"], env=environment) as server:
        try:
            deadline = time.monotonic() + 300
            while True:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health")
                    break
                assert server.poll() is None, "the server exited"
                assert time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


async def test_a_served_model_plays_several_turns(base_url):
    rows = [{"question": "What is the capital of France? Answer in one word.", "answer": "0"}]
    envs = gym.make_vec("toolgym/Math-v0", 1, data=rows, retries=1, instruction="")
    async with EndpointPolicy(base_url, SMOL, temperature=0) as policy:
        (episode,) = await rollout(envs, policy, budget=Budget(max_reply_tokens=100))
    assert "Paris" in episode.messages[1]["content"]
    assert len(episode.rewards) == 2
    assert episode.sampled_tokens > 2


async def test_the_server_accepts_tools_and_a_history_of_calls(base_url):
    async with EndpointPolicy(base_url, SMOL, temperature=0) as policy:
        envs = gym.make_vec("toolgym/Calculator-v0", 2)
        episodes = await rollout(envs, policy, budget=Budget(max_reply_tokens=1))
    assert [episode.stop for episode in episodes] == [StopReason.REPLY_LIMIT] * 2


async def test_the_server_sees_the_images_that_a_local_model_sees(seeing_model):
    async def replies(policy):
        budget = Budget(max_reply_tokens=8, unfinished="grade")
        episodes = await rollout(gym.make_vec("test/Slides-v0", 1), policy, range(4), budget=budget)
        return [episode.messages[1]["content"].strip() for episode in episodes]

    async with local_policy(model := seeing_model("idefics3"), 0) as policy:
        expected = await replies(policy)
    with serving(model) as url:
        async with EndpointPolicy(url, model, temperature=0) as policy:
            assert await replies(policy) == expected
    assert len({*expected}) > 1
