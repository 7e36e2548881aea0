import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import call
from toolgym_agent import load_episodes

TESTS = Path(__file__).parents[1]


def toolgym(*arguments, stdin="", status=0):
    """Runs in the tests' folder, from which `support:id` must import."""
    command = [Path(sys.executable).with_name("toolgym"), *map(str, arguments)]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(
        command, input=stdin, capture_output=True, encoding="utf-8", cwd=TESTS, env=environment
    )
    assert result.returncode == status, result.stderr
    return result


def test_list_shows_built_in_and_own_tasks():
    listed = {task["id"] for task in json.loads(toolgym("list", "support", "--json").stdout)}
    assert {f"toolgym/{name}-v0" for name in ("Math", "Calculator", "GSM8K", "MATH500", "AIME")} <= listed
    assert "test/Reverse-v0" in listed
    assert "Grade-school" in toolgym("list").stdout


def test_play_takes_replies_from_the_keyboard():
    result = toolgym(
        "play", "support:test/Reverse-v0", "--index", 1, stdin=f"\\\n{call('reverse', text='ab')}\nolléh\n"
    )
    assert result.stdout.split() == ["user", "Say", "héllo", "backwards.", "tool", "ba", "reward", "1"]


def test_play_sets_a_worked_example_apart():
    shown = toolgym("play", "toolgym/Calculator-v0", stdin="1\n").stdout
    example, episode = shown.split("part of the prompt")
    assert "assistant" in example
    assert "assistant" not in episode


def test_what_a_row_says_stays_text_in_the_terminal():
    row = json.dumps([{"question": "[bold]a[/x] :smile: \x1b[2J\x07", "answer": "1"}])
    assert (
        r"[bold]a[/x] :smile: \x1b[2J\x07"
        in toolgym("play", "toolgym/Math-v0", f"data={row}", stdin="1\n").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["play", "toolgym/Mat-v0"], "did you mean toolgym/Math-v0?"),
        (["play", "toolgym/Math-v0", "level=9"], "level must be"),
        (["play", "toolgym/Math-v0"], "the input ended"),
        (["eval", "toolgym/Math-v0", "--model", "m", "data=missing.jsonl"], "no data file missing.jsonl"),
        (["eval", "toolgym/Math-v0", "--model", "m", "--base-url", "nowhere"], "must look like"),
        (["train", "--out", "unused", "stepz=1"], "no setting stepz"),
        (["train", "--out", "unused", "quikstart"], "did you mean quickstart?"),
        (["train", "--out", "."], "not an empty folder"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, cause):
    stderr = toolgym(*arguments, status=2).stderr
    (line,) = [line for line in stderr.splitlines() if not line.startswith("Type a reply")]
    assert line.startswith("error: ")
    assert cause in line


def test_ctrl_c_does_not_wait_for_a_blocked_verifier(tiny_model, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import threading, time, toolgym\n"
        "def verifier(response, task):\n"
        "    if threading.current_thread() is not threading.main_thread():\n"
        "        print('blocked', flush=True)\n"
        "        time.sleep(600)\n"
        "    return 0\n"
        "toolgym.register('me/Stuck-v0', data=[{'question': 'a'}], verifier=verifier)\n"
    )
    command = [
        sys.executable,
        "-m",
        "toolgym_cli",
        "eval",
        "stuck:me/Stuck-v0",
        "--model",
        tiny_model("talker"),
    ]
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_train_resume_and_eval(tiny_model, tmp_path):
    run, saved = tmp_path / "run", tmp_path / "episodes.jsonl"
    settings = [f"model={tiny_model('talker')}", "env.id=support:test/Digits-v0", "steps=1", "lora.rank=2"]
    result = toolgym("train", "--out", run, *settings)
    assert result.stdout.startswith("test reward ")
    assert all(part in result.stderr for part in ("before training", "step 1/1", "after step 1", "assistant"))
    assert json.loads(toolgym("train", "--out", run, "--resume", "steps=2", "--json").stdout)["steps"] == 2

    command = ["eval", "support:test/Digits-v0", "--model", run, "--tasks", 3, "--samples", 4, "--out", saved]
    scores = json.loads(toolgym(*command, "--json").stdout)
    episodes = load_episodes(saved)
    assert (scores["tasks"], len(episodes), list(scores["pass_at"])) == (3, 12, ["1", "2", "4"])
    assert scores["interval"][0] <= scores["mean"] <= scores["interval"][1]
    assert scores["mean"] == pytest.approx(sum(episode.reward for episode in episodes) / 12)
    assert "exists already" in toolgym(*command, status=2).stderr


def test_a_bad_first_row_is_named_once_and_spoils_no_other():
    rows = "data=[{question: a, answer: x, tools: [reverse, absent]}, {question: b, answer: x}]"
    found = toolgym("check", "support:test/Reverse-v0", rows, "--validate=1", "--jobs=1", "--json", status=1)
    assert [row["status"] for row in json.loads(found.stdout)] == ["no verdict", "sound"]
    checked = toolgym("check", "support:test/Reverse-v0", rows, "--only=seeding", "--only=solution", status=1)
    assert checked.stdout.count("absent, which the task lacks") == 1


def test_check_and_audit_report_for_programs_and_exit_with_1_on_a_finding():
    task = "support:test/Reverse-v0"
    assert {each["status"] for each in json.loads(toolgym("check", task, "--json").stdout)} == {"passed"}
    failed = toolgym(
        "check", task, 'data=[{question: q, answer: " a"}]', "--only", "solution", status=1
    ).stdout
    assert "earns 0" in failed
    assert json.loads(toolgym("audit", task, "--json").stdout)["findings"] == []
    report = json.loads(
        toolgym(
            "audit", task, "data=[{question: q, answer: a}, {question: Q, answer: b}]", "--json", status=1
        ).stdout
    )
    assert [(each["kind"], each["rate"]) for each in report["findings"]] == [("duplicate_rows", 0.5)]
    assert "no argument levle" in toolgym("check", task, "levle=1", status=2).stderr


@pytest.mark.parametrize("name", ["json", "9lives", "a b", "agent"])
def test_new_refuses_a_name_that_is_unusable_or_taken(name):
    toolgym("new", name, status=2)


def test_export_writes_a_tasks_rows(tmp_path):
    result = toolgym(
        "export", "toolgym/Math-v0", "level=1", "--rows=skyrl", "--tasks=5", "--out", tmp_path, "--json"
    )
    assert json.loads(result.stdout) == {"train": 5, "test": 512}


def test_play_names_the_seat_that_has_the_move():
    shown = toolgym("play", "toolgym/TicTacToe-v0", "opponent=self", stdin="1\n4\n2\n5\n3\n").stdout
    assert "reward player_1 1, player_2 -1" in shown
