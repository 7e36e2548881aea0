"""Sending full weights from the learner's GPUs to vLLM's, through vLLM's own trainer library."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import torch

from toolgym.errors import InfrastructureError, describe


@dataclass(frozen=True)
class Route:
    """One server. `life` counts its restarts, since each needs a new connection."""

    transport: Literal["nccl", "ipc"]
    url: str
    workers: int
    life: int
    timeout: float


class WeightSenders:
    """Every rank sends at the same time, since each tensor is gathered from them all."""

    def __init__(self, module: torch.nn.Module, device: torch.device, bfloat16: bool, rank: int) -> None:
        self._device = device
        self._module = module
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32
        self._rank = rank
        self._senders: dict[Route, Any] = {}

    def send(self, route: Route) -> None:
        try:
            with torch.cuda.device(self._device):
                if route not in self._senders:
                    self._senders[route] = self._connect(route)
                self._senders[route].send_weights()
        except Exception as error:  # from NCCL, CUDA or vLLM's HTTP client
            raise InfrastructureError(
                f"cannot send weights to {route.url} by {route.transport}: {describe(error)}"
            ) from error

    def _connect(self, route: Route) -> Any:
        from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
        from vllm.utils.network_utils import get_ip, get_open_port

        if route.transport == "ipc":
            info = IPCTrainerInitInfo(packed=True, rank=self._rank)
        else:
            address = "127.0.0.1" if urlsplit(route.url).hostname in ("127.0.0.1", "localhost") else get_ip()
            info = NCCLTrainerInitInfo(address, get_open_port(), 1 + route.workers, rank=self._rank)
        client = HTTPVLLMWeightSyncClient(route.url, route.timeout)
        return WeightTransferTrainerFactory.trainer_init(
            info, client=client, source=_source(self._module, self._dtype)
        )


def _source(module: torch.nn.Module, dtype: torch.dtype) -> Any:
    """vLLM's own source would send the float32 master weights, which are twice the size."""
    from vllm.distributed.weight_transfer import ModuleSource

    class CastSource(ModuleSource):  # type: ignore[misc]
        @functools.cached_property
        def metadata(self) -> list[Any]:
            return [dataclasses.replace(each, dtype=dtype) for each in ModuleSource(module).metadata]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, tensor.detach().to("cuda", dtype)) for name, tensor in super().iter_full())

    return CastSource(module)
