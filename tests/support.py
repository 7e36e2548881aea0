"""Small tasks and models that the tests share."""

import functools
import importlib.util
import json
import time
from pathlib import Path

import toolgym

ROWS = [{"question": f"Say {word} backwards.", "answer": word[::-1]} for word in ("abc", "héllo", "中文🙂")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_ARGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "distributed_executor_backend": "uni",
    "max_model_len": 512,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
}


def reverse(text: str) -> str:
    """Reverse a string."""
    return text[::-1]


def exact(response, task):
    return response.strip() == task["answer"]


def share_of_digits(response, task):
    return sum(character in "0123456789" for character in response) / max(len(response), 1)


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Countdown(toolgym.ChatEnv):
    """Pays 1 for each number said in turn, from 3 down to 1."""

    def __init__(self, **kwargs):
        super().__init__([{"start": 3}], **kwargs)

    def begin(self, task):
        self.expected = task["start"]
        return f"Count down from {self.expected}."

    def respond(self, response):
        right = response == str(self.expected)
        self.expected -= 1
        return toolgym.Turn("Go on." if self.expected else "", float(right), done=not self.expected)


toolgym.register("test/Reverse-v0", data=ROWS, verifier=exact, tools=[reverse])
toolgym.register("test/Countdown-v0", Countdown)
# Any sample has some share of digits, so a random model gives groups that are not tied, and can learn.
toolgym.register("test/Digits-v0", data=[{"question": f"Q{n}"} for n in range(20)], verifier=share_of_digits)


def real_template(name):
    """A published model's chat template, from the copies that TRL ships."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def make_tokenizer(template=CHATML, eos="<|im_end|>", special=("<|im_start|>", "<|endoftext|>"), **named):
    """One token for each byte, and one merge, so that `ab` can be spelled in two ways."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([eos, *special])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=template, **named)


_SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
}
_DECODER = {**_SHAPE, "intermediate_size": 64, "num_key_value_heads": 2}
_WIDE = {**_DECODER, "hidden_size": 128, "head_dim": 32}  # vLLM's kernels take no narrower head
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GEMMA4 = {
    **_WIDE,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 6,
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 260,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
_QWEN3_5 = {
    **_WIDE,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_QWEN3_5_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 1,
    "out_hidden_size": 128,
}
ARCHITECTURES = {
    "llama": _DECODER,
    "llama_long": {**_DECODER, "model_type": "llama", "max_position_embeddings": 2048},
    "qwen2": {**_DECODER, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "head_dim": 16},
    "gpt2": _SHAPE,
    "granite": {**_DECODER, "logits_scaling": 4.0},
    "qwen3_for_vllm": {**_DECODER, "model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "sliding_window": 6},
    "gemma2": {**_DECODER, "head_dim": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "cohere": {**_DECODER, "logit_scale": 0.3},
    "gemma4_text": _GEMMA4,
    # With a `text_config`, it is saved as its publisher does: inside a wrapper with a vision tower.
    "gemma4": {"text_config": _GEMMA4, "vision_config": {**_WIDE, "position_embedding_size": 16}},
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN3_5_TOWER},
    # For learning runs: vLLM's kernels take no narrower head, and smaller weights explore more.
    "qwen3_5_text": {
        **_QWEN3_5,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "initializer_range": 0.03,
    },
    "qwen3_5_moe": {
        "text_config": {**_QWEN3_5, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32},
        "vision_config": _QWEN3_5_TOWER,
    },
    "gemma4_moe": {
        **_GEMMA4,
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "mistral3": {
        "text_config": {**_WIDE, "model_type": "mistral", "sliding_window": None},
        "vision_config": {**_SHAPE, "model_type": "pixtral", "intermediate_size": 32, "head_dim": 8},
    },
    "qwen3_vl": {
        "text_config": {**_WIDE, "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}},
        "vision_config": {**_QWEN3_5_TOWER, "deepstack_visual_indexes": [0]},
    },
    "qwen3_moe": {**_WIDE, **_EXPERTS, "num_experts": 4},
    "glm4_moe": {**_WIDE, **_ROUTED},
    "deepseek_v3": {
        **_DECODER,
        **_ROUTED,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "nemotron_h": {
        **_WIDE,
        **_ROUTED,
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 1,
        "ssm_state_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
    "phimoe": {**_DECODER, "num_local_experts": 4},
    "qwen3_next": {
        **_QWEN3_5,
        **_EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        "rope_parameters": None,
    },
    "lfm2": {
        **_DECODER,
        "layer_types": ["conv", "full_attention"],
        "conv_bias": True,
        "conv_dim": 32,
        "block_dim": 32,
    },
    "granitemoehybrid": {
        **_DECODER,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
    },
    "gpt_oss": {
        **_DECODER,
        "head_dim": 8,
        "sliding_window": 6,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131072,
    },
    "llama4_text": {
        **_DECODER,
        "head_dim": 8,
        "intermediate_size_mlp": 64,
        "num_local_experts": 4,
        "attention_chunk_size": 8,
        "no_rope_layers": [1, 0],
    },
}


def tiny_module(architecture, **changes):
    """Its weights are larger than usual, so that a wrong context changes far more than rounding does."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    tokenizer, shape = make_tokenizer(), {"model_type": architecture, **ARCHITECTURES[architecture]}
    tokens = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    common = {"vocab_size": len(tokenizer), "initializer_range": 0.15, **tokens}
    shape |= changes
    if "text_config" in shape:
        config = AutoConfig.for_model(**shape | {"text_config": common | shape["text_config"]})
        return AutoModelForImageTextToText.from_config(config)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**common | shape))


def stock_model(folder):
    """As the class that its config names, with the one attention that has every family's options."""
    import transformers

    (name,) = json.loads(Path(folder, "config.json").read_bytes())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")


@functools.cache
def save_tiny_model(folder, architecture):
    """The "talker" is a Llama that ends its replies after a few tokens, as the one for vLLM does."""
    import torch

    torch.manual_seed(0)
    tokenizer, model = make_tokenizer(), tiny_module(architecture.replace("talker", "llama"))
    if architecture in ("talker", "qwen3_for_vllm"):
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(200, 256)]
    path = folder / architecture
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def containers_of(process):
    from toolgym_sandboxes.backends.docker import LABEL, engine

    return [each["Id"] for each in engine().containers(all=True, filters={"label": f"{LABEL}={process}"})]


def kubectl():
    from toolgym_sandboxes.backends.kubernetes.cluster import Cluster
    from toolgym_sandboxes.backends.kubernetes.manifests import Settings

    cluster = Cluster(Settings.load())
    return cluster._core, cluster._batch, cluster.namespace


def pods_of(process):
    """A process's pods, and its Jobs too."""
    core, batch, namespace = kubectl()
    listings = core.list_namespaced_pod, batch.list_namespaced_job
    return [
        own for ask in listings for own in ask(namespace, label_selector=f"toolgym.sandbox={process}").items
    ]


def processes_with(word):
    """The processes of this machine, in sandboxes or not, with `word` in their command line."""
    import psutil

    return [each for each in psutil.process_iter(["cmdline"]) if word in " ".join(each.info["cmdline"] or ())]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result
