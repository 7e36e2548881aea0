"""The local backend: torch and transformers, on a CPU or one GPU."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from toolgym.arguments import Count, Flag, checked
from toolgym.errors import InfrastructureError, InputError
from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.backends.learner import Base, Learner, prepare_network
from toolgym_trainer.backends.trainable import Layout, TrainableModel
from toolgym_trainer.interface import Datum, LoraParams
from toolgym_trainer.modeling.load import load_4bit_module, load_module, require_4bit, set_4bit_arithmetic
from toolgym_trainer.modeling.micro_batches import MicroBatchOutput
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.pretrained import Pretrained, inspect_model
from toolgym_trainer.modeling.scoring import Objective, check_prompt
from toolgym_trainer.modeling.support import Options, check_support, describe_path, warn_of_support
from toolgym_trainer.samplers.engine import cuda
from toolgym_trainer.samplers.engine.padded import PaddedEngine
from toolgym_trainer.samplers.engine.request import Request, Source
from toolgym_trainer.samplers.engine.scheduler import Engine, without_graphs

T = TypeVar("T")
_CPU_CACHE_BYTES = 2**30
_GPU_CACHE_SHARE = 0.25
_MIN_STATES = 16


class LocalModel(TrainableModel):
    """All its work runs on the backend's one thread, so an update lands between two of the engine's steps."""

    def __init__(
        self, pretrained: Pretrained, layout: Layout, learner: Learner, engine: Engine, thread: Executor
    ) -> None:
        super().__init__(pretrained, layout)
        self.weights = learner.weights
        self.engine = engine
        self._learner = learner
        self._thread = thread
        self._source = Source(learner.weights)

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        check_prompt(prompt, params.max_tokens, self._pretrained, self._pretrained.context_length)
        self.engine.submit(request := Request(self._source, prompt, params, self._pretrained.decode))
        return await asyncio.wrap_future(request.future)

    async def close(self) -> None:
        """Nothing else holds on to it."""

    async def set_weights(self, tensors: Mapping[str, Tensor], version: int) -> None:
        """Become a copy of weights that are trained elsewhere."""
        await self._change_weights("set_weights", tensors, version=version)

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await self._run(lambda: getattr(self._learner, method)(*arguments))

    async def _change_weights(self, method: str, *arguments: Any, version: int | None = None) -> Any:
        def work() -> Any:
            result = getattr(self._learner, method)(*arguments)
            self.version = self.version + 1 if version is None else version
            self.engine.renew(self._source, self.version)
            return result

        return await self._run(work)

    async def _run_rounds(
        self, rounds: list[list[list[Datum]]], objective: Objective
    ) -> list[list[MicroBatchOutput]]:
        def work() -> list[list[MicroBatchOutput]]:
            if objective.loss and not self.engine.busy:
                self.engine.drop_cache()  # the coming update would drop it anyway, and this needs the memory
            outputs, seconds = [], 0.0
            for (data,) in rounds:
                self._sample_for(seconds)
                started = time.monotonic()
                outputs.append([self._learner.run_micro_batch(data, objective)])
                seconds = time.monotonic() - started
            return outputs

        return await self._run(work)

    def _sample_for(self, seconds: float) -> None:
        """Between micro-batches the engine gets as long as the last one took, so that episodes go on."""
        until = time.monotonic() + seconds
        while self.engine.busy and time.monotonic() < until:
            self.engine.step()

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))


class LocalBackend:
    """Trains and samples with one copy of the weights.

    Args:
        model: A hub id, a model's folder, or an adapter's folder.
        device: "cpu", "cuda", "cuda:N" or "mps". By default CUDA, if there is one.
        bfloat16: Whether to compute in bfloat16. By default, on a GPU that can.
        plain: Run one sequence at a time with the model's own attention.
        micro_batch_tokens: The most distinct tokens in one micro-batch. It bounds memory.
        activation_checkpointing: Compute each layer again in the backward pass, to save memory.
        cache_tokens: The engine's cache. By default 1 GiB on a CPU, and a quarter of what the optimizer
            leaves of a GPU.
        load_in_4bit: Hold the base of adapters in 4 bits, with bitsandbytes.
        float32_logits: Keep the output layer out of bfloat16.
        train_vision: With full weights, train the vision tower too.
    """

    @checked
    def __init__(
        self,
        model: str,
        *,
        device: str | None = None,
        bfloat16: bool | None = None,
        plain: bool = False,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool = False,
        cache_tokens: Count | None = None,
        load_in_4bit: Flag = False,
        float32_logits: bool = False,
        train_vision: bool = False,
    ) -> None:
        if load_in_4bit:
            require_4bit(model)
        self._in_4bit = load_in_4bit
        self._base: tuple[Pretrained, Base] | None = None
        self._name = model
        self.options = Options(
            bfloat16=bfloat16,
            plain=plain,
            micro_batch_tokens=micro_batch_tokens,
            activation_checkpointing=activation_checkpointing,
            float32_logits=float32_logits,
            train_vision=train_vision,
        )
        self._device = _choose_device(device)
        self._bfloat16 = self.options.bfloat16_on(self._device)
        self._padded_up_to = 0 if plain else None
        self._cache_tokens = cache_tokens
        self._thread = ThreadPoolExecutor(1, "toolgym-model")
        self._engines: dict[Base, Engine] = {}
        self.optimizer_share = 1.0  # on this device; less for the copy that a sharded model samples from

    @property
    def description(self) -> str:
        path = describe_path(self._bfloat16, self._padded_up_to)
        return f"{self._device}, {'4-bit base, ' * self._in_4bit}{path}"

    async def open(self, lora: LoraParams | None = None, *, value_head: bool = False) -> LocalModel:
        def work() -> LocalModel:
            if self._in_4bit and lora is None:
                raise InputError("load_in_4bit freezes the weights, so it needs an adapter: set lora.rank")
            self.options.check_vision(self._name, has_adapter=lora is not None)
            pretrained, base = self._base = self._base or self._load(self._name, is_frozen=lora is not None)
            self._padded_up_to = base.support.padded_up_to
            return self._open(pretrained, base, lora, value_head)

        return await asyncio.wrap_future(self._thread.submit(work))

    async def reference(self, model: str) -> LocalModel:
        return await asyncio.wrap_future(self._thread.submit(lambda: self._open(*self._load(model))))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        for engine in self._engines.values():
            engine.drop_cache()
            for request in engine.waiting:
                request.fail(InfrastructureError("the backend was closed"))
        self._engines = {}
        self._base = None

    def _load(self, name: str, is_frozen: bool = False) -> tuple[Pretrained, Base]:
        pretrained = inspect_model(name)
        if self._device.index is not None:
            torch.cuda.set_device(self._device)  # for this thread's streams and graphs
        dtype = self.options.weight_dtype(self._device, is_frozen)
        if is_frozen and self._in_4bit:
            module = load_4bit_module(name, dtype, self._device)
        else:
            module = load_module(name, dtype).to(self._device)
        network = Network(module, self._device, self._bfloat16)
        support = check_support(network, self.options.plain)
        set_4bit_arithmetic(module, dtype)
        warn_of_support(name, support)
        prepare_network(network, support, self.options)
        return pretrained, Base(name, network, support)

    def _open(
        self, pretrained: Pretrained, base: Base, lora: LoraParams | None = None, value_head: bool = False
    ) -> LocalModel:
        if base not in self._engines:
            self._engines[base] = self._make_engine(base, trains_all=lora is None)
        learner = Learner(base.network, base.open(lora), support=base.support, value_head=value_head)
        micro_batch_tokens = self.options.micro_batch_tokens_on(self._device.type)
        layout = Layout(micro_batch_tokens, base.support, value_head, self._bfloat16)
        return LocalModel(pretrained, layout, learner, self._engines[base], self._thread)

    def _make_engine(self, base: Base, trains_all: bool) -> Engine:
        network, support = base.network, base.support
        budget = self._cache_bytes(network, trains_all) / (2 if support.state_values else 1)
        values = support.cache_values_per_token or 2 * max(len(network.blocks), 1) * network.state_width
        cache_tokens = self._cache_tokens or max(int(budget / values / (2 if self._bfloat16 else 4)), 1)
        if support.padded_up_to is not None:
            return PaddedEngine(network, self._thread, cache_tokens, support.padded_up_to)
        # Recurrent states are float32, and get the other half of the budget.
        states = support.state_values and max(int(budget / support.state_values / 4), _MIN_STATES)
        if self._device.type == "cuda" and not (support.adjusts_scores or support.has_experts):
            return cuda.make_engine(network, self._thread, cache_tokens, states)
        return without_graphs(network, self._thread, cache_tokens, states)

    def _cache_bytes(self, network: Network, trains_all: bool) -> float:
        if self._device.type != "cuda":
            return _CPU_CACHE_BYTES
        # Adam's moments and the rounded weights do not exist yet, and will stay beside the cache.
        bytes_each = trains_all * (8 * self.optimizer_share + 2 * self._bfloat16)
        to_come = bytes_each * network.module.num_parameters()
        return float(_GPU_CACHE_SHARE * (torch.cuda.mem_get_info(self._device)[0] - to_come))


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *["cuda"] * bool(gpus), *gpus, *["mps"] * torch.backends.mps.is_available()]
    if name not in known:
        raise InputError(f"there is no device {name}; this machine has {', '.join(known)}")
    return torch.device(name)
