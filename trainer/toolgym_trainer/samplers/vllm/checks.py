"""Finding settings that vLLM would refuse, before it is launched or any weights load."""

import importlib.util
import os
import re
import subprocess

import torch

from toolgym.errors import InputError, install_command, suggestion
from toolgym_trainer.config.sections import OWN_BACKENDS, BackendSettings, SamplerSettings
from toolgym_trainer.hardware.placement import place_learner, server_gpus, tensor_parallel_size
from toolgym_trainer.interface import LoraParams
from toolgym_trainer.modeling.pretrained import Pretrained, adapter_base
from toolgym_trainer.samplers.vllm.images import flag_against_cache
from toolgym_trainer.samplers.vllm.server import ADAPTER_RANKS, QUIET, find_command
from toolgym_trainer.samplers.vllm.sizing import stated_utilization

_LENGTH = re.compile(r"(\d+(?:\.\d+)?)([kKmM]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_HELP_SECONDS = 120


def check_settings(
    sampler: SamplerSettings, model: str, pretrained: Pretrained, lora: LoraParams | None
) -> None:
    """All that holds on any machine."""
    if lora and adapter_base(model):
        raise InputError(f"vLLM cannot serve {model} as a base: merge it first, with toolgym export --merge")
    if lora and lora.rank > ADAPTER_RANKS[-1]:
        raise InputError(f"vLLM takes adapters of rank up to {ADAPTER_RANKS[-1]}, not {lora.rank}")
    if sampler.urls:
        return
    stated_utilization(sampler)
    if sampler.gpus and tensor_parallel_size(sampler) > (own := len(server_gpus(sampler, 0))):
        raise InputError(
            f"sampler.args.tensor_parallel_size is {tensor_parallel_size(sampler)}, and each server has "
            f"{own} of sampler.gpus: leave it out, and lower sampler.replicas"
        )
    if lora and isinstance(most := sampler.flags.get("max-lora-rank"), int) and most < lora.rank:
        raise InputError(f"sampler.args.max_lora_rank is {most}, and an adapter may have rank {lora.rank}")
    if (heads := pretrained.attention_heads) and heads % (size := tensor_parallel_size(sampler)):
        raise InputError(
            f"a vLLM server cannot split the model's {heads} attention heads over {size} GPUs: "
            "change sampler.gpus or sampler.replicas"
        )
    length, limit = stated_context(sampler) or 0, pretrained.context_length
    if (
        length > limit
        and "hf-overrides" not in sampler.flags
        and not os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    ):
        raise InputError(f"sampler.args.max_model_len is {length}, and the model's context is {limit}")


def check_images(sampler: SamplerSettings) -> None:
    flags = {} if sampler.urls else sampler.flags
    if flags.get("language-model-only"):
        raise InputError("the tasks show images, so leave out sampler.args.language_model_only")
    if flag := flag_against_cache(flags):
        raise InputError(
            f"vLLM cannot take images with sampler.args.{flag.replace('-', '_')}={flags[flag]}: leave it "
            "out, or for text alone, set sampler.args.language_model_only=true"
        )


def check_transfer(sampler: SamplerSettings, backend: BackendSettings, assume_gpu: bool = False) -> None:
    if sampler.sync == "files" or backend.name not in OWN_BACKENDS:
        return
    learner = place_learner(backend, assume_gpu)
    if learner.device != "cuda":
        raise InputError(f"sampler.sync={sampler.sync} needs a learner on a GPU: set sampler.sync=files")
    launched = () if sampler.urls else range(sampler.replicas)
    gpus = {gpu for number in launched for gpu in server_gpus(sampler, number)}
    if sampler.sync == "ipc" and (others := gpus - {*learner.gpus}):
        raise InputError(
            f"sampler.sync=ipc reaches only the learner's GPUs, and not GPU {min(others)}: use nccl"
        )


def check_this_machine(sampler: SamplerSettings) -> None:
    if not sampler.urls:
        find_command(sampler.command)
        present = torch.cuda.device_count()
        if present and sampler.replicas > 1 and not sampler.gpus:
            raise InputError("give sampler.gpus, or every replica would take the first GPU")
        if present and (last := max(sampler.gpus or server_gpus(sampler, 0))) >= present:
            raise InputError(f"vLLM is to use GPU {last}, and this machine has GPUs 0 to {present - 1}")
    if sampler.sync != "files" and importlib.util.find_spec("vllm") is None:
        raise InputError(
            f"sampler.sync={sampler.sync} needs vllm beside the trainer: {install_command('vllm')}"
        )


def check_flags(sampler: SamplerSettings) -> bool:
    """Compare `sampler.args` with vLLM's own help, which takes seconds. Return whether it gave any."""
    try:
        command = [find_command(sampler.command), "serve", "--help=all"]
        shown = subprocess.run(
            command, env=QUIET | os.environ, capture_output=True, text=True, timeout=_HELP_SECONDS
        )
    except (InputError, subprocess.TimeoutExpired):
        return False
    if shown.returncode:
        return False
    known = set(re.findall(r"--(\w[\w-]*)", shown.stdout))
    choices = {
        name: listed.split(",") for name, listed in re.findall(r"--(\w[\w-]*) \{([\w,.-]+)\}", shown.stdout)
    }
    for flag, value in sampler.flags.items():
        if flag in choices and isinstance(value, str) and value not in choices[flag]:
            raise InputError(f"vLLM's --{flag} cannot be {value}; {suggestion(value, choices[flag])}")
        name = flag.partition(".")[0]  # vLLM also takes a key within a flag's JSON, and an abbreviation
        if not any(each.startswith(name) for each in known):
            hint = suggestion(name, known)
            raise InputError(
                f"vLLM has no flag --{name}, which sampler.args names" + f"; {hint}" * hint.endswith("?")
            )
    return True


def stated_context(sampler: SamplerSettings) -> int | None:
    """`max_model_len`, which vLLM also takes as `8k` for 8,000 and `8K` for 8,192."""
    stated = sampler.flags.get("max-model-len")
    if sampler.urls or stated is None or str(stated).lower() in ("auto", "-1"):
        return None
    if not (match := _LENGTH.fullmatch(str(stated).strip())) or float(match[1]) == 0:
        raise InputError(f"sampler.args.max_model_len must be a number of tokens or auto, not {stated!r}")
    return int(float(match[1]) * _MULTIPLIERS[match[2]])
