"""Sharing a GPU's memory between the learner and vLLM, and the dry run's verdict. The GPUs are made up."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from support import make_tokenizer
from toolgym import InputError
from toolgym_cli.commands.dry_run import show_dry_run
from toolgym_trainer import load_recipe, make_backend
from toolgym_trainer.config.recipe import Hardware, change_recipe
from toolgym_trainer.diagnostics.dry_run import dry_run
from toolgym_trainer.hardware.memory import GIB, estimate_memory
from toolgym_trainer.samplers.engine import cuda
from toolgym_trainer.samplers.vllm.adapters import VllmAdapters
from toolgym_trainer.samplers.vllm.checks import check_this_machine
from toolgym_trainer.samplers.vllm.sampler import make_replicas
from toolgym_trainer.samplers.vllm.sizing import share_gpus

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_attention_heads": 32, "max_position_embeddings": 40_960}
DENSE = {**QWEN3, "model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
SHAPES = {
    # transformers' defaults are Qwen3.5-9B's, with the largest tower.
    "3.5-9b": {"model_type": "qwen3_5"},
    "3.5-4b": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
    },
    "4b": {**DENSE, "hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    "8b": {**DENSE, "hidden_size": 4096, "intermediate_size": 12_288},
    "30b": {**QWEN3, "model_type": "qwen3_moe", "num_hidden_layers": 48, "num_key_value_heads": 4},
}
FILES = "sampler=vllm", f"sampler.command={sys.executable}"


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    """A function from a model's size, a shipped recipe and overrides to a recipe. There are no weights."""
    folder = tmp_path_factory.mktemp("shapes")
    for name, shape in SHAPES.items():
        AutoConfig.for_model(**shape).save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)

    def make(size, name, *overrides):
        limit = load_recipe(name).env.max_reply_tokens
        task = "env.id=test/Digits-v0", f"env.max_reply_tokens={limit}", "rollout.slots=1", "eval.tasks=1"
        return load_recipe(name, [f"model={folder / size}", *task, *overrides])

    return make


@pytest.fixture
def gpus(monkeypatch):
    def install(count, total=80, free=79):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: True)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, total * GIB))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total * GIB)
        )

    install(0)
    return install


def launch_options(recipe, tmp_path):
    replicas = make_replicas(recipe.sampler, recipe.model, None, tmp_path, share_gpus(recipe, 2000))
    return [replica._server.options() for replica in replicas]


@pytest.mark.parametrize(("lora", "bytes_each"), [("lora.rank=32", 2), ("lora=null", 12)])
@pytest.mark.parametrize("free", [79, 70])
def test_a_server_on_the_learners_gpu_leaves_room_for_the_optimizer(
    shaped, gpus, tmp_path, lora, bytes_each, free
):
    gpus(1, free=free)
    (options,) = launch_options(recipe := shaped("4b", "gsm8k-1gpu", *FILES, lora), tmp_path)
    left = free * GIB - options["gpu-memory-utilization"] * 80 * GIB
    staying = bytes_each * estimate_memory(recipe, 0).model.parameters
    assert staying + 4 * GIB < left < staying + 10 * GIB
    assert options["enable-sleep-mode"] is True


def test_a_server_that_may_not_sleep_leaves_room_for_the_whole_update(shaped, gpus, tmp_path):
    gpus(1)
    recipe = shaped("4b", "gsm8k-1gpu", *FILES, "sampler.args.enable_sleep_mode=false")
    ((share,), (options,)) = share_gpus(recipe, 2000), launch_options(recipe, tmp_path)
    assert (share.sleeps, options["enable-sleep-mode"]) == (False, False)
    assert share.utilization * 80 * GIB + estimate_memory(recipe, 2000).total < 79 * GIB


def test_only_the_servers_on_the_learners_gpus_sleep(shaped, gpus, tmp_path):
    gpus(2)
    placed = "backend.kwargs.device=cuda:1", "sampler.gpus=[0, 1]", "sampler.replicas=2"
    alone, sharing = share_gpus(shaped("4b", "gsm8k-1gpu", *FILES, *placed), 2000)
    assert (alone.sleeps, sharing.sleeps, sharing.utilization < alone.utilization < 1) == (False, True, True)


def test_a_stated_share_wins_and_a_server_with_no_room_is_refused(shaped, gpus, tmp_path):
    gpus(1, total=16, free=15)
    with pytest.raises(InputError, match=r"vLLM needs 9\.\d GiB, and beside the learner it has room for"):
        share_gpus(shaped("4b", "gsm8k-1gpu", *FILES), 2000)
    stated = shaped("4b", "gsm8k-1gpu", *FILES, "sampler.args.gpu_memory_utilization=0.35")
    assert launch_options(stated, tmp_path)[0]["gpu-memory-utilization"] == 0.35


def test_the_tinker_server_sizes_vllm_too(shaped, gpus):
    gpus(1)
    recipe = shaped("4b", "gsm8k-1gpu", *FILES)
    hardware = Hardware(backend=recipe.backend, sampler=recipe.sampler)
    (share,) = VllmAdapters(None, recipe.model, hardware, 64, 2000).sampler._shares
    assert (0.2 < share.utilization < 0.5, share.sleeps) == (True, False)


@pytest.mark.parametrize("task", ["gsm8k", "code", "sql", "search", "repo"])
@pytest.mark.parametrize("stated", [[], ["sampler.args.gpu_memory_utilization=null"]])
def test_the_recipes_for_eight_gpus_fit_and_leave_room_for_the_transfer(shaped, gpus, task, stated):
    recipe = shaped("3.5-9b", f"{task}-8gpu", *stated)
    assert dry_run(recipe, gpu_gib=79).problems == []
    gpus(8)
    assert [
        (1 - share.utilization) * 80 > 3.9 and not share.sleeps for share in share_gpus(recipe, 2000)
    ] == [True] * 4


def test_the_repository_recipe_fits_one_gpu(shaped, gpus):
    assert dry_run(shaped("3.5-4b", "repo-1gpu"), gpu_gib=79).problems == []


def test_the_recipe_for_a_30b_mixture_fits_eight_gpus(shaped, gpus):
    found = dry_run(shaped("30b", "gsm8k-moe-8gpu"), gpu_gib=79)
    assert (found.problems, found.memory.gpus, found.memory.learner.model.parameters // 10**9) == ([], 8, 30)


@pytest.mark.parametrize("task", ["gsm8k", "code", "sql", "search"])
@pytest.mark.parametrize(("in_4bit", "gib"), [(False, 22), (True, 11)])
def test_the_recipes_for_one_gpu_fit_a_small_card(shaped, gpus, task, in_4bit, gib):
    found = dry_run(shaped("3.5-4b", f"{task}-1gpu", f"backend.kwargs.load_in_4bit={in_4bit}"), gpu_gib=gib)
    assert (found.problems, found.memory.learner.model.parameters // 10**9) == ([], 4)


def test_an_adapter_on_experts_is_counted(shaped, gpus):
    targets = "lora.targets=attention", "lora.targets=attention,experts"
    without, both = (estimate_memory(shaped("30b", "gsm8k-1gpu", each), 0).total for each in targets)
    assert both - without == 16 * 32 * 48 * 128 * (2048 + 2 * 768 + 768 + 2048)


def test_a_model_that_does_not_fit_is_not_valid_and_each_advice_is(shaped, gpus, capsys):
    assert not show_dry_run(recipe := shaped("30b", "gsm8k-8gpu"), as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert (found["valid"], found["memory"]["total"] > 113 * GIB, found["memory"]["available"]) == (
        False,
        True,
        80 * GIB,
    )
    assert (len(found["ways_to_fit"]), "80.0 GiB" in found["problems"][0]) == (3, True)
    for way in found["ways_to_fit"]:
        assert dry_run(change_recipe(recipe, way.partition("  ")[0].split())).problems == []
    assert dry_run(recipe, gpu_gib=141).problems == []


def test_advice_to_shard_keeps_the_backends_arguments(shaped, gpus):
    recipe = shaped("8b", "gsm8k-1gpu", "lora=null")
    (way,) = (
        each for each in dry_run(recipe).ways_to_fit if "backend=fsdp" in each and "offload" not in each
    )
    changed = change_recipe(recipe, way.partition("  ")[0].split())
    assert (changed.backend.kwargs["activation_checkpointing"], dry_run(changed).problems) == (True, [])


def test_advice_says_how_many_gpus_it_takes_and_has_a_way_for_one(shaped, gpus):
    ways = dry_run(shaped("4b", "gsm8k-1gpu", "sampler=vllm"), gpu_gib=18).ways_to_fit
    assert any(way.endswith("it takes 1 GPU and 7.5 GiB of CPU memory)") for way in ways), ways
    assert (
        dry_run(shaped("8b", "gsm8k-8gpu", "sampler.gpus=[8,9,10,11]", "backend.kwargs.ranks=8")).memory.gpus
        == 12
    )


@pytest.mark.parametrize(
    ("override", "gib", "note"),
    [
        ("optimizer.learning_rate=1e4", 80, "learning_rate is 10000"),
        ("template_kwargs.enable_thinkng=false", 80, "never reads template_kwargs.enable_thinkng"),
        ("seed=0", 15, "fits by less than a tenth"),
    ],
)
def test_a_likely_slip_gets_a_note(shaped, gpus, override, gib, note):
    found = dry_run(shaped("4b", "gsm8k-1gpu", override), gpu_gib=gib)
    assert (found.problems, note in " ".join(found.unchecked)) == ([], True)


def test_the_estimate_is_compared_with_the_learners_own_gpu(shaped, gpus):
    gpus(1, total=16, free=12)
    (problem,) = dry_run(shaped("4b", "gsm8k-1gpu")).problems[:1]
    assert problem.endswith("and has 12.0 GiB.")


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("env.max_reply_tokens=20480", "max_reply_tokens is 20480, and sampler.args.max_model_len is 2048"),
        ("sampler.args.max_model_len=1K", "max_reply_tokens is 1024, and sampler.args.max_model_len is 1024"),
        (
            "sampler.args.gpu_memory_utilization=0.99",
            "gives vLLM 79.2 GiB, and on its own GPU it has room for 76.8",
        ),
        ("sampler.args.gpu_memory_utilization=0.1", "gives it 8.0 GiB"),
    ],
)
def test_a_dry_run_names_settings_that_do_not_go_together(shaped, gpus, override, problem):
    assert problem in dry_run(shaped("8b", "gsm8k-8gpu", override)).problems[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("backend.kwargs.load_in_4bit=true", "needs backend.name=local"),
        ("backend.kwargs.load_in_8bit=true", "unexpected keyword argument 'load_in_8bit'"),
        ("backend=local backend.kwargs.device=cuda backend.kwargs.load_in_4bit=true", "load_in_4bit"),
        ("backend.kwargs.offload=some", "offload must be true or false"),
        ("backend.kwargs.device=cuda:1", "cpu or cuda, not cuda:1"),
        (
            "backend.kwargs.device=cpu sampler.urls=http://127.0.0.1:9",
            "vllm beside the trainer|learner on a GPU",
        ),
        ("sampler.sync=ipc", "reaches only the learner's GPUs, and not GPU 4"),
        ("sampler.gpus=[4,5,6] sampler.replicas=1", "32 attention heads over 3 GPUs"),
        ("sampler.args.max_model_len=64k", "is 64000, and the model's context is 40960"),
        ("sampler.args.max_model_len=long", "a number of tokens or auto"),
        ("sampler.args.max_model_len=16", "leaves no room for a reply"),
        ("sampler.args.gpu_memory_utilization=90", "a share from 0 to 1"),
        ("sampler.args.tensor_parallel_size=4", "is 4, and each server has 1 of sampler.gpus"),
        ("lora.rank=48 sampler.sync=files sampler.args.max_lora_rank=16", "max_lora_rank is 16"),
        ("backend.kwargs.gradient_checkpointing=true", "choose from activation_checkpointing"),
        ("lora.rank=1024 sampler.sync=files", "rank up to 512"),
    ],
)
def test_a_dry_run_with_no_gpu_refuses_what_a_run_would(shaped, gpus, overrides, message):
    with pytest.raises(InputError, match=message):
        dry_run(shaped("8b", "gsm8k-8gpu", *overrides.split()))


def test_servers_need_the_gpus_that_they_name(shaped, gpus):
    gpus(6)
    with pytest.raises(InputError, match="GPU 7, and this machine has GPUs 0 to 5"):
        check_this_machine(shaped("8b", "gsm8k-8gpu", f"sampler.command={sys.executable}").sampler)


def test_the_built_in_engines_cache_leaves_room_for_the_optimizer(tiny_model, gpus, monkeypatch):
    gpus(1, free=1)
    monkeypatch.setattr(cuda, "make_engine", lambda network, thread, tokens, states: tokens)
    backend = make_backend("local", tiny_model("llama"), {"device": "cpu"})
    _, base = backend._load(tiny_model("llama"))
    backend._device = torch.device("cuda")
    full, adapter = (backend._make_engine(base, trains_all) for trains_all in (True, False))
    freed = 4 * (adapter - full) * 4 * base.support.cache_values_per_token
    assert freed == pytest.approx(8 * base.network.module.num_parameters(), rel=0.01)
