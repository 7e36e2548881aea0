"""A rough estimate of the memory that a recipe's learner needs, from the model's shape alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.hardware.placement import Placement, place_learner
from toolgym_trainer.interface import lora_of
from toolgym_trainer.modeling.experts import holds_experts
from toolgym_trainer.modeling.load import empty_module
from toolgym_trainer.modeling.logits import MAX_LOGITS
from toolgym_trainer.modeling.micro_batches import micro_batch_limit
from toolgym_trainer.modeling.network import repeated_layers
from toolgym_trainer.modeling.support import Options
from toolgym_trainer.modeling.targets import Target, choose_targets, find_targets
from toolgym_trainer.modeling.wrappers import text_modules, towers
from toolgym_trainer.run.folder import model_location

GIB = 2**30
_RUNTIME_BYTES = {"cpu": int(0.6 * GIB), "cuda": 2 * GIB}  # on a GPU: the context, workspaces and NCCL
_4BIT_BYTES = 0.52  # with the blocks' scales
_COPIES_OF_A_CHUNK = 3  # the logits, the tempered logits and the logprobs


@dataclass(frozen=True)
class ModelSize:
    """Counts of values, not of bytes. `parameters` includes the `towers`, which are frozen by default."""

    parameters: int
    largest_tensor: int
    largest_block: int
    outside_blocks: int
    towers: int
    quantizable: int
    targets: Mapping[str, Target]
    is_mixture: bool
    activations_per_token: int
    cache_per_token: int
    layers: int
    width: int
    vocabulary: int


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes. For a CPU, one rank's share."""

    free: int
    total: int


@dataclass(frozen=True)
class Estimate:
    """Bytes for each rank: `parts` add up to the update's peak, and `resident` stays between updates."""

    model: ModelSize
    placement: Placement
    parts: dict[str, int]
    resident: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def estimate_memory(
    recipe: Recipe,
    episode_tokens: int,
    assume_gpu: bool = False,
    size_of: Callable[[str], ModelSize] | None = None,
) -> Estimate:
    size_of = size_of or model_size
    kwargs: dict[str, Any] = recipe.backend.kwargs
    placement, model = place_learner(recipe.backend, assume_gpu), size_of(recipe.model)
    device, sharded = placement.device, recipe.backend.name == "fsdp"
    options = Options(
        bfloat16=kwargs.get("bfloat16"),
        plain=kwargs.get("plain", False),
        micro_batch_tokens=kwargs.get("micro_batch_tokens"),
        activation_checkpointing=kwargs.get("activation_checkpointing", False),
    )
    itemsize = 2 if (device == "cuda" if options.bfloat16 is None else options.bfloat16) else 4
    tokens = (
        episode_tokens
        if options.plain
        else micro_batch_limit(options.micro_batch_tokens_on(device), episode_tokens)
    )
    state, gradients = _state_bytes(recipe, size_of, placement, itemsize)
    parts = {
        "weights and optimizer": state,
        "a training pass": tokens * _bytes_per_token(model, itemsize, options.activation_checkpointing),
        "a chunk of logits": _COPIES_OF_A_CHUNK * 4 * min(tokens * model.vocabulary, MAX_LOGITS),
        "libraries": _RUNTIME_BYTES[device],
    }
    if sharded:  # the embeddings and two blocks at a time, and the whole gradients of one of those
        whole = 0 if recipe.lora else 4 * max(model.outside_blocks, model.largest_block)
        parts["gathered layers"] = itemsize * (model.outside_blocks + 2 * model.largest_block) + whole
    elif itemsize == 2 and not options.activation_checkpointing and not recipe.lora:
        parts["rounded weights in a pass"] = 2 * model.parameters
    if recipe.sampler.name == "builtin":
        copies = itemsize * sharded if recipe.lora else 4 * sharded + 2 * (itemsize == 2)
        parts["the sampler's weights"] = copies * model.parameters
        parts["the sampler's cache"] = itemsize * model.cache_per_token * (kwargs.get("cache_tokens") or 0)
    resident = state - gradients + parts["libraries"] + parts.get("gathered layers", 0)
    return Estimate(model, placement, {name: size for name, size in parts.items() if size}, resident)


def device_memory(placement: Placement) -> DeviceMemory | None:
    """Return None if this machine lacks the device. Ask before the learner's weights load."""
    if placement.device == "cpu":
        memory = psutil.virtual_memory()
        return DeviceMemory(memory.available // placement.ranks, memory.total // placement.ranks)
    if not placement.gpus or placement.gpus[0] >= torch.cuda.device_count():
        return None
    return DeviceMemory(*torch.cuda.mem_get_info(placement.gpus[0]))  # asking each would open a context on it


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _state_bytes(
    recipe: Recipe, size_of: Callable[[str], ModelSize], placement: Placement, itemsize: int
) -> tuple[int, int]:
    """Return the bytes of all weights, with 16 for each trained one, and the gradients' part of that."""
    lora, algorithm, model = lora_of(recipe), recipe.algorithm, size_of(recipe.model)
    frozen_towers = 0 if recipe.backend.kwargs.get("train_vision") else model.towers
    trained = 0 if lora else model.parameters - frozen_towers
    frozen: float = itemsize * model.parameters if lora else 4 * frozen_towers
    if lora and recipe.backend.kwargs.get("load_in_4bit"):
        frozen -= (itemsize - _4BIT_BYTES) * model.quantizable
    if algorithm.reference or (algorithm.kl and not lora):
        frozen += 4 * size_of(algorithm.reference or recipe.model).parameters
    if placement.device == "cuda" and recipe.backend.kwargs.get("offload"):
        trained = frozen = 0
    trained //= placement.ranks
    if lora:
        trained += lora.rank * sum(
            each.values_per_rank for each in choose_targets(model.targets, lora).values()
        )
    return 16 * trained + int(frozen) // placement.ranks, 4 * trained


def _bytes_per_token(model: ModelSize, itemsize: int, checkpointed: bool) -> int:
    kept = itemsize * model.activations_per_token
    return kept // model.layers + 4 * model.width * model.layers if checkpointed else kept


def model_size(name: str) -> ModelSize:
    module = empty_module(model_location(name))
    text, head = module.config.get_text_config(), module.get_output_embeddings()
    blocks, targets = [*map(_count, repeated_layers(module))], find_targets(module)
    linear = {name: each for name, each in targets.items() if each.kind in ("attention", "mlp")}
    # A token goes through a few of the experts.
    experts = [
        sum(each.shape[1:])
        for layer in filter(holds_experts, text_modules(module).values())
        for each in layer.parameters()
        if each.ndim == 3
    ]
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    keys = [each.outputs for name, each in linear.items() if name.endswith(".k_proj")]
    layers, in_towers = max(len(blocks), 1), sum(map(_count, towers(module)))
    return ModelSize(
        parameters=_count(module),
        largest_tensor=max(each.numel() for each in module.parameters()),
        largest_block=max(blocks, default=0),
        outside_blocks=_count(module) - sum(blocks) - in_towers,
        towers=in_towers,
        quantizable=sum(each.inputs * each.outputs for each in linear.values()),
        targets=targets,
        is_mixture=bool(experts),
        # The backward pass needs about as many values as the linear layers read and write.
        activations_per_token=sum(each.values_per_rank for each in linear.values()) + chosen * sum(experts),
        cache_per_token=2 * (sum(keys) or layers * head.in_features),
        layers=layers,
        width=head.in_features,
        vocabulary=head.out_features,
    )


def _count(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
