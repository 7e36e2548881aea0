"""Scoring data and stepping one set of weights: the same code on one device and on each of many ranks."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter

from toolgym.arguments import Count, check
from toolgym.errors import InputError
from toolgym_trainer.algorithms.losses import ENTROPY, bind_loss, value_loss, with_metrics
from toolgym_trainer.backends.optimizer import Optimizer, read_state, state_file
from toolgym_trainer.config.sections import MAX_RANK
from toolgym_trainer.interface import AdamParams, Datum, LoraParams
from toolgym_trainer.modeling import scoring
from toolgym_trainer.modeling.fast_paths import kernels
from toolgym_trainer.modeling.logits import ChunkedHead
from toolgym_trainer.modeling.lora import Adapters
from toolgym_trainer.modeling.micro_batches import MicroBatchOutput
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.pretrained import loading, saving
from toolgym_trainer.modeling.scoring import Objective
from toolgym_trainer.modeling.shards import assign, gathered, mesh_of, require_shared, save_in_pieces
from toolgym_trainer.modeling.support import Options, Support
from toolgym_trainer.modeling.weights import FullWeights, Weights
from toolgym_trainer.run.checkpoints import OPTIMIZER_FILE, VALUE_HEAD_FILE
from toolgym_trainer.samplers.vllm.transfer import Route, WeightSenders

_OTHER_INPUTS = ("returns", "value_weights", "entropy_weights")  # of the terms beside the named loss
_FILLER = Datum([0, 0], [1])


def prepare_network(network: Network, support: Support, options: Options) -> None:
    """After its trial, and before FSDP2 or an adapter takes it."""
    if support.padded_up_to != 0:
        kernels.speed_up(network, support)
    if options.float32_logits:
        network.widen_output_layer()
    if options.activation_checkpointing:
        network.checkpoint_activations()
    if options.train_vision and network.vision:
        network.vision.unfreeze()


class Base:
    def __init__(self, name: str, network: Network, support: Support) -> None:
        self.network = network
        self.support = support
        self._name = name
        self._adapters: Adapters | None = None
        self._opened = False

    def open(self, lora: LoraParams | None) -> Weights:
        if self._opened and (lora is None or self._adapters is None):
            raise InputError("a backend opens either its full weights, once, or any number of adapters")
        if lora is not None:
            if check("rank", lora.rank, Count) > MAX_RANK:
                raise InputError(f"rank must be at most {MAX_RANK}, not {lora.rank}")
            self._adapters = self._adapters or Adapters(self.network.module, self._name, self.network.device)
        self._opened = True
        return self._adapters.add(lora) if lora and self._adapters else FullWeights(self.network.module)


class ValueHead:
    """Linear in the last hidden state, scaled to length one so that one learning rate suits any model."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._weight = Parameter(torch.zeros(width, device=device))
        self._bias = Parameter(torch.zeros(1, device=device))
        self.parameters = {"value_head.weight": self._weight, "value_head.bias": self._bias}

    def __call__(self, states: Tensor) -> Tensor:
        """(rows, width) to (rows,)."""
        return torch.nn.functional.normalize(states.float(), dim=-1) @ self._weight + self._bias


class Learner:
    """With several ranks, each must make the same calls in the same order."""

    def __init__(
        self,
        network: Network,
        weights: Weights,
        *,
        support: Support,
        value_head: bool,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.weights = weights
        self._network = network
        output_layer = network.module.get_output_embeddings()
        transform = support.logit_transform
        self._head = ChunkedHead(output_layer, transform, network.softmax) if transform else None
        self._score = scoring.padded_logprobs if support.obstacle else scoring.tree_logprobs
        self._value_head = ValueHead(network.state_width, network.device) if value_head else None
        self._head_parameters = self._value_head.parameters if self._value_head else {}
        self.optimizer = Optimizer(weights.parameters, self._head_parameters)
        self._rank = rank
        self._ranks = ranks
        self._senders = WeightSenders(network.module, network.device, network.bfloat16, rank)

    def run_micro_batch(self, data: Sequence[Datum], objective: Objective) -> MicroBatchOutput:
        """Score, and backpropagate any loss. An idle rank runs dummy data, to join FSDP's collectives."""
        self.weights.activate()
        if objective.loss is not None:
            self._network.forget_copies()  # to make room
        scored = data or [_FILLER]
        sizes = [len(datum.positions) for datum in scored]
        with (
            torch.set_grad_enabled(objective.loss is not None),
            self._network.final_states() as states,
            self._network.routers.recording(any(datum.routing is not None for datum in data)),
        ):
            scores = self._score(self._network, self._head, scored, objective)
            logprobs, head = scores.logprobs, self._value_head
            values = head(states[0][scores.state_rows]) if head else torch.zeros_like(logprobs)
            split = [each.split(sizes)[: len(data)] for each in (logprobs, values, scores.entropies)]
            loss = 0 * (logprobs.sum() + values.sum())  # so that every rank has every gradient
            metrics: dict[str, tuple[float, int]] = {}
            if objective.loss is not None:
                loss = loss + _summed_loss(zip(data, *split, strict=True), objective, metrics)
                (loss * self._ranks).backward()  # ranks' gradients are averaged
        own_logprobs, own_values, entropies = ([each.tolist() for each in own] for own in split)
        return MicroBatchOutput(
            loss.item(), own_logprobs, own_values, scores.alternatives, scores.overruled, entropies, metrics
        )

    def step(self, adam: AdamParams) -> float:
        if (vision := self._network.vision) and vision.is_trained:
            vision.forget()
        self._network.forget_copies()
        return self.optimizer.step(adam)

    def whole_weights(self) -> dict[str, Tensor]:
        return gathered(self.weights.state(), keep=self._rank == 0)

    def set_weights(self, tensors: Mapping[str, Tensor]) -> None:
        if self._network.vision and isinstance(self.weights, FullWeights):
            self._network.vision.forget()
        self._network.forget_copies()
        for name, target in self.weights.state().items():
            assign(target, tensors[name])

    def send_weights(self, route: Route) -> None:
        self._senders.send(route)

    def release_memory(self) -> None:
        if self._network.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def save_weights(self, folder: Path) -> None:
        if not (is_sharded := mesh_of(self.weights.state())) and self._rank == 0:
            require_shared(folder, folder.is_dir())
        if is_sharded or self._rank == 0:
            with saving(folder):
                self.weights.write(folder)
        if self._value_head and self._rank == 0:
            with saving(folder):
                torch.save(gathered(self._head_parameters, keep=True), folder / VALUE_HEAD_FILE)

    def save_optimizer(self, folder: Path) -> None:
        if mesh_of(state := self.optimizer.state()):
            save_in_pieces(folder, state, state_file)
        elif self._rank == 0:
            with saving(folder):
                save_file(gathered(state, keep=True), folder / OPTIMIZER_FILE)

    def load(self, folder: Path, optimizer: bool) -> None:
        """Everything is read before anything changes."""
        with loading(str(folder)):
            tensors = self.weights.read(folder)
            state = read_state(folder) if optimizer else {}
            head = torch.load(folder / VALUE_HEAD_FILE, weights_only=True) if self._value_head else {}
        if _shapes(tensors) != _shapes(self.weights.state()):
            raise InputError(f"the weights in {folder} are of another shape than this model's")
        self.set_weights(tensors)
        for name, value in head.items():
            assign(self._head_parameters[name], value)
        self.optimizer.restore(state)


def _summed_loss(
    outputs: Iterable[tuple[Any, ...]], objective: Objective, metrics: dict[str, tuple[float, int]]
) -> Tensor | int:
    """`outputs` are data with their logprobs, values and entropies. The loss's metrics go to `metrics`."""
    loss_of, names = bind_loss(objective.loss or "", objective.settings)
    losses = []
    for datum, logprobs, values, entropies in outputs:
        given = {
            key: logprobs.new_tensor(datum.inputs[key])
            for key in {*names, *_OTHER_INPUTS} & datum.inputs.keys()
        }
        if datum.on_policy and "logprobs" in given:
            given["logprobs"] = logprobs.detach()
        inputs = {key: value for key, value in ({ENTROPY: entropies} | given).items() if key in names}
        loss, own = with_metrics(loss_of(logprobs, **inputs))
        losses.append(loss)
        for name, found in own.items():
            total, count = metrics.get(name, (0.0, 0))
            metrics[name] = total + float(found.sum()), count + len(found)
        if "returns" in given:
            losses.append(value_loss(values, given["returns"], given["value_weights"]))
        if "entropy_weights" in given:
            losses.append(-(given["entropy_weights"] * entropies).sum())
    return sum(losses)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
