"""Episodes on disk refer to their images, which are stored once."""

import dataclasses
import hashlib
import io
import json
import os

import gymnasium as gym
import pytest
from typer.testing import CliRunner

from scripted import Says
from toolgym import InfrastructureError, InputError
from toolgym.chat.messages import image_urls
from toolgym_agent import Branch, StopReason, Trajectory, load_episodes, rescore, rollout
from toolgym_agent.storage import holds_episodes, write_episodes
from toolgym_agent.trajectory import Conversation
from toolgym_cli.main import app
from toolgym_trainer import load_recipe, train
from toolgym_trainer.run.folder import RunFolder
from vision import noise, saying


def seeing(*seeds):
    messages = [saying("user", *map(noise, seeds), "What?"), {"role": "assistant", "content": "This."}]
    return Trajectory(index=0, messages=messages, opening=1, rewards=[1.0], stop=StopReason.DONE)


def saved(path, episodes):
    with path.open("a") as file:
        write_episodes(file, episodes)
    return path


def names_in(path):
    return [image_urls(json.loads(line)["messages"]) for line in path.read_text().splitlines()]


TEXT = Trajectory(
    index=1,
    messages=[{"role": "user", "content": "é"}],
    stop=StopReason.DONE,
    branches=[Branch([1, 2], [1], [-1 / 3], [0], [0])],
    conversations=[Conversation([], 1, [0])],
)


def test_a_line_with_no_image_is_as_it_always_was(tmp_path):
    expected = json.dumps({"format": 1, "reward": 0.0, **dataclasses.asdict(TEXT)}) + "\n"
    assert saved(tmp_path / "text.jsonl", [TEXT]).read_text() == expected
    assert [path.name for path in tmp_path.iterdir()] == ["text.jsonl"]


@pytest.mark.parametrize("reason", ["", "\ud800"], ids=["quick reader", "general reader"])
def test_each_image_is_one_file_and_one_string(tmp_path, reason):
    episodes = [seeing(0), TEXT, dataclasses.replace(seeing(0, 1), reason=reason)]
    episodes[0].messages[0]["content"][0]["image_url"]["detail"] = "low"
    path = saved(tmp_path / "out.jsonl", episodes[:2])
    (first,) = (tmp_path / "out.images").iterdir()
    before = first.stat()
    saved(path, episodes[2:])

    assert (first.stat().st_ino, first.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert first.name == f"{hashlib.sha256(first.read_bytes()).hexdigest()}.png"
    assert {each.name for each in first.parent.iterdir()} == {*names_in(path)[2]}
    assert [json.loads(line)["format"] for line in path.read_text().splitlines()] == [2, 1, 2]
    assert holds_episodes(path)
    assert (loaded := load_episodes(path)) == episodes
    assert image_urls(loaded[0].messages)[0] is image_urls(loaded[2].messages)[0]


@pytest.mark.parametrize("damage", ["missing", "altered", "pipe"])
def test_a_lost_image_costs_only_its_episodes(tmp_path, caplog, damage):
    path = saved(tmp_path / "out.jsonl", episodes := [seeing(0), seeing(0, 1), TEXT])
    (lost := tmp_path / "out.images" / names_in(path)[1][1]).unlink()
    if damage == "altered":
        noise(2).save(lost)
    elif damage == "pipe":
        os.mkfifo(lost)
    assert load_episodes(path) == episodes[::2]
    assert f"1 of the 3 episodes in {path} are left out: the image {lost}" in caplog.text
    assert load_episodes(saved(path, [seeing(1)])) == [*episodes, seeing(1)]


@pytest.mark.parametrize("reference", ["../{name}", "{folder}/{name}", "file://{folder}/{name}", "{name}/.."])
def test_a_line_can_name_no_path(tmp_path, caplog, reference):
    path = saved(tmp_path / "out.jsonl", [seeing(0), TEXT])
    (file,) = (tmp_path / "out.images").iterdir()
    file.rename(tmp_path / file.name)
    path.write_text(path.read_text().replace(file.name, reference.format(name=file.name, folder=tmp_path)))
    assert load_episodes(path) == [TEXT]
    assert "is not the name of a saved image" in caplog.text


def test_no_line_is_written_without_its_image(tmp_path):
    (tmp_path / "out.images").write_text("mine")
    with pytest.raises(InfrastructureError, match=r"cannot write .*out\.images"):
        saved(tmp_path / "out.jsonl", [seeing(0)])
    assert (tmp_path / "out.jsonl").read_text() == ""
    with pytest.raises(InputError, match="named file"):
        write_episodes(io.StringIO(), [seeing(0)])


@pytest.mark.anyio
async def test_saved_episodes_are_rescored(tmp_path):
    envs = gym.make_vec("test/Slides-v0", 2)
    played = await rollout(envs, Says(lambda episode: "a" + "1" * episode.index), range(3))
    again = await rescore(envs, load_episodes(saved(tmp_path / "out.jsonl", played)))
    assert [(own.messages, own.reward) for own in again] == [(own.messages, own.reward) for own in played]


def test_a_run_has_one_folder_and_what_is_set_aside_keeps_its_images(tmp_path):
    folder = RunFolder(tmp_path)
    folder.save_episodes("step", 1, [seeing(0)])
    for name in ("", "episodes"):
        folder.save_episodes("eval", 0, [seeing(0, 1)], name)
    assert [path.parent for path in tmp_path.rglob("*.png")] == [tmp_path / "episodes/images"] * 2
    folder.note_changes([{"key": "eval.tasks", "from": 1, "to": 2}])
    assert [load_episodes(path) for path in tmp_path.glob("set-aside/**/*.jsonl")] == [[seeing(0, 1)]] * 2


def test_a_run_is_resumed_and_its_branch_stands_alone(seeing_model, tmp_path):
    def recipe(steps):
        task = ["env.id=test/Slides-v0", "env.max_reply_tokens=4", "env.unfinished=grade", "eval.tasks=1"]
        sizes = [f"steps={steps}", "tasks_per_step=1", "group_size=2"]
        return load_recipe(None, [f"model={seeing_model('idefics3')}", *task, *sizes])

    train(recipe(1), parent := tmp_path / "parent")
    train(recipe(2), parent, resume=True)
    train(recipe(3), child := tmp_path / "child", branch_from=parent)
    expected = load_episodes(parent / "episodes/eval-000000.jsonl")
    parent.rename(tmp_path / "gone")
    assert load_episodes(child / "episodes/eval-000000.jsonl") == expected != []
    assert all(image_urls(each.messages) for each in load_episodes(child / "episodes/step-000003.jsonl"))


def test_an_evaluation_plays_again_what_lost_its_image(seeing_model, tmp_path):
    command = ["eval", "test/Slides-v0", "rows=30", "--model", seeing_model("idefics3"), "--tasks", "2"]
    command += ["--max-tokens", "4", "--out", str(out := tmp_path / "out.jsonl")]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    (tmp_path / "out.images" / names_in(out)[0][0]).unlink()
    assert CliRunner().invoke(app, [*command, "--resume"], catch_exceptions=False).exit_code == 0
    assert sorted(episode.index for episode in load_episodes(out)) == [0, 1]
    assert {path.name for path in tmp_path.iterdir()} == {"out.jsonl", "out.images", "out.settings.json"}
