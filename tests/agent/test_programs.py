"""An agent that is a program, in a repository task's sandbox."""

import asyncio
import shlex

import gymnasium as gym
import pytest

import toolgym
from repositories import BASE, ROW, build_images, rows_of
from scripted import assert_exact, scripted_policy
from support import call, eventually, processes_with
from toolgym import InfrastructureError, InputError
from toolgym_agent import AgentEnv, Budget, StopReason, rollout

FIX = "sed -i 's/100 + discount/100 - discount/' shop/cart.py"
# It runs each reply as a command, until one is "done".
AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": os.environ["TOOLGYM_PROMPT"]}]
while True:
    url, body = os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps({"messages": messages})
    messages.append(json.load(urllib.request.urlopen(url, body.encode()))["choices"][0]["message"])
    if messages[-1]["content"] == "done":
        break
    messages.append({"role": "user", "content": subprocess.getoutput(messages[-1]["content"])})
"""
COMMAND = f"python3 -c {shlex.quote(AGENT)}"

toolgym.register("test/Program-v0", AgentEnv, env="toolgym/Repo-v0")


def play(replies, command=COMMAND, budget=None, **task):
    task = {"data": [ROW | {"files": BASE}]} | task
    envs = gym.make_vec("test/Program-v0", 1, command=command, env_kwargs=task)
    try:
        (episode,) = asyncio.run(rollout(envs, policy := scripted_policy(replies, 100_000), budget=budget))
    finally:
        envs.close()
    return episode, policy.sampler


def test_a_programs_work_is_graded_and_its_tokens_are_exact(backend):
    episode, sampler = play(["ls shop", FIX, "done"], sandbox=backend)
    assert (episode.reward, episode.parts["fail_to_pass"], len(episode.branches)) == (1, 1, 1)
    assert episode.messages[0]["content"].startswith(ROW["problem_statement"])
    assert "cart.py" in episode.messages[2]["content"]
    assert_exact(episode, sampler)


@pytest.mark.slow
def test_it_runs_in_a_rows_own_image(docker, tmp_path):
    assert play([FIX, "done"], data=[rows_of(*build_images(tmp_path))["SWE-bench"]])[0].reward == 1


def test_only_its_own_episode_can_be_reached(local):
    code = (
        "import http.client, os, socket; print(socket.if_nameindex())\n"
        "for path in ('/v1/models', '/v1/../../../v1/models', '/v1/episodes', '//elsewhere/v1/models'):\n"
        "    own = http.client.HTTPConnection(os.environ['OPENAI_BASE_URL'].split('/')[2])\n"
        "    own.request('GET', path); print(own.getresponse().status)"
    )
    episode, _ = play([f"python3 -c {shlex.quote(code)}", "done"], budget=Budget(max_reply_tokens=999))
    assert episode.messages[2]["content"].splitlines() == ["[(1, 'lo')]", "200", "404", "404", "404"]


@pytest.mark.parametrize(
    ("command", "reward"), [("kill $PPID", 1), ("rm -r ../.relay*", 1), ("kill -9 -1", 0)]
)
def test_a_model_that_breaks_the_program_is_still_graded(local, monkeypatch, command, reward):
    monkeypatch.setattr("toolgym_tasks.repo.program._WAIT_SECONDS", 5)
    episode, _ = play([FIX, command])
    assert (episode.reward, "the program failed" in episode.reason) == (reward, True)


def test_a_program_that_does_not_start_is_no_reward(local):
    with pytest.raises(InfrastructureError, match=r"before it asked.*exit 127.*absent: not found"):
        play([], "absent")


def test_a_program_ends_with_its_episode(local):
    episode, _ = play(["sleep 600.4321"], budget=Budget(max_seconds=8))
    assert episode.stop is StopReason.TIME_LIMIT
    assert eventually(lambda: not processes_with("sleep 600.4321"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "both command="),
        ({"command": "a", "env": "toolgym/Math-v0"}, "needs a repository task"),
        ({"command": "a", "data": [{}]}, "and no data"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        gym.make("test/Program-v0", **arguments)


MINI = (
    "MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=true "
    'mini --yolo --exit-immediately --model openai/policy --task "$TOOLGYM_PROMPT"'
)


@pytest.mark.long
def test_mini_swe_agent(local):
    commands = "cat shop/cart.py", FIX, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    replies = [f"I go on.\n{call('bash', command=command)}" for command in commands]
    episode, sampler = play(replies, MINI, packages=["mini-swe-agent==2.4.*"])
    assert (episode.reward, episode.reason, len(episode.branches)) == (1, "all tests passed", 1)
    assert_exact(episode, sampler)
