import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_tokenizer, real_template
from toolgym import InputError
from toolgym_agent import Renderer
from toolgym_trainer import load_recipe, make_backend
from toolgym_trainer.config.parsing import dump_yaml, parse_overrides, parse_yaml
from toolgym_trainer.config.recipe import change_recipe
from toolgym_trainer.rollout.preflight import check_plan
from toolgym_trainer.rollout.tasks import plan_tasks

RECIPE = (
    "model: m\nenv:\n  id: a/B-v0\n  kwargs: {level: 1}\n  max_turns: 3\noptimizer:\n  learning_rate: 2e-5\n"
)


@pytest.fixture
def recipe_file(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE + "eval: {tasks: 5, kwargs: {level: 2}}\n")
    return path


def test_overrides_merge_into_the_recipe(recipe_file):
    recipe = load_recipe(
        recipe_file, ["env.id=a/B-v0", "env.kwargs.retries=2", "lora.rank=4", "temperature=1"]
    )
    assert recipe.env.kwargs == {"level": 1, "retries": 2}
    assert (recipe.env.max_turns, recipe.lora.rank, recipe.optimizer.learning_rate) == (3, 4, 2e-5)


def test_another_task_drops_the_old_ones_settings_in_any_order(recipe_file):
    recipe = load_recipe(recipe_file, ["env.kwargs.data=x.jsonl", "env.id=a/C-v0"])
    assert (recipe.env.kwargs, recipe.env.max_turns) == ({"data": "x.jsonl"}, None)
    assert (recipe.eval.kwargs, recipe.eval.tasks) == ({}, 5)
    assert load_recipe().env.max_reply_tokens < load_recipe(None, ["env.id=a/C-v0"]).env.max_reply_tokens


def test_a_name_stands_for_its_section_and_another_drops_the_rest():
    recipe = load_recipe("gsm8k-8gpu", ["algorithm.loss_settings.clip_low_threshold=0.7", "algorithm=dapo"])
    assert recipe.algorithm.loss_settings == {"clip_low_threshold": 0.7, "clip_high_threshold": 1.28}
    assert load_recipe("gsm8k-8gpu", ["backend=fsdp"]).backend.kwargs["ranks"] == 4
    assert load_recipe(None, ["algorithm=dapo", "algorithm.loss=ppo"]).algorithm.loss_settings
    saved = load_recipe(None, ["algorithm=dapo"])
    assert change_recipe(saved, ["algorithm.loss=mine:own"]).algorithm.loss_settings == {}
    assert change_recipe(saved, ["algorithm.loss=ppo"]) == saved
    for change in ("ranks=8", "ranks=null", "launcher=ray"):
        with pytest.raises(InputError, match=r"sampler\.(gpus|urls)"):
            load_recipe("gsm8k-8gpu", [f"backend.kwargs.{change}"])
    laptop = load_recipe("gsm8k-8gpu", ["backend=local", "backend.kwargs.plain=true", "sampler=builtin"])
    assert (laptop.backend.kwargs, laptop.sampler.gpus) == ({"plain": True}, [])


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize(
    ("task", "data"),
    [
        ("gsm8k", "gsm8k/test.jsonl"),
        ("code", "apps/train"),
        ("repo", None),
        ("sql", "spider/dev.json"),
        ("search", "hotpotqa/hotpotqa_train.json"),
    ],
)
def test_the_gpu_recipes_suit_their_tasks_and_backends(public_data, request, task, data, gpus):
    if task in ("code", "repo"):
        request.getfixturevalue("local")
    folders = [f"env.kwargs.databases={public_data}/spider/database"] * (task == "sql")
    small = "backend.kwargs.device=cpu", "rollout.slots=1"
    folders += [f"env.kwargs.data={public_data / data}"] if data else []
    recipe = load_recipe(f"{task}-{gpus}gpu", [*small, *folders])
    assert recipe.backend.kwargs.get("ranks", 1) + len(recipe.sampler.gpus) == gpus
    make_backend(recipe.backend.name, recipe.model, recipe.backend.kwargs)
    with plan_tasks(recipe) as plan:
        renderer = Renderer(make_tokenizer(real_template("qwen3")), template_kwargs=recipe.template_kwargs)
        asyncio.run(check_plan(plan, 1, renderer, 100_000))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_recipe(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(RECIPE)
    (tmp_path / "saved.yaml").write_text(f"---\n# é\n\n{RECIPE}", encoding=encoding, newline="\r\n")
    assert load_recipe(tmp_path / "saved.yaml") == load_recipe(tmp_path / "clean.yaml")


def test_quoted_numbers_and_empty_sections_are_read_as_meant(tmp_path):
    (tmp_path / "typed.yaml").write_text(
        'model: m\nsteps: "3"\neval:\nenv:\n  id: a\n  kwargs:\n    # level: 1\n'
    )
    recipe = load_recipe(tmp_path / "typed.yaml")
    assert (recipe.steps, recipe.eval.tasks, recipe.env.kwargs) == (3, 64, {})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("step=3", r"no setting step; did you mean steps\?"),
        ("learning_rate=1e-5", r"did you mean optimizer.learning_rate\?"),
        ("top_p=0.8", "no setting top_p"),
        ("steps=0", "steps should be greater than or equal to 1, not 0"),
        ("steps=ten", "steps should be a valid integer, not 'ten'"),
        ("steps=true", "steps should be a valid integer"),
        ("group_size=1", "group_size should be greater than or equal to 2"),
        ("temperature=.nan", "temperature should be a finite number"),
        ("env=toolgym/Math-v0", "env should be a section"),
        ("algorithm=grop", r"did you mean grpo\?"),
        ("algorithm=sft", "algorithm.episodes go together"),
        ("algorithm=distill", "needs its teacher"),
        ("algorithm.reference=m", "algorithm.kl must be above 0"),
        ("rollout.lookahead=1", "cannot be above rollout.staleness"),
        ("sampler.urls=http://127.0.0.1:8000", "needs sampler.name=vllm"),
        ("sampler={name: vllm, urls: localhost}", "must be like http"),
        ("sampler={name: vllm, gpus: [1, 2, 3], replicas: 2}", "cannot be shared among 2"),
        ("sampler.replicas=2", "needs sampler.name=vllm"),
        ("algorithm.loss_settings.clip_high_threshold=0.28", "they lie around 1"),
        ("sampler={name: vllm, sync: nccl}", "gpus that the learner does not take"),
        ("steps", "expected key=value"),
        ("env.kwargs.tools=[", "the value of env.kwargs.tools, line 1 is not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("model: m", "the setting env is missing"),
        (RECIPE + "model: n", "line 8 is not valid YAML: found duplicate key"),
        ("env:\n\tid: x", "line 2 is not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (RECIPE + "format: 2", "has format 2"),
        ("a: &a [x, x]\nb: [*a, *a]\n" + RECIPE, "no setting a"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    "text", ["Answer: yes # or no", "no", "2024-01-02", "a/b.jsonl", "*", "", "x=y", "-"]
)
def test_text_stays_as_typed(text):
    assert parse_overrides([f"key={text}"]) == {"key": text}


TEXT = st.text(
    st.characters(max_codepoint=0xFFFF, categories=["L", "N", "P", "S"]) | st.sampled_from(" \n"), max_size=9
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=4)


@given(VALUES)
def test_any_json_value_can_be_typed_and_saved(value):
    settings = parse_overrides([f"a.b={json.dumps(value, ensure_ascii=False)}"])
    assert settings == {"a": {"b": value}}
    assert parse_yaml(dump_yaml(settings), "saved") == settings
