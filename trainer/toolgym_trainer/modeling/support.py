"""Which path a model runs on: the backends' shared settings, and a trial of the fast path's results."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from toolgym.arguments import Count, Flag, checked
from toolgym.errors import InputError, describe
from toolgym_trainer.modeling.experts import holds_experts
from toolgym_trainer.modeling.logits import LogitTransform, find_logit_transform
from toolgym_trainer.modeling.network import Network, PaddedDecoder
from toolgym_trainer.modeling.pretrained import read_config
from toolgym_trainer.modeling.processors import why_no_images
from toolgym_trainer.modeling.routing import RoutingShape
from toolgym_trainer.modeling.tree import AttentionShape, Span, TreeBatch

_MICRO_BATCH_TOKENS = {"cpu": 1024, "mps": 1024, "cuda": 4096}
logger = logging.getLogger(__name__)

REFERENCE_ON_REQUEST = "it was asked for"
_TOLERANCE = 1e-3  # of the logits' range; float32 rounding gives about 1e-6
_SERVED_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "moe", "mlp"}
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


@checked
@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a setting to the device."""

    bfloat16: Flag | None
    plain: Flag
    micro_batch_tokens: Count | None
    activation_checkpointing: Flag
    float32_logits: Flag = False
    train_vision: Flag = False

    def check_vision(self, model: str, has_adapter: bool) -> None:
        if self.train_vision and has_adapter:
            raise InputError("train_vision needs full weights, since no adapter is put on a vision tower")
        if self.train_vision and (why := why_no_images(read_config(model))):
            raise InputError(f"train_vision does not apply to {model}: {why}")

    def bfloat16_on(self, device: torch.device) -> bool:
        if self.bfloat16 is None:
            return device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return self.bfloat16

    def weight_dtype(self, device: torch.device, is_frozen: bool) -> torch.dtype:
        """A base under adapters takes no small updates, so it needs no more bits than the arithmetic."""
        return torch.bfloat16 if is_frozen and self.bfloat16_on(device) else torch.float32

    def micro_batch_tokens_on(self, device_type: str) -> int:
        return self.micro_batch_tokens or _MICRO_BATCH_TOKENS[device_type]


def describe_path(bfloat16: bool, padded_up_to: int | None) -> str:
    return f"{'bfloat16' if bfloat16 else 'float32'}, {_path_name(padded_up_to)} path"


def _path_name(padded_up_to: int | None) -> str:
    return {None: "fast", 0: "reference"}.get(padded_up_to, "padded")


@dataclass(frozen=True)
class Support:
    """What the trial of a model showed.

    Attributes:
        obstacle: Why prefix trees do not serve the model, or None if they do.
        state_values: The size of one sequence's recurrent states.
        adjusts_scores: Its attention has a soft cap or sinks, which only `TreeBatch` computes.
        logit_transform: Chunks of logits need it.
        padded_up_to: With an obstacle, the longest sequence that may share a padded batch.
        routing: The shape of a mixture's choices of experts, if they can be recorded.
    """

    obstacle: str | None
    cache_values_per_token: int = 0
    attention_shapes: frozenset[AttentionShape] = frozenset()
    logit_transform: LogitTransform | None = None
    state_values: int = 0
    adjusts_scores: bool = False
    padded_up_to: int | None = None
    has_experts: bool = False
    routing: RoutingShape | None = None

    @property
    def is_plain_attention(self) -> bool:
        return not (self.obstacle or self.state_values or self.adjusts_scores)


@torch.no_grad()
def check_support(network: Network, plain: bool) -> Support:
    """If the weights are sharded, every rank must call this at the same time."""
    with network.exact():
        support = Support(REFERENCE_ON_REQUEST, padded_up_to=0) if plain else _check_fast_path(network)
        if support.obstacle and not plain:
            support = replace(support, padded_up_to=_longest_padded(network))
        with suppress(Exception):  # a model that cannot run at all says so when it does
            network.routers.measure(lambda: network.reference_logits([0, 1, 2]), rows=3)
        with suppress(Exception):  # whole logits remain
            support = replace(support, logit_transform=find_logit_transform(network))
    has_experts = any(map(holds_experts, network.module.modules()))
    return replace(support, has_experts=has_experts, routing=network.routers.shape)


def warn_of_support(name: str, support: Support) -> None:
    if support.obstacle not in (None, REFERENCE_ON_REQUEST):
        path = _path_name(support.padded_up_to)
        logger.warning("%s takes the slower %s path, because %s.", name, path, support.obstacle)
    if support.has_experts and not support.routing:
        logger.warning("%s chooses its experts in a way of its own, so its routing cannot be replayed.", name)
    if not support.logit_transform:
        logger.warning("%s computes its logits in a way of its own, so they cannot be chunked.", name)


def _check_fast_path(network: Network) -> Support:
    config = network.module.config.get_text_config()
    # A short trial cannot show what only long sequences meet, so these are read from the config.
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - _SERVED_LAYERS:
        return Support(f"it has {min(others)} layers")
    if any(f"'{kind}'" in str(getattr(config, "rope_parameters", "")) for kind in _LENGTH_DEPENDENT_ROPE):
        return Support("its position encoding depends on the sequence's length")
    windowed = "sliding_attention" in layer_types or (
        not layer_types and getattr(config, "sliding_window", None)
    )
    try:
        return _trial(network, bool(windowed))
    except NotImplementedError as error:
        return Support(str(error))
    except Exception as error:  # noqa: BLE001  whatever failed, the other paths remain
        return Support(f"a trial run failed with {describe(error, 120)}")


def _trial(network: Network, windowed: bool) -> Support:
    """Run two sequences with a common prefix as one tree, and each alone."""
    first, second = _trial_sequences(network)
    sizes = []

    def measure(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        sizes.append(key[0].numel() + value[0].numel())
        return key, value

    batch = TreeBatch(
        [Span(first, np.arange(5)), Span(second[2:], np.array([0, 1, 5, 6]))], network.device, measure
    )
    fast = network.tree_logits(batch, [1, 4, 5, 6])
    reference = torch.cat([network.reference_logits(first)[[1, 4]], network.reference_logits(second)[2:]])
    if not batch.layers_seen:
        return Support("its attention cannot be replaced")
    if windowed and {window for *_, window in batch.shapes_seen} == {None}:
        return Support("it does not hand its sliding window to the attention")
    if not _agree(fast, reference):
        return Support("its results differed in a trial run")
    state_values = sum(batch.recurrence.state_sizes)
    return Support(None, sum(sizes), frozenset(batch.shapes_seen), None, state_values, batch.adjusts_scores)


def _longest_padded(network: Network) -> int:
    """Run two sequences as a padded batch, as the learner and then as the engine does, and each alone."""
    try:
        first, second = _trial_sequences(network)
        reference = torch.cat([network.reference_logits(each)[-2:] for each in (first, second)])
        decoder = PaddedDecoder(network)
        steps = [decoder.next_logits([first[:end], second[:end]]) for end in (-1, None)]
        results = network.padded_logits([first, second], [3, 4, 7, 8]), torch.stack(steps, 1).flatten(0, 1)
    except Exception:  # noqa: BLE001  whatever failed, the reference path remains
        return 0
    if not all(_agree(each, reference) for each in results):
        return 0
    # Past these lengths, a model treats a sequence by its batch's length.
    config = network.module.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = (
        rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"),
        getattr(config, "attn_temperature_tuning", None) and getattr(config, "floor_scale", None),
    )
    return min(filter(None, limits), default=sys.maxsize)


def _trial_sequences(network: Network) -> list[list[int]]:
    return [
        [token % network.vocabulary_size for token in each] for each in ((11, 5, 29, 17, 3), (11, 5, 23, 7))
    ]


def _agree(found: Tensor, reference: Tensor) -> bool:
    limit = _TOLERANCE * (reference.max() - reference.min())
    return found.shape == reference.shape and bool((found - reference).abs().max() <= limit)
