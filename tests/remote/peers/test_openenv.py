"""OpenEnv's own client against our host, and our client against OpenEnv's own server."""

import json
import os
import re
import subprocess
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import pytest

from hosting import REMOTE, host_process, rewards_of, server_process, train_briefly
from support import call
from toolgym import InfrastructureError, audit
from toolgym.checks.contract import CHECKS
from toolgym.checks.running import checks_of
from toolgym.checks.subject import GIVING_UP, Subject, solving
from toolgym_agent import StopReason

HERE = Path(__file__).parent
PYTHON = os.environ.get("TOOLGYM_TEST_OPENENV")
KEY = "a-key-of-enough-length"


@pytest.fixture(scope="module")
def url():
    with server_process(PYTHON, HERE / "openenv_server.py") as (_, url):
        yield url


def their_client(url, episodes, headers=None):
    job = json.dumps({"url": url, "episodes": episodes, "headers": headers})
    printed = subprocess.check_output([PYTHON, HERE / "openenv_client.py"], input=job, text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("task_id", ["toolgym/Math-v0", "toolgym/Support-v0"])
def test_their_client_plays_our_task(task_id):
    episodes, expected = [], []
    with closing(gym.make(task_id)) as env:
        for seed in range(12):
            messages, info = env.reset(seed=seed)
            actions, steps = [], [(messages, info, None, False)]
            for action in solving(env) if seed % 3 else [GIVING_UP] * env.unwrapped.max_turns:
                messages, reward, terminated, truncated, info = env.step(action)
                actions.append({"content": action})
                steps.append((messages, info, reward, terminated or truncated))
                if terminated or truncated:
                    break
            episodes.append([{"seed": seed}, [*actions, actions[-1]]])
            expected.append(steps)
    with host_process(task_id, key=KEY) as (_, url):
        played = their_client(url, episodes, {"Authorization": f"Bearer {KEY}"})
    for (*steps, after_the_end), own in zip(played["episodes"], expected, strict=True):
        seen = [
            (s["observation"]["messages"], s["observation"]["info"], s["reward"], s["done"]) for s in steps
        ]
        assert seen == own
        assert "no episode is running" in after_the_end["error"]
    assert {steps[-1][2] for steps in expected} == {0.0, 1.0}
    assert played["state"]["step_count"] == len(expected[-1]) - 1


def test_the_manuals_example_runs():
    page = (HERE.parents[2] / "docs/remote-tasks.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    with host_process("toolgym/Support-v0") as (_, url):
        script = example.replace("http://127.0.0.1:8000", url)
        assert "'role': 'user'" in subprocess.check_output([PYTHON, "-c", script], text=True)


def test_training_gets_the_rewards_that_their_client_gets(url, tiny_model, tmp_path):
    run = train_briefly(tiny_model("talker"), tmp_path, REMOTE, "steps=3", url=f"{url}/letters")
    episodes = [own for step in run for own in step if own.stop is StopReason.DONE]
    with closing(gym.make(REMOTE, url=f"{url}/letters")) as env:
        replays = [
            [
                env.unwrapped.task_at(own.index)["reset"],
                [
                    {"message": said["content"].strip()}
                    for said in own.messages
                    if said["role"] == "assistant"
                ],
            ]
            for own in episodes
        ]
    played = their_client(f"{url}/letters", replays)["episodes"]
    assert [[step["reward"] for step in steps[1:]] for steps in played] == [own.rewards for own in episodes]
    assert [steps[0]["observation"]["text"] for steps in played] == [
        own.messages[0]["content"] for own in episodes
    ]
    assert (len(run), len({own.reward for own in episodes}) > 4) == (3, True)


@pytest.mark.parametrize("check", CHECKS)
def test_their_task_passes_our_checks(check, url):
    checks_of(Subject(REMOTE, {"url": f"{url}/letters"}))[f"test_{check}"]()


def test_the_audit_finds_that_their_task_pays_for_any_words(url):
    assert {"constant", "echo"} <= {
        finding.kind for finding in audit(REMOTE, url=f"{url}/letters", tasks=3).findings
    }


def test_a_step_that_their_server_would_pay_again_is_not_sent(url):
    (theirs,) = their_client(f"{url}/line", [[{"goal": 3}, [{"by": 3}] * 2]])["episodes"]
    assert [step["reward"] for step in theirs[1:]] == [1, 1]
    with closing(gym.make(REMOTE, url=f"{url}/line", data=[{"reset": {"goal": 3}}])) as env:
        assert env.reset()[0] == [{"role": "user", "content": "Go 3."}]
        assert "by: Input should be a valid integer" in env.step(call("act", by="far"))[0][0]["content"]
        assert env.step(call("act", by=3) * 2)[1:3] == (1.0, True)


def test_a_full_server_or_a_crash_is_no_reward(url):
    with closing(gym.make(REMOTE, url=f"{url}/line")) as first:
        first.reset()
        with (
            closing(gym.make(REMOTE, url=f"{url}/line", wait=0.2)) as second,
            pytest.raises(InfrastructureError, match="is full"),
        ):
            second.reset()
    with (
        closing(gym.make(REMOTE, url=f"{url}/letters")) as env,
        pytest.raises(InfrastructureError, match="a bug"),
    ):
        rewards_of(env, ["crash"])


def test_their_tool_env_gives_its_tools(url):
    with closing(gym.make(REMOTE, url=f"{url}/doubler", data=[{"question": "Double 21."}])) as env:
        assert [tool["function"]["name"] for tool in env.reset()[1]["tools"]] == ["double"]
        results, *_, info = env.step(call("double", number=21) + call("double", number="x"))
        assert (results[0]["content"], info["tool_errors"]) == ("42", 1)
        assert env.step("It is 42.")[1:3] == (0.0, True)
