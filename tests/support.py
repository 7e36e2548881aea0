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


def make_tokenizer(template=CHATML, eos="<|im_end|>", special=("<|im_start|>", "<|endoftext|>")):
    """One token for each byte, and one merge, so that `ab` can be spelled in two ways."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([eos, *special])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=template)


_SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
}
_DECODER = {**_SHAPE, "intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _DECODER,
    "llama_long": {**_DECODER, "max_position_embeddings": 2048},
    "qwen2": {**_DECODER, "tie_word_embeddings": True},
    "qwen3": {**_DECODER, "head_dim": 16},
    "gpt2": _SHAPE,
    "granite": {**_DECODER, "logits_scaling": 4.0},
    "qwen3_for_vllm": {**_DECODER, "head_dim": 32, "tie_word_embeddings": True},
    "mistral": {**_DECODER, "sliding_window": 6},
    "gemma2": {**_DECODER, "head_dim": 8},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


@functools.cache
def save_tiny_model(folder, architecture):
    """The "talker" is a Llama that ends its replies after a few tokens, as the one for vLLM does."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer()
    name = architecture.replace("talker", "llama")
    tokens = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    # Larger weights than usual, so that a wrong context changes the logprobs by far more than rounding.
    shape = {**ARCHITECTURES[name], "vocab_size": len(tokenizer), "initializer_range": 0.15}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.partition("_")[0], **shape, **tokens))
    if architecture in ("talker", "qwen3_for_vllm"):
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(200, 256)]
    path = folder / architecture
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def containers_of(process):
    from toolgym_sandboxes.engine import LABEL, engine

    return [each["Id"] for each in engine().containers(all=True, filters={"label": f"{LABEL}={process}"})]


def processes_with(word):
    """The processes of this machine, in sandboxes or not, with `word` in their command line."""
    import psutil

    return [each for each in psutil.process_iter(["cmdline"]) if word in " ".join(each.info["cmdline"] or ())]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result
