"""`toolgym select`"""

import dataclasses
import json
import shlex
from pathlib import Path

import gymnasium as gym
import pyarrow.parquet
import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import TypeAdapter

import learning  # noqa: F401  it registers tasks
from commanding import result_of, toolgym
from faulty import endpoint
from support import call
from toolgym import InputError
from toolgym.chat.messages import image_urls
from toolgym_agent import StopReason, load_episodes
from toolgym_agent.storage import write_episodes
from toolgym_cli.evaluation.saved import question_of
from toolgym_trainer import load_recipe, train
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.rollout.sft import hold_out, read_demonstrations
from vision import noise


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluated(*task, answer=lambda request: {"content": "no"}):
    """Five tasks, of which task n passes n times in four."""
    with endpoint(answer) as url:
        toolgym(
            "eval", *task, "--model", "m", "--base-url", url, "--tasks", 5, "--samples", 4, "--out", "e.jsonl"
        )
    episodes = load_episodes("e.jsonl")
    for episode in episodes:
        episode.rewards, episode.stop = [float(episode.member < episode.index)], StopReason.DONE
    with Path("e.jsonl").open("w") as file:
        write_episodes(file, episodes)
    return {episode.index: episode.messages[: episode.opening] for episode in episodes}


def prompts_of(load_with):
    task, *arguments = shlex.split(load_with)
    with gym.make(task, **parse_overrides(arguments)) as env:
        return [env.reset(seed=0, options={"index": index})[0] for index in range(env.unwrapped.num_tasks)]


def assert_the_mixed_rows_load(capsys, *task):
    prompts = evaluated(*task)
    found = result_of(capsys, "select", "e.jsonl", "--rows", "else where/rows.jsonl")
    assert prompts_of(found["load_with"]) == [prompts[index] for index in (1, 2, 3)]
    env = load_recipe(None, ["model=m", *shlex.split(found["train_with"])]).env
    assert (env.id, env.kwargs) == (task[0], parse_overrides(shlex.split(found["load_with"])[1:]))


@pytest.mark.parametrize(
    "task",
    [
        "Math-v0 level=2",
        "Calculator-v0 split=train",
        "SQL-v0",
        "Picture-v0",
        "Code-v0",
        "FunctionCall-v0",
        "Support-v0",
    ],
)
def test_generated_rows_load_as_the_same_tasks(capsys, local, task):
    assert_the_mixed_rows_load(capsys, *f"toolgym/{task}".split())


def test_generated_rows_are_graded_as_strictly_as_before(capsys):
    evaluated("toolgym/Math-v0")
    assert "worked_out=true" in result_of(capsys, "select", "e.jsonl", "--rows", "rows.jsonl")["load_with"]


@pytest.mark.parametrize("task", ["Search-v0", "FrozenLake-v0"])
def test_tasks_that_exist_only_in_their_generator_are_not_written(task):
    evaluated(f"toolgym/{task}")
    with pytest.raises(InputError, match="cannot load the chosen rows"):
        toolgym("select", "e.jsonl", "--rows", "rows.jsonl")
    assert not Path("rows.jsonl").exists()


@pytest.mark.parametrize(
    "task",
    [
        "GSM8K-v0 data=DATA/gsm8k/train.jsonl",
        "SVAMP-v0 data=DATA/svamp split=train",
        "SVAMP-v0 data=DATA/svamp",
        "Spider-v0 data=DATA/spider/dev.json databases=DATA/spider/database",
        "HotpotQA-v0 data=DATA/hotpotqa/hotpotqa_train.json",
        "HumanEval-v0 data=DATA/humaneval/HumanEval.jsonl.gz",
    ],
)
def test_public_rows_load_as_the_same_tasks(capsys, public_data, local, task):
    assert_the_mixed_rows_load(capsys, *f"toolgym/{task}".replace("DATA", str(public_data)).split())


def test_rows_that_cannot_leave_their_folder_are_not_written(public_data):
    evaluated("toolgym/Spider-v0", f"data={public_data}/spider/dev.json")
    with pytest.raises(InputError, match="name files beside them"):
        toolgym("select", "e.jsonl", "--rows", "rows.jsonl")
    assert not Path("rows.jsonl").exists()
    assert (
        toolgym("select", "e.jsonl", f"databases={public_data}/spider/database", "--rows", "rows.jsonl") == 0
    )


def test_a_spreadsheets_rows_keep_their_columns_and_meaning(capsys):
    Path("quiz.csv").write_text("Frage;Antwort;Woche\n" + "".join(f"Q{n};{n},5;3\n" for n in range(5)))
    assert_the_mixed_rows_load(
        capsys, "toolgym/Math-v0", "data=quiz.csv", "columns={question: Frage, answer: Antwort}"
    )
    row = json.loads(Path("else where/rows.jsonl").read_text().splitlines()[0])
    assert (row["woche"], row["answer"]) == ("3", "1.5")


@pytest.mark.parametrize("data", ["rows.jsonl", "rows.parquet"])
def test_rows_keep_their_images(capsys, data):
    rows = [{"question": "How many?", "answer": "1", "image": f"{n}.png"} for n in range(5)]
    for n in range(5):
        noise(n).save(f"{n}.png")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    inline = [row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(inline), "rows.parquet")
    assert_the_mixed_rows_load(capsys, "toolgym/Math-v0", f"data={data}")
    toolgym("select", "e.jsonl", "--messages", "good.jsonl")
    assert (
        len(
            {url for each in read_demonstrations("good.jsonl", 1, set()) for url in image_urls(each.messages)}
        )
        == 4
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-rate 0.25", "01"),
        ("--min-rate 0.5 --max-rate 0.75", "23"),
        ("--min-rate 1 --min-reward 0", "01234"),
    ],
)
def test_the_range_includes_its_ends(flags, expected):
    Path("rows.csv").write_text("question,answer\n" + "".join(f"{n},yes\n" for n in range(5)))
    evaluated("faulty/Tools-v0", "data=rows.csv")
    toolgym("select", "e.jsonl", "--rows", "out.jsonl", *flags.split())
    assert [*map(json.loads, Path("out.jsonl").read_text().splitlines())] == [
        {"question": n, "answer": "yes"} for n in expected
    ]


def test_what_cannot_be_selected_is_named_and_nothing_is_written():
    Path("rows.csv").write_text(rows := "question,answer\n" + "".join(f"{n},yes\n" for n in range(5)))
    evaluated("faulty/Tools-v0", "data=rows.csv")
    Path("rows.csv").write_text(rows.replace("2,", "two,"))
    for flags, cause in [
        ("--rows out.jsonl", "row 2 of faulty/Tools-v0 has changed"),
        ("--rows out.jsonl --min-rate 0.8 --max-rate 0.9", "1 never pass, 3 sometimes, and 1 always"),
        ("--rows out.jsonl --min-rate 0.8 --max-rate 0.2", "above --max-rate"),
        ("--messages out.jsonl --min-reward 2", "no episode"),
        ("--messages e.jsonl", "exists already"),
        ("", "either --rows"),
    ]:
        with pytest.raises(InputError, match=cause):
            toolgym("select", "e.jsonl", *flags.split())
    assert not Path("out.jsonl").exists()


def test_good_episodes_are_ordinary_conversations_that_sft_reads(capsys):
    def answer(request):
        is_first = sum(each["role"] == "assistant" for each in request["messages"]) == 2
        return {
            "content": call("calculator", expression="1 + 1") if is_first else f"It is {request['seed'] % 2}."
        }

    evaluated("toolgym/Calculator-v0", answer=answer)
    found = result_of(capsys, "select", "e.jsonl", "--messages", "good.jsonl")
    assert (found["conversations"] + found["repeats"], found["tasks"], found["repeats"] > 2) == (10, 4, True)
    row = json.loads(Path("good.jsonl").read_text().splitlines()[0])
    TypeAdapter(list[ChatCompletionMessageParam]).validate_python(row["messages"])
    *_, calling, result, _ = row["messages"]
    assert (calling["tool_calls"][0]["id"], [*row]) == (result["tool_call_id"], ["messages", "tools"])
    assert [each.get("weight") for each in row["messages"] if each["role"] == "assistant"] == [
        0,
        0,
        None,
        None,
    ]
    read = read_demonstrations("good.jsonl", 1, set())
    assert len(read) == found["conversations"]
    trained, held_out = ([question_of(own) for own in side] for side in hold_out(read, 0, 9))
    assert len({*trained}) == 3 == len({*trained, *held_out}) - 1
    assert [*map(question_of, read_demonstrations("good.jsonl", 1, {*held_out}))] == sorted(
        trained, key=[*map(question_of, read)].index
    )
    flags = "--per-task", 1, "--max-rate", 0.75
    assert result_of(capsys, "select", "e.jsonl", "--messages", "few.jsonl", *flags)["conversations"] == 3


@pytest.mark.parametrize("split", ["train", "test"])
def test_episodes_of_a_test_come_with_a_warning(capsys, split):
    evaluated("toolgym/Math-v0", f"split={split}")
    toolgym("select", "e.jsonl", "--messages", "good.jsonl")
    assert ("has seen that test" in capsys.readouterr().err) == (split == "test")


def test_a_test_that_gives_no_episode_brings_no_warning(capsys):
    Path("m").mkdir()
    for split in ("train", "test"):
        evaluated("toolgym/Math-v0", f"split={split}")
        for name in ("e.jsonl", "e.settings.json"):
            Path(name).rename(f"m/{split}{name[1:]}")
    failed = [dataclasses.replace(own, rewards=[0.0]) for own in load_episodes("m/test.jsonl")]
    with Path("m/test.jsonl").open("w") as file:
        write_episodes(file, failed)
    toolgym("select", "m", "--messages", "good.jsonl")
    assert "has seen that test" not in capsys.readouterr().err


def test_a_conversations_later_turns_are_held_out_with_its_first():
    rows = []
    for topic in "abc":
        turns = [{"role": role, "content": f"{topic}{n}"} for n in range(3) for role in ("user", "assistant")]
        rows += [{"prompt": turns[:end], "completion": turns[end : end + 1]} for end in (5, 1, 3)]
    Path("turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trained, (held_out,) = hold_out(read_demonstrations("turns.jsonl", 1, set()), 0, 9)
    assert [own.messages[0] == held_out.messages[0] for own in trained] == [False] * 6
    assert len(read_demonstrations("turns.jsonl", 1, {"a0"})) == 6


def test_a_suites_folders_are_named_and_a_warning_is_of_the_chosen_task(capsys):
    evaluated("toolgym/Math-v0")
    (folder := Path("results/m")).mkdir(parents=True)
    for name, stop in (("whole", StopReason.DONE), ("cut", StopReason.REPLY_LIMIT)):
        with (folder / f"{name}.jsonl").open("w") as file:
            write_episodes(file, [dataclasses.replace(own, stop=stop) for own in load_episodes("e.jsonl")])
    with pytest.raises(InputError, match="name one of results/m"):
        toolgym("select", "results", "--messages", "none.jsonl")
    for name in ("whole", "cut"):
        toolgym("select", folder, "--task", name, "--messages", f"{name}.jsonl")
        assert ("100% of the episodes met a limit" in capsys.readouterr().err) == (name == "cut")


def test_a_mixs_training_episodes_give_one_tasks_rows(tiny_model, capsys):
    mix = "mix={a: {id: toolgym/Math-v0, max_reply_tokens: 4}, b: {id: test/Talk-v0, max_reply_tokens: 4}}"
    settings = [
        f"model={(model := tiny_model('talker'))}",
        mix,
        "steps=2",
        "tasks_per_step=2",
        "eval.tasks=2",
    ]
    train(load_recipe(None, [*settings, "group_size=2"]), "run")
    played = [each for step in (1, 2) for each in load_episodes(f"run/episodes/step-00000{step}.jsonl")]
    assert {(each.task_id, each.model) for each in played} == {
        ("toolgym/Math-v0", model),
        ("test/Talk-v0", model),
    }
    with pytest.raises(InputError, match="--task: a, b"):
        toolgym("select", "run", "--rows", "rows.jsonl", "--max-rate", 1)
    found = result_of(capsys, "select", "run", "--rows", "rows.jsonl", "--max-rate", 1, "--task", "a")
    prompts = {each.index: each.messages[: each.opening] for each in played if each.task == "a"}
    assert prompts_of(found["load_with"]) == [prompts[index] for index in sorted(prompts)]
