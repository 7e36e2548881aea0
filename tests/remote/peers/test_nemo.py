"""Our client against a resource server that NeMo Gym ships, beside NeMo Gym's own agent."""

import json
import os
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import httpx
import pytest

from hosting import REMOTE, rewards_of, server_process, train_briefly
from support import call
from toolgym import InfrastructureError, audit, tool_calls
from toolgym.checks.contract import CHECKS
from toolgym.checks.running import checks_of
from toolgym.checks.subject import Subject
from toolgym_agent import StopReason

PORT = 18100  # the network namespace is this suite's alone
WORDS = "<think>I have counted.</think>Done."


def servers(rows_file, port):
    script = Path(__file__).with_name("nemo_servers.py")
    environment = os.environ | {"NEMO_GYM_CONFIG_DICT": "{}"}
    return server_process(os.environ["TOOLGYM_TEST_NEMO"], script, rows_file, str(port), env=environment)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    with servers(rows := tmp_path_factory.mktemp("nemo") / "example.jsonl", PORT) as (_, url):
        yield {"url": url, "protocol": "nemo", "data": rows}


def rows_of(task):
    return [json.loads(line) for line in task["data"].read_text().splitlines()]


def their_agent(row, calls):
    asked = row["responses_create_params"] | {"metadata": {"script": json.dumps(calls)}}
    body = row | {"responses_create_params": asked}
    answer = httpx.post(f"http://127.0.0.1:{PORT + 1}/run", json=body, timeout=120, trust_env=False)
    return answer.raise_for_status().json()


def adding(row, off_by=0):
    return call("increment_counter", count=row["expected_count"] - row["initial_count"] + off_by)


def test_results_and_rewards_equal_those_of_their_agent(task):
    rewards = []
    with closing(gym.make(REMOTE, **task)) as env:
        for index, row in enumerate(rows_of(task)):
            bad = call("increment_counter", count="many")
            for actions in (
                [adding(row), call("get_counter_value")],
                [adding(row, 1)],
                [bad, adding(row)],
                [],
            ):
                env.reset(options={"index": index})
                results = [env.step(action)[0][0]["content"].removeprefix("Error: ") for action in actions]
                rewards.append(env.step(WORDS)[1])
                theirs = their_agent(row, tool_calls("".join(actions)))
                outputs = [item["output"] for item in theirs["response"]["output"] if "output" in item]
                assert (results, rewards[-1]) == (outputs, theirs["reward"])
    assert rewards == [1.0, 0.0, 1.0, 0.0] * 5


def test_training_gets_the_rewards_that_their_agent_gets(task, tiny_model, tmp_path):
    """A random model makes no call, so in every other row the count is right from the start."""
    rows = [
        row | {"initial_count": row["expected_count"] - number % 2}
        for number, row in enumerate(rows_of(task) * 2)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = "steps=3", "tasks_per_step=3"
    run = train_briefly(tiny_model("talker"), tmp_path / "run", REMOTE, *settings, **task | {"data": data})
    episodes = [own for step in run for own in step if own.stop is StopReason.DONE]
    assert [own.reward for own in episodes] == [
        their_agent(rows[own.index], [])["reward"] for own in episodes
    ]
    assert (len(run), {own.reward for own in episodes}) == (3, {0.0, 1.0})


@pytest.mark.parametrize("check", [name for name in CHECKS if name != "tool_schemas"])
def test_their_task_passes_our_checks(check, task):
    checks_of(Subject(REMOTE, task))[f"test_{check}"]()


def test_the_checks_find_that_their_tools_have_no_description(task):
    with pytest.raises(AssertionError, match="increment_counter has no description"):
        checks_of(Subject(REMOTE, task))["test_tool_schemas"]()


def test_the_audit_finds_that_their_task_pays_an_empty_reply_if_the_count_is_right(task):
    rows = [row | {"initial_count": row["expected_count"]} for row in rows_of(task)]
    assert "empty" in {finding.kind for finding in audit(REMOTE, **task | {"data": rows}).findings}
    assert audit(REMOTE, **task).findings == []


def test_a_slow_episode_is_paid_and_one_that_a_restart_cut_is_not(task, tmp_path):
    right = adding(rows_of(task)[0])
    with servers(tmp_path / "rows.jsonl", PORT + 10) as (_, url):
        env = gym.make(REMOTE, **task | {"url": url})
        rewards_of(env, [right], seed=0)
        time.sleep(7)  # longer than the server keeps an idle connection
        assert env.step(WORDS)[1] == 1.0
        rewards_of(env, [right], seed=0)
    with servers(tmp_path / "rows.jsonl", PORT + 10), closing(env):
        with pytest.raises(InfrastructureError, match="may have restarted"):
            env.step(WORDS)
        assert rewards_of(env, [right, WORDS], seed=0) == [0.0, 1.0]
