"""verifiers 0.4, whose pins conflict with 0.3's. `tox -e verifiers` installs it."""

import asyncio
import os
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest

from scripted import assert_exact, scripted_policy
from support import call, eventually, processes_with
from toolgym import InfrastructureError, InputError
from toolgym_agent import Proxy, rollout

verifiers = pytest.importorskip("verifiers")
pytestmark = pytest.mark.skipif(
    Path(verifiers.__file__).with_name("legacy").exists(), reason="it needs verifiers 0.4: tox -e verifiers"
)

SETTINGS = {"environment": "spelling-taskset", "config": {"agent": {"harness": {"id": "null"}}}}
TURNS = [call("reverse", text="abc"), "cba"]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(here := Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(here))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")


def play(replies, indices=(0,), **more):
    with closing(gym.make_vec("toolgym/Verifiers-v0", 1, **SETTINGS | more)) as envs:
        return asyncio.run(rollout(envs, policy := scripted_policy(replies), indices)), policy.sampler


def test_a_taskset_with_tools_is_scored_as_verifiers_scores_it():
    (episode,), sampler = play(TURNS)
    assert (episode.reward, episode.parts, len(episode.branches)) == (1.25, {"right": 1, "short": 1}, 1)
    assert episode.messages[-2]["content"] == "cba"
    assert_exact(episode, sampler)
    assert eventually(lambda: not processes_with("spelling_taskset"))

    async def by_itself():
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
        env = load_environment(resolve_env_config({"taskset": {"id": "spelling-taskset"}, "agent": agent}))
        async with Proxy(scripted_policy(TURNS)) as proxy, env.serving():
            context = ModelContext("policy", EvalClientConfig(base_url=proxy.base_url, api_key_var="NONE"))
            return (await env.run_episode(next(iter(env.taskset)), context)).traces[0].reward

    assert asyncio.run(by_itself()) == episode.reward


def test_settings_reach_the_taskset_and_a_failed_reward_is_no_reward():
    episodes, _ = play(["wrong", "yx"], (0, 1), args={"words": ["one", "xy"]})
    assert [episode.reward for episode in episodes] == [0, 1.25]
    with pytest.raises(InfrastructureError, match="the judge is down"):
        play(["outage"] * 9)


def test_nothing_defaults_to_a_hosted_service():
    from verifiers.v1.configs.client import EvalClientConfig

    with gym.make("toolgym/Verifiers-v0", environment="spelling-taskset") as env:
        assert env.unwrapped._loaded.env.config.agent.runtime.type == "docker"  # since its harness runs code
    assert EvalClientConfig().base_url == os.environ["PRIME_INFERENCE_URL"]
    assert EvalClientConfig().base_url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"config": {"agent": {"runtime": {"type": "prime"}}}}, r"config\.agent\.runtime is a hosted"),
        ({"args": {"tools": {"runtime": {"type": "modal"}}}}, r"tools\.runtime is a hosted"),
        ({"config": {"id": "user-sim"}}, "2 agents"),
        ({"args": {"word": 1}}, "word"),
        ({"environment": "absent"}, "cannot load the taskset absent"),
    ],
)
def test_what_cannot_be_trained_here_is_refused(more, cause):
    with pytest.raises(InputError, match=cause):
        gym.make("toolgym/Verifiers-v0", **SETTINGS | more)
