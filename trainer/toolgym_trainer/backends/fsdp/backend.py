"""The FSDP2 backend."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from toolgym.arguments import Count, Flag, checked
from toolgym.errors import InputError, require_choice, require_extra
from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.backends.fsdp.processes import ProcessRanks
from toolgym_trainer.backends.fsdp.ranks import Ranks
from toolgym_trainer.backends.fsdp.torchrun import TorchrunRanks
from toolgym_trainer.backends.local import LocalBackend, LocalModel
from toolgym_trainer.backends.trainable import Layout, TrainableModel
from toolgym_trainer.interface import Datum, LoraParams
from toolgym_trainer.modeling.micro_batches import MicroBatchOutput
from toolgym_trainer.modeling.pretrained import Pretrained, inspect_model
from toolgym_trainer.modeling.scoring import Objective
from toolgym_trainer.modeling.support import Support, describe_path, warn_of_support
from toolgym_trainer.system.process import torchrun_rank

MAX_RANKS = 4096


@dataclass(frozen=True)
class _ShardedBase:
    pretrained: Pretrained
    number: int
    support: Support
    bfloat16: bool


class FsdpModel(TrainableModel):
    """Shards cannot sample. So the first `sample` opens a whole copy here, which follows every update."""

    def __init__(
        self,
        pretrained: Pretrained,
        layout: Layout,
        ranks: Ranks,
        number: int,
        thread: Executor,
        open_copy: Callable[[], Awaitable[LocalModel]],
    ) -> None:
        super().__init__(pretrained, layout)
        self._ranks = ranks
        self._number = number
        self._thread = thread
        self._open_copy = open_copy
        self._copy: LocalModel | None = None
        self._changing = asyncio.Lock()

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        copy = self._copy or await asyncio.shield(self._first_copy())
        return await copy.sample(prompt, params)

    async def close(self) -> None:
        self._copy = None
        await self._call("close")

    async def _first_copy(self) -> LocalModel:
        async with self._changing:
            if self._copy is None:
                copy = await self._open_copy()
                await copy.set_weights(await self._call("whole_weights"), self.version)
                self._copy = copy
            return self._copy

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(
            self._thread.submit(self._ranks.call, "on_learner", self._number, method, *arguments)
        )

    async def _change_weights(self, method: str, *arguments: Any, version: int | None = None) -> Any:
        async with self._changing:
            result = await self._call(method, *arguments)
            self.version = self.version + 1 if version is None else version
            if self._copy:
                await self._copy.set_weights(await self._call("whole_weights"), self.version)
            return result

    async def _run_rounds(
        self, rounds: list[list[list[Datum]]], objective: Objective
    ) -> list[list[MicroBatchOutput]]:
        """A call for each round, so that the deadline is for one micro-batch however large the batch is."""
        calls = ([("run_micro_batch", (self._number, data, objective)) for data in own] for own in rounds)
        return [await asyncio.wrap_future(self._thread.submit(self._ranks.call_each, own)) for own in calls]


class FsdpBackend:
    """Shards the weights, gradients and optimizer over ranks. Other arguments are the local backend's.

    Args:
        ranks: By default one for each GPU, or two on a CPU. Under torchrun, its processes.
        launcher: "processes" on this machine, or "ray". Under torchrun, its processes are the ranks.
        device: "cpu" or "cuda". By default CUDA, if there is one.
        offload: Keep the shards and the optimizer in the CPU's memory.
        timeout: Seconds for one thing asked of the ranks, such as a micro-batch or a save.
    """

    @checked
    def __init__(
        self,
        model: str,
        *,
        ranks: Count | None = None,
        launcher: str = "processes",
        device: str | None = None,
        offload: Flag = False,
        timeout: Count = 900,
        bfloat16: bool | None = None,
        plain: bool = False,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool = False,
        cache_tokens: int | None = None,
        float32_logits: bool = False,
        train_vision: bool = False,
    ) -> None:
        self._name = model
        self._offload = offload
        self._ranks = _choose_ranks(ranks, launcher, device, timeout)
        self._copies = LocalBackend(
            model,
            device="cpu" if device == "cpu" else None,
            bfloat16=bfloat16,
            plain=plain,
            micro_batch_tokens=micro_batch_tokens,
            activation_checkpointing=activation_checkpointing,
            cache_tokens=cache_tokens,
            float32_logits=float32_logits,
            train_vision=train_vision,
        )
        self._options = self._copies.options
        self._thread = ThreadPoolExecutor(1, "toolgym-ranks")
        self._started = False
        self._base: _ShardedBase | None = None

    @property
    def description(self) -> str:
        base, ranks = self._base, self._ranks
        path = f", {describe_path(base.bfloat16, base.support.padded_up_to)}" if base else ""
        count = f"{ranks.size} {ranks.device_type} rank{'s' * (ranks.size != 1)}"
        return f"FSDP2 on {count}{ranks.whereabouts}{path}"

    async def open(self, lora: LoraParams | None = None, *, value_head: bool = False) -> FsdpModel:
        def work() -> FsdpModel:
            self._options.check_vision(self._name, has_adapter=lora is not None)
            self._base = self._base or self._load(self._name, is_frozen=lora is not None)
            return self._open(self._base, lora, value_head)

        return await asyncio.wrap_future(self._thread.submit(work))

    async def reference(self, model: str) -> FsdpModel:
        return await asyncio.wrap_future(self._thread.submit(lambda: self._open(self._load(model))))

    async def close(self) -> None:
        await self._copies.close()
        await asyncio.to_thread(self._ranks.close)
        await asyncio.to_thread(self._thread.shutdown)

    def serve(self) -> None:
        """Under torchrun, every rank but the first calls this, and returns once that one closes."""
        if not isinstance(self._ranks, TorchrunRanks):
            raise InputError("only a rank that torchrun started can serve")
        self._ranks.serve()

    def _load(self, name: str, is_frozen: bool = False) -> _ShardedBase:
        pretrained = inspect_model(name)
        if not self._started:
            self._started = True
            self._ranks.start()
        number, support, bfloat16 = self._ranks.call("load", name, self._options, self._offload, is_frozen)
        warn_of_support(name, support)
        return _ShardedBase(pretrained, number, support, bfloat16)

    def _open(
        self, base: _ShardedBase, lora: LoraParams | None = None, value_head: bool = False
    ) -> FsdpModel:
        ranks = self._ranks
        number = ranks.call("open", base.number, lora, value_head)
        layout = Layout(
            self._options.micro_batch_tokens_on(ranks.device_type),
            base.support,
            value_head,
            base.bfloat16,
            ranks.size,
        )
        self._copies.optimizer_share = 1 / ranks.size
        open_copy = functools.partial(self._copies.open, lora)
        return FsdpModel(base.pretrained, layout, ranks, number, self._thread, open_copy)


def _choose_ranks(size: int | None, launcher: str, device: str | None, timeout: int) -> Ranks:
    if size is not None and size > MAX_RANKS:
        raise InputError(f"ranks must be at most {MAX_RANKS}, not {size}")
    if device is not None:
        require_choice("device", device, ("cpu", "cuda"))
    if require_choice("launcher", launcher, ("processes", "ray")) == "ray":
        if torchrun_rank() is not None:
            raise InputError("launcher=ray starts its own ranks, so run it without torchrun")
        require_extra("ray", "launcher=ray", ["ray"])
        from toolgym_trainer.backends.fsdp.ray_actors import RayRanks

        return RayRanks(size, device, timeout)
    gpus = torch.cuda.device_count()
    device = device or ("cuda" if gpus else "cpu")
    if torchrun_rank() is not None:
        if size not in (None, started := int(os.environ["WORLD_SIZE"])):
            raise InputError(f"the recipe has {size} ranks, and torchrun started {started}")
        return TorchrunRanks(device, timeout)
    if device == "cuda" and gpus < (size or 1):
        raise InputError(f"{size or 1} ranks need as many GPUs, and this machine has {gpus}")
    return ProcessRanks(size or (gpus if device == "cuda" else 2), device, timeout)
