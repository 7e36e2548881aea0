"""Which devices the learner and each launched vLLM server take, as this process numbers them."""

import os
import re
from dataclasses import dataclass

import torch

from toolgym.arguments import Count, check
from toolgym.errors import InputError
from toolgym_trainer.config.sections import BackendSettings, SamplerSettings
from toolgym_trainer.system.process import torchrun_rank


@dataclass(frozen=True)
class Placement:
    """`gpus` are those of this machine that the learner may use."""

    device: str
    ranks: int
    gpus: tuple[int, ...]


def place_learner(backend: BackendSettings, assume_gpu: bool = False) -> Placement:
    """For the backends in `OWN_BACKENDS`. It needs no GPU, and opens none."""
    kwargs, present = backend.kwargs, torch.cuda.device_count()
    name = kwargs.get("device") or ("cuda" if present or assume_gpu else "cpu")
    if not (match := re.fullmatch(r"cpu|mps|cuda(?::(\d+))?", str(name))):
        raise InputError(f"there is no device {name}; choose from cpu, cuda, cuda:N, mps")
    device = "cuda" if name not in ("cpu", "mps") else "cpu"  # Apple's GPU has the CPU's memory
    if backend.name != "fsdp":
        ranks, gpus = 1, [int(match[1] or 0)]
    elif torchrun_rank() is not None:
        ranks, gpus = int(os.environ["WORLD_SIZE"]), [*range(int(os.environ["LOCAL_WORLD_SIZE"]))]
    else:
        ranks = check("ranks", kwargs.get("ranks") or (2 if device == "cpu" else present or 1), Count)
        gpus = [*range(present if kwargs.get("launcher") == "ray" else ranks)]  # Ray may choose any
    return Placement(device, ranks, tuple(gpus) if device == "cuda" else ())


def server_gpus(sampler: SamplerSettings, number: int) -> list[int]:
    if not sampler.gpus:
        return [*range(tensor_parallel_size(sampler))]
    share = len(sampler.gpus) // sampler.replicas
    return sampler.gpus[number * share : (number + 1) * share]


def tensor_parallel_size(sampler: SamplerSettings) -> int:
    size = sampler.flags.get("tensor-parallel-size") or len(sampler.gpus) // sampler.replicas or 1
    size = int(str(size)) if str(size).isdecimal() else size
    return int(check("sampler.args.tensor_parallel_size", size, Count))
