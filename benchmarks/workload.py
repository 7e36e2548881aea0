"""The work of a timed GRPO step, which toolgym and its peers all do: flags, model, prompts and report."""

import argparse
import json
import random
import resource
import sys
import time
from itertools import pairwise
from statistics import median

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from toolgym_trainer.hardware.precision import cpu_has_bfloat16

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
WORDS = ("one", "two", "sun", "moon", "rain", "wind", "road", "door", "book", "fish")
_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)


def _shape(model_type: str, *sizes: int, **more: object) -> dict:
    return {"model_type": model_type, **dict(zip(_FIELDS, sizes, strict=True)), **more}


_SMALL = 49_152, 640, 1792, 12, 8, 2, True
# Three have Qwen2.5's sizes. The others have about 100M parameters, and their family's mix of layers.
SHAPES = {
    "qwen-0.5b-shape": _shape("qwen2", 151_936, 896, 4864, 24, 14, 2, True),
    "qwen-1.5b-shape": _shape("qwen2", 151_936, 1536, 8960, 28, 12, 2, True),
    "qwen-7b-shape": _shape("qwen2", 152_064, 3584, 18_944, 28, 28, 4, False),
    "qwen3.5-shape": _shape(
        "qwen3_5_text", *_SMALL, head_dim=128, linear_num_key_heads=6, linear_num_value_heads=6
    ),
    "lfm2-shape": _shape("lfm2", *_SMALL, full_attn_idxs=[2, 5, 8, 10], block_auto_adjust_ff_dim=False),
    "granite-hybrid-shape": _shape(
        "granitemoehybrid",
        *_SMALL,
        layer_types=(["mamba"] * 5 + ["attention"]) * 2,
        num_local_experts=0,
        shared_intermediate_size=1792,
        mamba_n_heads=20,
        mamba_d_state=128,
    ),
    "gpt-oss-shape": _shape(
        "gpt_oss", 49_152, 640, 320, 12, 8, 2, True, num_local_experts=8, num_experts_per_tok=2
    ),
    "qwen3-moe-shape": _shape(
        "qwen3_moe", *_SMALL, num_experts=32, num_experts_per_tok=4, moe_intermediate_size=96
    ),
    "nemotron-h-shape": _shape(
        "nemotron_h",
        *_SMALL,
        layers_block_type=["mamba", "moe", "mamba", "moe", "attention", "moe"] * 2,
        mamba_num_heads=20,
        n_groups=2,
        n_routed_experts=16,
        moe_intermediate_size=384,
        moe_shared_expert_intermediate_size=768,
    ),
    "gemma4-shape": _shape(
        "gemma4_text", *_SMALL, head_dim=64, global_head_dim=128, hidden_size_per_layer_input=0
    ),
    "bloom-shape": {
        "model_type": "bloom",
        "vocab_size": 49_152,
        "hidden_size": 640,
        "n_layer": 12,
        "n_head": 8,
    },
}


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model", default=SMOL, help=f"a hub id or folder; or random weights: {', '.join(SHAPES)}"
    )
    parser.add_argument(
        "--tokenizer", default=SMOL, help="a hub id or folder; or 'words', which needs no file"
    )
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--prompt-len", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=32, help="in each turn")
    parser.add_argument("--steps", type=int, default=4, help="the first is the warm-up")
    parser.add_argument(
        "--micro", type=int, default=8, help="sequences in a peer's pass; toolgym cuts its own"
    )
    parser.add_argument("--continuous", action="store_true", help="for TRL; toolgym always batches so")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="bfloat16" if torch.cuda.is_available() or cpu_has_bfloat16() else "float32",
        help="of both sides' arithmetic; by default the quicker on this machine",
    )
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--result-len", type=int, default=16, help="a tool result's mean length")
    parser.add_argument(
        "--images", action="store_true", help=f"a picture in each prompt; for --model {SMOL_VLM}"
    )
    return parser


def load_model(name: str):
    if name == SMOL_VLM:
        return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    if name in SHAPES:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]))
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def load_processor(name: str):
    return AutoProcessor.from_pretrained(name, **ONE_TILE)


def load_tokenizer(name: str):
    if name != "words":
        return AutoTokenizer.from_pretrained(name)
    core = Tokenizer(models.BPE())  # of bytes, since transformers reloads a Qwen model's as that
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([f" {word}" for word in WORDS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")


def words(rng: random.Random, count: int) -> str:
    """A token for each."""
    return "".join(f" {word}" for word in rng.choices(WORDS, k=count))


def prompts(arguments: argparse.Namespace, spare: int = 0) -> list[str]:
    rng = random.Random(0)
    return [words(rng, arguments.prompt_len) for _ in range(arguments.prompts * arguments.steps + spare)]


def pictures(count: int) -> list[Image.Image]:
    rng = random.Random(0)
    return [Image.frombytes("RGB", (256, 256), rng.randbytes(3 * 256 * 256)) for _ in range(count)]


def tool_result(rng: random.Random, mean: int) -> str:
    return words(rng, rng.randint(mean // 2, mean + mean // 2))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def report(
    arguments: argparse.Namespace, times: list[float], generating: list[float], **more: object
) -> None:
    """`times` are the first step's start and each step's end."""
    warm_up, *steps = (end - start for start, end in pairwise(times))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    figures = {
        "step_s": round(median(steps), 3),
        "generate_s": round(median(generating[1:]), 3),
        "peak_gib": round(peak / 2**30, 1),
        "first_step_s": round(warm_up, 3),
    }
    print(json.dumps(vars(arguments) | figures | more))
