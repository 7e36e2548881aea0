"""`toolgym eval SUITE.yaml`"""

import json
from collections import Counter
from pathlib import Path

import pytest

from commanding import result_of, toolgym
from faulty import endpoint
from toolgym import InputError
from toolgym_agent import load_episodes
from toolgym_trainer.backends.local import LocalBackend

SUITE = """
models:
  good: {model: says-yes}
  half: says-yes-to-even
tasks:
  plain: {id: "faulty:faulty/Tools-v0", tasks: 10}
  sampled: {id: faulty/Tools-v0, samples: 2, kwargs: {data: rows.csv}}
defaults:
  max_tokens: 33
  base_url: URL
"""


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """The requests to the endpoint of suite.yaml."""
    requests = []

    def answer(request):
        requests.append(request)
        if request["model"] == "broken":
            return 404, "no such model"
        is_even = int(request["messages"][0]["content"][1:]) % 2 == 0
        return {"content": "yes" if is_even or request["model"] == "says-yes" else "no"}

    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("question,answer\nR0,yes\nR1,yes\nR2,yes\nR4,yes\n")
    with endpoint(answer) as url:
        Path("suite.yaml").write_text(SUITE.replace("URL", url))
        yield requests


def change_suite(old, new):
    Path("suite.yaml").write_text(Path("suite.yaml").read_text().replace(old, new))


def test_each_model_is_scored_on_each_task_in_one_table(asked, capsys):
    assert toolgym("eval", "suite.yaml", "--out", "out") == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "tasks good half",
        "plain 10 1.000 (0.722 to 1.000) 0.500 (0.237 to 0.763)",
        "sampled 4 1.000 (0.510 to 1.000) 0.750 (0.301 to 0.954)",
        "pass@2 1.000 0.750",
    ]
    assert Counter((each["max_tokens"], each["temperature"]) for each in asked) == {(33, 0): 20, (33, 1): 16}
    saved = load_episodes("out/half/sampled.jsonl")
    assert {(each.task, each.task_id, each.model) for each in saved} == {
        ("sampled", "faulty/Tools-v0", "says-yes-to-even")
    }
    assert [*result_of(capsys, "compare", "out/good", "out/half")["by_task"]] == ["plain", "sampled"]


def test_a_resume_plays_only_what_is_missing(asked, capsys):
    whole = result_of(capsys, "eval", "suite.yaml", "--out", "out")
    (file := Path("out/half/plain.jsonl")).write_text(
        "".join(file.read_text().splitlines(True)[:7]) + '{"for'
    )
    change_suite("tasks:\n", "  third: another\ntasks:\n")
    with pytest.raises(InputError, match="--resume"):
        toolgym("eval", "suite.yaml", "--out", "out")
    asked.clear()
    assert result_of(capsys, "eval", "suite.yaml", "--out", "out", "--resume") == whole | {
        "third": whole["half"]
    }
    assert Counter(each["model"] for each in asked) == {"says-yes-to-even": 3, "another": 18}
    refused = result_of(capsys, "eval", "suite.yaml", "--out", "out", "--resume", "--seed", 1, status=1)
    assert "seed is 0, and not 1" in refused["good"]["plain"]["error"]
    assert len(load_episodes(file)) == 10


def test_a_model_that_fails_costs_only_its_own_cells(asked, capsys):
    change_suite("says-yes}", "broken}")
    assert toolgym("eval", "suite.yaml") == 1
    out, errors = capsys.readouterr()
    assert (out.splitlines()[1].split()[:4], "no such model" in errors) == (
        ["plain", "10", "failed", "0.500"],
        True,
    )


def test_flags_win_over_the_file(asked, capsys):
    flags = (
        "--model",
        "org/a/x",
        "--model",
        "org/b/x",
        "--tasks",
        2,
        "--max-tokens",
        512,
        "--body",
        "top_p=0.5",
    )
    found = result_of(capsys, "eval", "suite.yaml", *flags)
    assert {model: [own["tasks"] for own in row.values()] for model, row in found.items()} == {
        "a-x": [2, 2],
        "b-x": [2, 2],
    }
    assert {(each["max_tokens"], each["top_p"]) for each in asked} == {(512, 0.5)}


def test_a_flag_picks_one_of_the_files_models(asked, capsys):
    assert [*result_of(capsys, "eval", "suite.yaml", "--model", "good")] == ["good"]
    assert {each["model"] for each in asked} == {"says-yes"}
    assert [*result_of(capsys, "eval", "suite.yaml", "--model", "good", "--model", "new")] == ["good", "new"]
    assert {each["model"] for each in asked} == {"says-yes", "new"}


def test_a_mistyped_name_is_not_looked_for_on_the_hub(tmp_path):
    (suite := tmp_path / "own.yaml").write_text("models: {trained: runs/first}\ntasks: [toolgym/Math-v0]")
    with pytest.raises(InputError, match="did you mean trained"):
        toolgym("eval", suite, "--model", "traind")


def test_a_tight_limit_is_not_left_to_look_like_a_bad_model(tiny_model, tmp_path, capsys):
    (suite := tmp_path / "s.yaml").write_text(
        f"{{models: {{m: {tiny_model('talker')}}}, tasks: toolgym/Math-v0}}"
    )
    for command in (
        ["eval", suite, "--tasks", 2, "--max-tokens", 1, "--out", tmp_path],
        ["compare", tmp_path / "m", tmp_path / "m"],
        ["select", tmp_path / "m", "--rows", tmp_path / "rows.jsonl", "--max-rate", 0],
    ):
        toolgym(*command)
        assert "100% of the episodes met a limit, most often reply_limit" in capsys.readouterr().err


def test_a_named_key_must_be_set(asked, capsys):
    change_suite("says-yes}", "says-yes, api_key_env: NO_SUCH_KEY}")
    assert (
        "NO_SUCH_KEY is not set"
        in result_of(capsys, "eval", "suite.yaml", status=1)["good"]["plain"]["error"]
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("samples:", "sample:", "tasks.sampled: there is no setting sample; did you mean samples"),
        ("defaults:\n  max_tokens: 33\n", "max_tokens: 33\ndefaults:\n", "put it under defaults"),
        ("max_tokens", "max_reply_tokens", "did you mean max_tokens"),
        ("kwargs: {data: rows.csv}", "data: rows.csv", "under the task's kwargs"),
        ("models:", "model:", "did you mean models"),
        ("good:", "../good:", "a name in models"),
        ("good:", "HALF:", "same name"),
        ("half:", "good:", "not valid YAML"),
        ("rows.csv", "lost.csv", "tasks.sampled: there is no data file"),
        ("tasks: 10", "tasks: true", "tasks.plain: tasks should be"),
        ("tasks: 10", "max_thinking: 40", "tasks.plain: max_thinking_tokens must be less"),
        ("models:", "format: 2\nmodels:", "has format 2"),
    ],
)
def test_a_faulty_suite_is_refused_before_anything_is_played(asked, old, new, cause):
    change_suite(old, new)
    with pytest.raises(InputError, match=cause):
        toolgym("eval", "suite.yaml", "--out", "out")
    assert (asked, Path("out").exists()) == ([], False)


def test_a_local_model_loads_once_and_plays_as_it_would_alone(tiny_model, tmp_path, monkeypatch, capsys):
    loads, load = [], LocalBackend.open
    monkeypatch.setattr(LocalBackend, "open", lambda *arguments: loads.append(1) or load(*arguments))
    tasks = ["toolgym/Math-v0", {"id": "learning:test/Talk-v0", "samples": 2}]
    (suite := tmp_path / "suite.yml").write_text(
        json.dumps({"models": [model := tiny_model("talker")], "tasks": tasks})
    )
    flags = "--tasks", 2, "--max-tokens", 8
    (found,) = result_of(capsys, "eval", suite, *flags).values()
    assert loads == [1]
    assert found["Talk-v0"] == result_of(
        capsys, "eval", "test/Talk-v0", "--model", model, "--samples", 2, *flags
    )
    with pytest.raises(InputError, match=r"models\.lost"):
        toolgym("eval", "test/Talk-v0", "--model", model, "--model", tmp_path / "lost")
