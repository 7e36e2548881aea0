"""What one rank holds and does, and how a call reaches every rank, however they were started."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import Parameter

from toolgym.errors import InfrastructureError, ToolgymError, describe
from toolgym_agent.image_tokens import PromptImage
from toolgym_trainer.backends.learner import Base, Learner, prepare_network
from toolgym_trainer.interface import AdamParams, Datum, LoraParams
from toolgym_trainer.modeling.load import load_shards, replace_parameters
from toolgym_trainer.modeling.micro_batches import MicroBatchOutput
from toolgym_trainer.modeling.network import Network
from toolgym_trainer.modeling.scoring import Objective
from toolgym_trainer.modeling.support import Options, Support, check_support
from toolgym_trainer.modeling.wrappers import towers

logger = logging.getLogger(__name__)

Call = tuple[str, tuple[Any, ...]]
_SECONDS_TO_AGREE = 60  # a refusal on one rank alone leaves the others waiting for it
_SECONDS_TO_FIND_THE_CAUSE = 2  # a rank that dies makes the others fail, and they may answer first


@dataclass(frozen=True)
class Reply:
    """After a `refusal`, an error of ours, the ranks are still in step. After a `crash` they are not."""

    result: Any = None
    refusal: ToolgymError | None = None
    crash: str | None = None


class Rank:
    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._bases: list[Base] = []
        self._learners: dict[int, Learner] = {}
        self._numbers = itertools.count()

    def handle(self, call: Call) -> Reply:
        method, arguments = call
        try:
            return Reply(getattr(self, method)(*arguments))
        except ToolgymError as error:
            return Reply(refusal=error)
        except Exception as error:
            logger.debug("A rank failed.", exc_info=True)
            return Reply(crash=describe(error))

    def join(self, meeting: str, rank: int, size: int, device: str, seconds: float) -> None:
        self._device = torch.device(device)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"  # offloaded gradients are on the CPU
        dist.init_process_group(backend, meeting, timedelta(seconds=seconds), size, rank)

    def load(self, name: str, options: Options, offload: bool, is_frozen: bool) -> tuple[int, Support, bool]:
        """Return the base's number, its path, and whether it computes in bfloat16."""
        mesh = init_device_mesh(self._device.type, (dist.get_world_size(),))
        module = load_shards(name, mesh, options.weight_dtype(self._device, is_frozen), on_cpu=offload)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self._device)
        network = Network(module, self._device, options.bfloat16_on(self._device))
        supports = [check_support(network, options.plain)]
        dist.broadcast_object_list(supports)  # they must take one path, whatever each measured
        prepare_network(network, supports[0], options)
        _shard(network, mesh, offload)
        if network.vision:
            network.vision.in_step = _as_many_as_any_rank
        self._bases.append(Base(name, network, supports[0]))
        return len(self._bases) - 1, supports[0], network.bfloat16

    def open(self, number: int, lora: LoraParams | None, value_head: bool) -> int:
        base = self._bases[number]
        place = {"rank": dist.get_rank(), "ranks": dist.get_world_size()}
        learner = Learner(base.network, base.open(lora), support=base.support, value_head=value_head, **place)
        self._learners[opened := next(self._numbers)] = learner
        return opened

    def run_micro_batch(self, number: int, data: list[Datum], objective: Objective) -> MicroBatchOutput:
        return self._learners[number].run_micro_batch(data, objective)

    def on_learner(self, number: int, method: str, *arguments: Any) -> Any:
        if method == "close":
            del self._learners[number]
            return None
        if method == "step":
            return self._step(self._learners[number], *arguments)
        return getattr(self._learners[number], method)(*arguments)

    def _step(self, learner: Learner, adam: AdamParams) -> float:
        """Adapters and value heads are small, so every rank has them whole, and FSDP does not know them."""
        gradients = [each.grad for each in learner.optimizer.parameters.values()]
        if own := [each for each in gradients if each is not None and not isinstance(each, DTensor)]:
            flat = torch.cat([each.flatten() for each in own]) / dist.get_world_size()
            dist.all_reduce(flat)
            for gradient, mean in zip(own, flat.split([each.numel() for each in own]), strict=True):
                gradient.copy_(mean.view_as(gradient))
        return learner.step(adam)


def _as_many_as_any_rank(images: list[PromptImage]) -> list[PromptImage]:
    """A rank with fewer images to encode joins the tower's collectives with another rank's image."""
    counts = torch.zeros(dist.get_world_size(), dtype=torch.long)
    counts[dist.get_rank()] = len(images)
    dist.all_reduce(counts)
    if counts.min() == counts.max():
        return images
    spare: list[Any] = images[:1] or [None]
    dist.broadcast_object_list(spare, int(counts.argmax()))
    return images + spare * (int(counts.max()) - len(images))


def _shard(network: Network, mesh: DeviceMesh, offload: bool) -> None:
    """Hand the loaded shards to FSDP2. Those that are trained stay in float32, and are gathered rounded."""
    model, loaded = network.module, network.module.state_dict(keep_vars=True)
    replace_parameters(
        model,
        lambda each: Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"), each.requires_grad),
    )
    precision = MixedPrecisionPolicy(torch.bfloat16 if network.bfloat16 else None, reduce_dtype=torch.float32)
    policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
    for module in (*towers(model), *network.blocks, model):  # apart, a tower is gathered only for images
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=True,  # or a pass with no backward leaves a copy that an update would miss
            mp_policy=precision,
            offload_policy=policy,
        )
    model.load_state_dict(loaded, assign=True)


class Lost(Reply):
    """The rank is gone, and `crash` says how."""


class Ranks(ABC):
    """Its methods block, and all but `close` belong to one thread."""

    def __init__(self, size: int, device_type: str, timeout: float) -> None:
        self.size = size
        self.device_type = device_type
        self.whereabouts = ""
        self._timeout = timeout
        self._broken: str | None = None

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _send(self, calls: Sequence[Call]) -> None: ...

    @abstractmethod
    def _receive(self, ranks: Collection[int], seconds: float) -> dict[int, Reply]:
        """Wait until some of `ranks` have answered, or the time is up."""

    def call(self, method: str, *arguments: Any) -> Any:
        return self.call_each([(method, arguments)] * self.size)[0]

    def call_each(self, calls: Sequence[Call]) -> list[Any]:
        if self._broken:
            raise InfrastructureError(self._broken)
        self._send(calls)
        replies = self._collect()
        refusal = next((reply.refusal for reply in replies.values() if reply.refusal), None)
        crashes = sorted(
            (not isinstance(each, Lost), rank, each.crash) for rank, each in replies.items() if each.crash
        )
        if (silent := set(range(self.size)) - replies.keys()) or crashes:
            self._broken = (
                f"rank {crashes[0][1]} {'failed' if crashes[0][0] else 'was lost'}: {crashes[0][2]}"
                if crashes
                else f"no answer within {self._timeout:g} s from {_named(silent)}"
            )
            self.close()
            if refusal and not any(isinstance(each, Lost) for each in replies.values()):
                raise refusal
            raise InfrastructureError(self._broken)  # a rank that was saving blames the disk for a lost one
        if refusal:
            raise refusal
        return [replies[rank].result for rank in range(self.size)]

    def _collect(self) -> dict[int, Reply]:
        replies: dict[int, Reply] = {}
        deadline = time.monotonic() + self._timeout
        while len(replies) < self.size and (left := deadline - time.monotonic()) > 0:
            replies |= self._receive(set(range(self.size)) - replies.keys(), left)
            if any(reply.crash for reply in replies.values()):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_THE_CAUSE)
            elif any(reply.refusal for reply in replies.values()):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_AGREE)
        return replies


def _named(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"
