"""A stock transformers model, run on a prefix tree or with its own attention."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter
from torch.utils.checkpoint import checkpoint

from toolgym_agent.image_tokens import ImageToken, has_images
from toolgym_trainer.modeling.experts import serve_experts
from toolgym_trainer.modeling.image_layout import ImageLayout, layout_of
from toolgym_trainer.modeling.processors import family_of
from toolgym_trainer.modeling.recurrence import States
from toolgym_trainer.modeling.recurrent_layers import serve_trees
from toolgym_trainer.modeling.routing import Routers
from toolgym_trainer.modeling.shards import whole
from toolgym_trainer.modeling.softmax import Softmax, tempered
from toolgym_trainer.modeling.tree import ATTENTION, Batch, Span, Store, TreeBatch
from toolgym_trainer.modeling.vision import Vision
from toolgym_trainer.modeling.wrappers import text_modules

Rows = list[int] | slice
ALL_ROWS = slice(None)
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Network:
    """`bfloat16` is for the arithmetic. Trained weights stay in float32, where small updates survive."""

    def __init__(self, module: Any, device: torch.device, bfloat16: bool) -> None:
        self.module = module.eval()  # dropout would make the learner disagree with the sampler
        self.device = device
        self.bfloat16 = bfloat16
        self.vocabulary_size: int = module.get_input_embeddings().num_embeddings
        self.state_width: int = module.get_output_embeddings().in_features
        self.training_batch: Callable[[list[Span], torch.device], Batch] = TreeBatch
        self.sampling_batch: Callable[[list[Span], torch.device, Store, States | None], Batch] = TreeBatch
        self.forget_copies: Callable[[], None] = lambda: None  # those that sampling makes of the weights
        self.softmax = Softmax()
        self.unrounded: set[Module] = set()
        self.blocks = repeated_layers(module)
        self.routers = Routers(self.blocks)
        serve_trees(module)
        serve_experts(module)
        if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
            module.config._attn_implementation = "eager"  # transformers' default leaves the cap out
        self._own_attention = module.config._attn_implementation
        self.vision = Vision(module, family, device) if (family := family_of(module.config)) else None

    def layout_of(self, tokens: Sequence[int]) -> ImageLayout | None:
        return layout_of(tokens, self.vision.family) if self.vision else None

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Compute in float32, however the weights are held. One layer at a time is made whole for that."""
        in_blocks = {layer for block in self.blocks for layer in block.modules()}
        outside = [layer for layer in self.module.modules() if layer not in in_blocks]
        with ExitStack() as stack:
            stack.callback(setattr, self, "bfloat16", self.bfloat16)
            self.bfloat16 = False
            _widen_in_calls(stack, self.module, outside, self.device)
            for block in self.blocks:
                _widen_in_calls(stack, block, block.modules(), self.device)
            yield

    def widen_output_layer(self) -> None:
        """Compute logits in float32. In bfloat16, two logits near 20 are at least 0.125 apart, or equal."""
        layer = self.module.get_output_embeddings()

        def forward(states: Tensor) -> Tensor:
            with torch.autocast(self.device.type, enabled=False):
                bias = None if layer.bias is None else layer.bias.float()
                return torch.nn.functional.linear(states.float(), layer.weight.float(), bias)

        if self.bfloat16:
            layer.forward, self.unrounded = forward, {layer}

    def checkpoint_activations(self) -> None:
        """transformers' own switch needs training mode, and would recompute with the stock attention."""
        for block in self.blocks:
            block.forward = functools.partial(self._recomputed, block.forward)

    @contextmanager
    def final_states(self, rows: Rows = ALL_ROWS, *, first: bool = False) -> Iterator[list[Tensor]]:
        """Collect the (rows, width) input of the output layer's next call, and pass only `rows` of it on.

        With `first`, that happens before any enclosing block sees the input.
        """
        states: list[Tensor] = []

        def collect(layer: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hook.remove()
            states.append(inputs[0].flatten(0, -2))
            return states[0][None, rows]

        with self.module.get_output_embeddings().register_forward_pre_hook(collect, prepend=first) as hook:
            yield states

    @contextmanager
    def ending_in(self, head: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """The pass inside returns `head(states)` in place of its logits, which are never computed.

        `head` is called within the model's own forward pass, where FSDP has gathered the output layer.
        """

        def finish(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            output.logits = head(states[0])[None]

        with self.final_states(slice(1)) as states, self.module.register_forward_hook(finish, prepend=True):
            yield

    def tree_logits(
        self,
        batch: Batch,
        rows: Sequence[int] | Tensor,
        weights: Mapping[str, Tensor] | None = None,
        spans: Sequence[Span] = (),
    ) -> Tensor:
        """(rows, vocabulary): the logits after the chosen rows. `weights` stand in for some parameters.

        `spans` are the batch's, if they may hold images. The logits are in the arithmetic's type.
        """
        positions = batch.positions
        if any(span.layout for span in spans):
            shifts = np.concatenate([_shifts(span.layout, span.positions) for span in spans], 1)
            positions = self._shifted(positions, shifts[:, None])
        inputs = {
            "input_ids": batch.tokens,
            "position_ids": positions,
            "use_cache": False,
            "logits_to_keep": torch.as_tensor(rows, device=self.device),
            "tree": batch,
        }
        with self._attention(ATTENTION), self.autocast(), self._showing([span.tokens for span in spans]):
            if weights:
                output = torch.func.functional_call(self.module, dict(weights), (), inputs, tie_weights=False)
            else:
                output = self.module(**inputs)
        logits: Tensor = output.logits.squeeze(0)
        return logits

    def reference_logits(self, tokens: Sequence[int], rows: Rows = ALL_ROWS) -> Tensor:
        """(rows, vocabulary): the logits after the chosen tokens of one sequence."""
        return self.padded_logits([tokens], rows)

    def padded_logits(self, sequences: Sequence[Sequence[int]], rows: Rows = ALL_ROWS) -> Tensor:
        """`rows` count through the sequences, each as long as the longest. No token sees padding after it."""
        width = max(map(len, sequences))
        padded = [[*each, *[0] * (width - len(each))] for each in sequences]
        layouts = [*map(self.layout_of, sequences)]
        return self.own_pass(rows, padded, layouts, [range(width)] * len(padded), use_cache=False)[0]

    def own_pass(
        self,
        rows: Rows,
        tokens: list[list[int]],
        layouts: Sequence[ImageLayout | None],
        depths: Sequence[Sequence[int]],
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """Return the chosen rows' logits, and the model's whole output. `depths` are those of `tokens`."""
        if any(layouts):
            shifts = np.stack([*map(_shifts, layouts, depths)], 1)
            inputs["position_ids"] = self._shifted(torch.tensor(depths, device=self.device), shifts)
        if self.vision and (name := self.vision.family.token_types) and any(map(has_images, tokens)):
            types = [[int(isinstance(token, ImageToken)) for token in row] for row in tokens]
            inputs[name] = torch.tensor(types, device=self.device)
        with self.autocast(), self.final_states(rows, first=True) as states, self._showing(tokens):
            output = self.module(input_ids=torch.tensor(tokens, device=self.device), **inputs)
        logits: Tensor = output.logits[0] if len(output.logits) == 1 else output.logits.flatten(0, 1)
        # A model may use the output layer's weight without calling it.
        return (logits if states else logits[rows]).float(), output

    def _showing(self, rows: Sequence[Sequence[int]]) -> AbstractContextManager[None]:
        if not (self.vision and rows):
            return nullcontext()
        tokens = [token for row in rows for token in row]
        return self.vision.showing(tokens, functools.partial(self._attention, self._own_attention))

    def _shifted(self, depths: Tensor, shifts: NDArray[np.int64]) -> Tensor:
        """(sequences, tokens) to (3, sequences, tokens), which only a model with M-RoPE has shifts for."""
        return depths + torch.from_numpy(shifts).to(self.device) if shifts.any() else depths

    def _recomputed(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        attention = self.module.config._attn_implementation

        def run(*arguments: Any) -> Any:
            with self._attention(attention):
                return forward(*arguments, **keywords)

        return checkpoint(run, *arguments, use_reentrant=False)

    @contextmanager
    def _attention(self, name: str) -> Iterator[None]:
        config = self.module.config
        before, config._attn_implementation = config._attn_implementation, name
        try:
            yield
        finally:
            config._attn_implementation = before

    def autocast(self) -> AbstractContextManager[Any]:
        """A cached copy of a weight would outlive a CUDA graph's capture."""
        return torch.autocast(self.device.type, torch.bfloat16, self.bfloat16, torch.is_grad_enabled())


def _shifts(layout: ImageLayout | None, depths: Sequence[int]) -> NDArray[np.int64]:
    return layout.shifts_at(depths) if layout else np.zeros((3, len(depths)), np.int64)


def repeated_layers(module: Any) -> list[Module]:
    """Return the members of the language model's largest list of modules."""
    lists = (each for each in text_modules(module).values() if isinstance(each, ModuleList))
    return list(max(lists, key=lambda each: sum(map(Tensor.numel, each.parameters())), default=()))


def _widen_in_calls(stack: ExitStack, unit: Module, layers: Iterable[Module], device: torch.device) -> None:
    """Until `stack` closes, each call of `unit` sees whole float32 copies of the parameters of `layers`."""
    held = [
        (layer, name, each)
        for layer in layers
        for name, each in layer.named_parameters(recurse=False)
        if each.is_floating_point()
    ]

    def widen(*_: Any) -> None:
        for layer, name, each in held:
            setattr(layer, name, Parameter(whole(each.detach().to(device)).float(), requires_grad=False))

    def restore(*_: Any) -> None:
        for layer, name, each in held:
            setattr(layer, name, each)

    stack.enter_context(unit.register_forward_pre_hook(widen))
    stack.enter_context(unit.register_forward_hook(restore, always_call=True))


class PaddedDecoder:
    """Sequences that grow in step, padded on the left, with the model's own cache if it keeps one."""

    def __init__(self, network: Network) -> None:
        self.tokens_computed = 0
        self._network = network
        self._takes_positions = "position_ids" in inspect.signature(network.module.forward).parameters
        self._attends = hasattr(network.module.config.get_text_config(), "num_attention_heads")
        self._cache: dict[str, Any] = {}
        self._mask = torch.empty(0)
        self._layouts: list[ImageLayout | None] = []

    def next_logits(self, sequences: Sequence[Sequence[int] | None]) -> Tensor:
        """(sequences, vocabulary). Each has one token more than in the last call, or is None: it ended."""
        unread = [(each[-1:] if self._cache else each) if each else [0] for each in sequences]
        width, device = max(map(len, unread)), self._network.device
        tokens = [[*[0] * (width - len(each)), *each] for each in unread]
        depths = [[max(len(each or ()) + back, 0) for back in range(-width, 0)] for each in sequences]
        self._layouts = self._layouts or [self._network.layout_of(each or ()) for each in sequences]
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in unread], device=device)
        self._mask = torch.cat([self._mask, mask], 1) if self._cache else mask
        inputs: dict[str, Any] = {"use_cache": True, **self._cache}
        if len(sequences) > 1:
            inputs["attention_mask"] = self._mask if self._attends else mask
            if self._takes_positions:
                inputs["position_ids"] = torch.tensor(depths, device=device)
        last = slice(width - 1, None, width)
        logits, output = self._network.own_pass(last, tokens, self._layouts, depths, **inputs)
        self._cache = dict([(name, output[name]) for name in _CACHE_NAMES if name in output][:1])
        self.tokens_computed += len(tokens) * width
        return logits


def tempered_logprobs(logits: Tensor, temperature: float) -> Tensor:
    """The one meaning of a logprob, for sampler and learner alike. Greedy sampling reports plain ones."""
    return tempered(logits, temperature).log_softmax(-1)
