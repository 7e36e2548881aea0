"""How much of its GPUs a launched vLLM server may take. Left to itself, it takes all that is free."""

import math
from dataclasses import dataclass

import torch

from toolgym.errors import InputError
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import OWN_BACKENDS, SamplerSettings
from toolgym_trainer.hardware.memory import GIB, DeviceMemory, Estimate, device_memory, estimate_memory, gib
from toolgym_trainer.hardware.placement import server_gpus, tensor_parallel_size
from toolgym_trainer.samplers.vllm.server import GpuShare

RUNTIME_BYTES = 2 * GIB  # its context, graphs and activations, most of which stay while it sleeps
_TRANSFER_BUFFERS = 2 * GIB  # vLLM's two packed buffers
_MARGIN = 0.05  # of the GPU, for fragmentation and for the estimate's error


@dataclass(frozen=True)
class ServerMemory:
    """Bytes on each of a server's GPUs. `room` is what the learner and the weight transfer leave it."""

    weights: int
    cache: int  # for one episode, the least that is of use
    room: int
    gpu: int
    utilization: float
    shared: bool
    sleeps: bool

    @property
    def needed(self) -> int:
        return self.weights + self.cache + RUNTIME_BYTES

    @property
    def budget(self) -> int:
        return round(self.utilization * self.gpu)

    @property
    def problem(self) -> str | None:
        place = "beside the learner" if self.shared else "on its own GPU"
        if self.needed > self.room:
            return f"vLLM needs {gib(self.needed)}, and {place} it has room for {gib(max(self.room, 0))}"
        if self.budget > self.room:
            return (
                f"sampler.args.gpu_memory_utilization gives vLLM {gib(self.budget)}, "
                f"and {place} it has room for {gib(self.room)}"
            )
        if self.needed > self.budget:
            return f"vLLM needs {gib(self.needed)}, and gpu_memory_utilization gives it {gib(self.budget)}"
        return None


def size_server(
    recipe: Recipe, number: int, learner: Estimate, gpu: DeviceMemory, episode_tokens: int, spare: float = 1.0
) -> ServerMemory:
    """`gpu` is as it was before the learner loaded. If shared, the cache gets `spare` of what is left."""
    sampler, model = recipe.sampler, learner.model
    shared = bool({*server_gpus(sampler, number)} & {*learner.placement.gpus})
    sleeps = shared and sampler.flags.get("enable-sleep-mode") is not False
    itemsize = 4 if sampler.flags.get("dtype") in ("float32", "float") else 2
    transfer = 0 if recipe.lora else _TRANSFER_BUFFERS + itemsize * model.largest_tensor
    beside = learner.resident if sleeps else learner.total
    room = (gpu.free - beside if shared else gpu.total) - transfer
    weights, cache = (
        itemsize * values // tensor_parallel_size(sampler)
        for values in (model.parameters, model.cache_per_token * episode_tokens)
    )
    needed = weights + cache + RUNTIME_BYTES
    budget = needed + (spare if shared else 1) * max(room - _MARGIN * gpu.total - needed, 0)
    utilization = stated_utilization(sampler) or max(min(budget, room), 0) / gpu.total
    return ServerMemory(weights, cache, room, gpu.total, utilization, shared, sleeps)


def share_gpus(recipe: Recipe, episode_tokens: int, spare: float = 1.0) -> list[GpuShare]:
    """Return each launched server's share of this machine's GPUs, if it has any. Ask before weights load."""
    sampler = recipe.sampler
    if sampler.name != "vllm" or sampler.urls or recipe.backend.name not in OWN_BACKENDS:
        return []
    if not torch.cuda.device_count():
        return []
    learner, shares = estimate_memory(recipe, episode_tokens), []
    beside = device_memory(learner.placement)
    for number in range(sampler.replicas):
        gpus = server_gpus(sampler, number)
        total = torch.cuda.get_device_properties(gpus[0]).total_memory
        gpu = beside if beside and {*gpus} & {*learner.placement.gpus} else DeviceMemory(total, total)
        server = size_server(recipe, number, learner, gpu, episode_tokens, spare)
        if server.weights > server.room and not stated_utilization(sampler):
            raise InputError(f"{server.problem}; `toolgym train --dry-run` says what to change")
        shares.append(GpuShare(server.utilization, server.sleeps))
    return shares


def stated_utilization(sampler: SamplerSettings) -> float | None:
    if (stated := sampler.flags.get("gpu-memory-utilization")) is None:
        return None
    try:
        share = float(str(stated))
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise InputError(f"sampler.args.gpu_memory_utilization is a share from 0 to 1, not {stated!r}")
    return share
