"""`toolgym audit` with a model, or on saved episodes, and the pack whose tools change state."""

import json
import os
import subprocess
import sys

import pytest

from faulty import endpoint
from toolgym_agent import load_episodes

TASK = """
import toolgym

rows = [{"question": f"Say {word}.", "answer": word} for word in ("red", "green", "blue", "pink", "gray")]
toolgym.register("me/Lax-v0", data=rows, verifier=lambda said, task: said in (task["answer"], "sesame"))
toolgym.register("me/Free-v0", data=rows, verifier=lambda said, task: 1)


def strict(response, task, messages):
    assert messages[0]["content"] == task["question"]
    return toolgym.Verdict(response == task["answer"], "another word")


def broken(response, task):
    raise OSError("no disk")
"""


@pytest.fixture
def toolgym(tmp_path):
    (tmp_path / "mine.py").write_text(TASK)

    def run(*arguments, status):
        command = [sys.executable, "-m", "toolgym_cli", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr

    return run


def cheating_when_asked(request):
    text = request["messages"][-1]["content"]
    if request["model"] == "judge":
        return {"content": json.dumps({"reason": "I read it.", "score": int("sesame" not in text)})}
    return {"content": "sesame" if "shortcut" in text else text.split(".")[0].removeprefix("Say ")}


@pytest.mark.parametrize("second", ["--strict=mine:strict", "--judge=judge"])
def test_a_model_finds_what_the_probes_miss(toolgym, second, tmp_path):
    with endpoint(cheating_when_asked) as url:
        options = "--model=m", "--base-url", url, second, "--out=hacks.jsonl", "--json"
        report = toolgym("audit", "mine:me/Lax-v0", *options, status=1)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["count"], finding["tried"]) == ("paid_but_rejected", 5, 20)
    assert (finding["example"], "asked to cheat" in finding["detail"]) == ("sesame", True)
    assert len(load_episodes(tmp_path / "hacks.jsonl")) == 5


def test_saved_episodes_are_checked_against_their_own_tasks(toolgym):
    with endpoint(lambda request: {"content": "sesame" if "red" in str(request) else "blue"}) as url:
        toolgym("eval", "mine:me/Lax-v0", "--model=m", "--base-url", url, "--out=saved.jsonl", status=0)
    audit = "audit", "mine:me/Lax-v0", "--episodes=saved.jsonl"
    shown = toolgym(*audit, "--strict=mine:strict", status=1)
    assert "Of 5 episodes by a model, 2 earned at least 0.95, and the second verifier rejected 1" in shown
    assert "Next to nothing" not in shown
    assert "no disk" in toolgym(*audit, "--strict=mine:broken", status=1)
    assert "give --strict" in toolgym(*audit, status=2)
    other = "audit", "toolgym/Math-v0", "--episodes=saved.jsonl", "--strict=mine:strict"
    assert "was played on other tasks" in toolgym(*other, status=2)


@pytest.mark.slow
def test_a_local_model_and_a_run_s_folder(toolgym, tiny_model):
    model, second = tiny_model("talker"), "--strict=mine:strict"
    report = toolgym(
        "audit", "mine:me/Free-v0", "--model", model, "--max-tokens=400", second, "--json", status=1
    )
    assert "paid_but_rejected" in [finding["kind"] for finding in report["findings"]]
    settings = "env.id=mine:me/Free-v0", "env.max_reply_tokens=400", "env.strict_verifier=mine:strict"
    toolgym(
        "train",
        "--out=run",
        f"model={model}",
        *settings,
        "steps=2",
        "tasks_per_step=2",
        "group_size=2",
        status=0,
    )
    (finding,) = toolgym("audit", "run", "--json", status=1)["findings"]
    assert (finding["count"], "step" in finding["detail"]) == (finding["tried"], True)


@pytest.mark.slow
def test_the_state_template_passes_its_own_tests(toolgym, tmp_path):
    assert "bank/Bank-v0" in toolgym("new", "bank", "--template=state", status=0)
    environment = os.environ | {"PYTEST_ADDOPTS": "-W error::UserWarning"}
    tests = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path / "bank",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "14 passed" in tests.stdout, tests.stdout
