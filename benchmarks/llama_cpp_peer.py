"""llama.cpp's speed on engine.py's work, for a Llama model. It needs `pip install gguf`."""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import median

import workload


def write_gguf(model_name: str, precision: str, path: Path) -> None:
    """For timing only: it has no tokenizer, and its heads are not reordered for llama.cpp's RoPE."""
    import gguf

    config = (model := workload.load_model(model_name)).config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["BF16" if precision == "bfloat16" and weight.ndim == 2 else "F32"]
        stored = gguf.quants.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speed(arguments: argparse.Namespace, folder: Path) -> float:
    """Return sampled tokens a second, with the quicker of its two attentions."""
    write_gguf(arguments.model, arguments.precision, file := folder / "model.gguf")
    work = ["-npp", arguments.prompt_len, "-ntg", arguments.new_tokens - 1]  # the first comes with the prompt
    work += ["-npl", ",".join([str(arguments.requests)] * (arguments.rounds + 1))]
    work += ["-c", arguments.requests * (arguments.prompt_len + arguments.new_tokens)]
    command = [arguments.llama_cpp, "-m", file, "-t", arguments.threads, "--output-format", "jsonl", *work]
    seconds = []
    for flash in ("on", "off"):
        output = subprocess.check_output([*map(str, command), "--flash-attn", flash], text=True)
        rounds = [json.loads(line)["t"] for line in output.splitlines() if line.startswith("{")]
        seconds.append(median(rounds[1:]))
    return round(arguments.requests * arguments.new_tokens / min(seconds), 1)
