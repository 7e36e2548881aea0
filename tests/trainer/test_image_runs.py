"""Whole runs on tasks and files with images."""

import json

import pytest
from safetensors.torch import load_file
from transformers import AutoImageProcessor

import toolgym
from learning import episodes_of, metrics_of
from support import share_of_digits
from toolgym import InputError
from toolgym.chat.messages import image_urls
from toolgym_trainer import export, load_recipe, train
from toolgym_trainer.backends import local
from toolgym_trainer.bridges import export_rows
from vision import noise, saying

toolgym.register("test/Photos-v0", verifier=share_of_digits)


@pytest.fixture
def seeing_recipe(seeing_model):
    def make(*overrides, architecture="idefics3", task="test/Slides-v0"):
        settings = [f"model={seeing_model(architecture)}", "steps=2", "tasks_per_step=2", "group_size=4"]
        settings += [f"env.id={task}", "env.max_reply_tokens=12", "env.unfinished=grade", "eval.tasks=2"]
        return load_recipe(None, [*settings, "optimizer.learning_rate=0.01", *overrides])

    return make


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(local, "load_module", lambda *_, **__: pytest.fail("the weights were loaded"))


def photos(folder, count=30):
    """Every row has the same question and answer."""
    for number in range(count):
        noise(number).save(folder / f"{number}.png")
    rows = [{"question": "What is it?", "answer": "1", "image": f"{number}.png"} for number in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"env.kwargs.data={folder / 'rows.jsonl'}"


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("idefics3", ["algorithm.kl=0.1"]),
        ("qwen3_5_moe", ["lora.rank=4", "algorithm.kl=0.1"]),
        ("gemma4_large", ["algorithm=ppo", "rollout.staleness=0"]),
    ],
)
def test_the_learner_scores_what_the_sampler_saw(seeing_recipe, tmp_path, architecture, settings):
    train(seeing_recipe(*settings, architecture=architecture), tmp_path)
    steps = [line for line in metrics_of(tmp_path) if "logprob_gap" in line]
    assert len(steps) == 2
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in steps)


def test_rows_that_differ_only_in_their_image_are_split_and_a_damaged_one_costs_itself(
    seeing_recipe, tmp_path
):
    data = photos(tmp_path)
    (tmp_path / "7.png").write_bytes((tmp_path / "7.png").read_bytes()[:200])
    train(seeing_recipe(data, "steps=3", "tasks_per_step=9", task="test/Photos-v0"), tmp_path / "run")
    trained = [each for step in episodes_of(tmp_path / "run") for each in step if each.reward is not None]
    assert 7 not in {each.index for each in trained}
    assert len({url for each in trained for url in image_urls(each.messages)}) >= 25


def test_image_settings_reach_the_run_and_its_export(seeing_recipe, tmp_path):
    recipe = seeing_recipe(
        "steps=1", "image_kwargs.do_image_splitting=false", "backend.kwargs.train_vision=true"
    )
    train(recipe, tmp_path / "run")
    assert len(episodes_of(tmp_path / "run")[0][0].branches[0].tokens) < 100
    export(tmp_path / "run", tmp_path / "out")
    assert AutoImageProcessor.from_pretrained(tmp_path / "out").do_image_splitting is False
    before, after = (load_file(f"{each}/model.safetensors") for each in (recipe.model, tmp_path / "out"))
    assert any("vision_model" in name and not before[name].equal(after[name]) for name in before)


def test_sft_learns_what_only_the_images_tell(seeing_model, tmp_path):
    for number in range(2):
        noise(number).save(tmp_path / f"{number}.png")
    rows = [
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "image"}, {"type": "text", "text": f"Which? {n // 2:02}"}],
                },
                {"role": "assistant", "content": [{"type": "text", "text": "xy"[n % 2]}]},
            ],
            "images": [f"{n % 2}.png"],
        }
        for n in range(40)
    ]
    (file := tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"model": seeing_model("idefics3"), "steps": 30, "tasks_per_step": 1}
    recipe |= {"algorithm": {"name": "sft", "episodes": str(file)}, "optimizer": {"learning_rate": 0.002}}
    summary = train(recipe, tmp_path / "run")
    # Without the images, one token in three would cost ln 2.
    assert summary["eval_loss_after"] < 0.1


def test_sft_goes_on_from_a_runs_saved_episodes_and_from_solutions(seeing_recipe, tmp_path):
    data = photos(tmp_path)
    toolgym.register("test/Agreeable-v0", verifier=lambda *_: 1.0)
    settings = data, "algorithm.name=sft", "steps=1"
    train(seeing_recipe(*settings, "algorithm.episodes=solutions", task="test/Agreeable-v0"), tmp_path / "a")
    saved = f"algorithm.episodes={tmp_path}/a/episodes/step-*.jsonl"
    train(seeing_recipe(*settings, saved, task="test/Agreeable-v0"), tmp_path / "b")
    first, second = ([line["loss"] for line in metrics_of(tmp_path / run) if "loss" in line] for run in "ab")
    assert first == pytest.approx(second, abs=1e-4)


def test_a_text_model_is_refused_before_its_weights_load(recipe, tmp_path, no_weights):
    with pytest.raises(InputError, match="cannot be shown images: it is a text-only model"):
        train(recipe(task="test/Slides-v0"), tmp_path / "rl")
    with pytest.raises(InputError, match="image_kwargs does not apply"):
        train(recipe("image_kwargs.do_image_splitting=false"), tmp_path / "settings")
    row = {"messages": [saying("user", noise(0), "Hm?"), {"role": "assistant", "content": "Yes."}]}
    (file := tmp_path / "chats.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match="text-only model"):
        train(recipe("algorithm.name=sft", f"algorithm.episodes={file}"), tmp_path / "sft")


def test_a_text_model_is_refused_a_task_whose_tool_draws(recipe, tmp_path, no_weights):
    from PIL import Image

    def draw() -> Image.Image:
        """Draw something."""
        return noise(0)

    toolgym.register(
        "test/Draws-v0", data=[{"question": q} for q in "abc"], verifier=share_of_digits, tools=[draw]
    )
    with pytest.raises(InputError, match="text-only model"):
        train(recipe(task="test/Draws-v0"), tmp_path)


def test_rows_for_other_trainers_are_refused_and_not_stripped(tmp_path):
    with pytest.raises(InputError, match="shows images"):
        export_rows("test/Slides-v0", tmp_path / "rows", "skyrl")
