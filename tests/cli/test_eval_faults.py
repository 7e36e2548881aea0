"""`toolgym eval` against an endpoint and tasks that fail."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from faulty import endpoint
from support import eventually
from toolgym_agent import load_episodes

YES = {"content": "yes"}


def start(url, *arguments, task="Tools"):
    command = [sys.executable, "-m", "toolgym_cli", "eval", f"faulty:faulty/{task}-v0", "--json"]
    return subprocess.Popen(
        [*command, "--model", "m", "--base-url", url, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    out, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (status, False), errors
    return json.loads(out or "null"), errors


def question(request):
    return request["messages"][0]["content"]


def native(name, arguments):
    entry = f'{{"id": "a", "function": {{"name": "{name}", "arguments": {arguments}}}}}'
    return 200, f'{{"choices": [{{"message": {{"tool_calls": [{entry}]}}}}]}}'


def test_hostile_calls_an_exit_and_a_long_prompt_cost_no_other_episode(tmp_path):
    first_replies = {
        "Q0": native("leave", "{}"),
        "Q1": native("\\ud800", '{"a": "\\ud800"}'),
        "Q2": native("leave", '{"a": Infinity}'),
        "Q3": native("leave", '{"a": ' + "[" * 600 + "]" * 600 + "}"),
        "Q4": (400, "This model's maximum context length is 4096 tokens."),
    }

    def answer(request):
        return first_replies.get(question(request), YES) if len(request["messages"]) == 1 else YES

    with endpoint(answer) as url:
        scores, errors = finish(start(url, "--out", out := tmp_path / "out.jsonl"))
    assert (scores["mean"], scores["tasks"], scores["missing_tasks"], scores["skipped"]) == (1, 19, 1, [4])
    assert "task 4 is too long" in errors
    episodes = {episode.index: episode for episode in load_episodes(out)}
    assert [episodes[index].tool_errors for index in range(4)] == [1] * 4
    assert "os._exit(0)" in episodes[0].messages[2]["content"]


@pytest.mark.parametrize("task", ["Tools", "Hangs"])
def test_a_tool_or_verifier_that_hangs_leaves_its_episode_unscored(task):
    with endpoint(
        lambda request: native("stall", "{}") if (question(request), task) == ("Q3", "Tools") else YES
    ) as url:
        scores, errors = finish(start(url, "--env-timeout", 1, task=task), status=1)
    assert (scores["mean"], scores["unscored"], scores["missing_tasks"]) == (1, 1, 1)
    assert "did not answer within 1 s" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_evaluation_gives_its_score_and_goes_on(tmp_path, number):
    asked, released, out = [], threading.Event(), tmp_path / "out.jsonl"
    arguments = "--samples", 2, "--out", out, "--resume"

    def answer(request):
        asked.append(row := int(question(request)[1:]))
        if row >= 8:
            released.wait()
        return {"content": "yes" if row < 8 else "no"}

    with endpoint(answer) as url:
        process = start(url, *arguments)
        assert eventually(lambda: len(asked) == 40 and out.read_text().count("\n") == 16)
        process.send_signal(number)
        partial, _ = finish(process, 128 + number)
        assert (partial["mean"], partial["tasks"], partial["missing_tasks"], partial["partial"]) == (
            1,
            8,
            12,
            True,
        )
        released.set()
        out.write_bytes(out.read_bytes()[:-50])
        asked.clear()
        assert "seed is 0, and not 1" in finish(start(url, *arguments, "--seed", 1), status=2)[1]
        scores, _ = finish(start(url, *arguments))
    assert (scores["mean"], scores["episodes"], scores["partial"], len(asked)) == (0.4, 40, False, 26)
    assert sorted((own.index, own.member) for own in load_episodes(out)) == [divmod(n, 2) for n in range(40)]


def test_a_resume_plays_again_what_failed_or_has_changed(tmp_path):
    asked, rows = [], tmp_path / "rows.csv"
    arguments = f"data={rows}", "--out", tmp_path / "out.jsonl", "--resume"
    rows.write_text("question,answer\na,yes\nb,yes\nc,yes\n")
    with endpoint(lambda request: (400, "no") if question(request) == "b" else YES) as url:
        finish(start(url, *arguments), status=1)
    rows.write_text("question,answer\na,yes\nb,yes\nd,yes\n")
    with endpoint(lambda request: asked.append(question(request)) or YES) as url:
        assert (finish(start(url, *arguments))[0]["episodes"], sorted(asked)) == (3, ["b", "d"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seed=1", "--seed=2"], "--seed takes one value"),
        (["--resume"], "needs --out"),
        (["--unfinished", "x"], "lowest"),
    ],
)
def test_wrong_usage_is_named(arguments, cause):
    assert cause in finish(start("http://127.0.0.1:1/v1", *arguments), status=2)[1]
