"""The local backend: torch and transformers, on a CPU or one GPU."""

import asyncio
import functools
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from toolgym.errors import InfrastructureError, InputError, require_count
from toolgym_trainer.backend import LoraParams
from toolgym_trainer.local.engine import PlainEngine, TreeEngine
from toolgym_trainer.local.model import LocalModel
from toolgym_trainer.local.network import Network
from toolgym_trainer.local.scoring import plain_logprobs, tree_logprobs
from toolgym_trainer.local.self_check import Fit, check_tuned_path
from toolgym_trainer.local.weights import Adapters, FullWeights, Weights, load_module
from toolgym_trainer.pretrained import Pretrained, inspect_model

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2**30
_GPU_CACHE_SHARE = 0.25
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


class LocalBackend:
    """Trains and samples with one copy of the weights.

    Args:
        model: A hub id, a model's folder, or an adapter's folder.
        device: "cpu", "cuda" or "cuda:N". By default CUDA, if there is one.
        bfloat16: Whether to compute in bfloat16. By default, on a GPU that can.
        plain: Run one sequence at a time with the model's own attention.
        micro_batch_tokens: The most distinct tokens in one training pass. It bounds memory.
        cache_tokens: The engine's cache. By default 1 GiB on a CPU, and a quarter of a GPU's free memory.
    """

    def __init__(
        self,
        model: str,
        *,
        device: str | None = None,
        bfloat16: bool | None = None,
        plain: bool = False,
        micro_batch_tokens: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        if not isinstance(plain, bool) or not isinstance(bfloat16, bool | None):
            raise InputError("the backend's plain and bfloat16 must be true or false")
        self._name = model
        self._device = _choose_device(device)
        on_gpu = self._device.type == "cuda"
        self._bfloat16 = on_gpu and torch.cuda.is_bf16_supported(False) if bfloat16 is None else bfloat16
        self._fit = Fit("it was asked for") if plain else None
        default_size = _MICRO_BATCH_TOKENS[self._device.type]
        self._micro_batch_tokens = require_count(
            "micro_batch_tokens", default_size if micro_batch_tokens is None else micro_batch_tokens
        )
        self._cache_tokens = None if cache_tokens is None else require_count("cache_tokens", cache_tokens)
        self._thread = ThreadPoolExecutor(1, "toolgym-model")
        self._models: list[LocalModel] = []
        self._adapters: Adapters | None = None

    @property
    def description(self) -> str:
        path = "plain" if self._fit and self._fit.obstacle else "tuned"
        return f"{self._device}, {'bfloat16' if self._bfloat16 else 'float32'}, {path} path"

    async def open(self, lora: LoraParams | None = None) -> LocalModel:
        return await asyncio.wrap_future(self._thread.submit(self._open, lora))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        for model in self._models:
            model.engine.drop_cache()
            for request in model.engine.waiting:
                request.fail(InfrastructureError("the backend was closed"))
        self._models, self._adapters = [], None
        vars(self).pop("_base", None)

    @functools.cached_property
    def _base(self) -> tuple[Pretrained, Network]:
        return inspect_model(self._name), Network(load_module(self._name), self._device, self._bfloat16)

    def _open(self, lora: LoraParams | None) -> LocalModel:
        if self._models and (lora is None or self._adapters is None):
            raise InputError("a backend opens either its full weights, once, or any number of adapters")
        pretrained, network = self._base
        if self._fit is None:
            self._fit = check_tuned_path(network)
            if self._fit.obstacle:
                logger.warning("%s takes the slower plain path, because %s.", self._name, self._fit.obstacle)
        weights: Weights
        if lora is None:
            weights = FullWeights(network.module)
        else:
            require_count("rank", lora.rank)
            self._adapters = self._adapters or Adapters(network.module, self._name)
            weights = self._adapters.add(lora)
        if self._fit.obstacle:
            model = LocalModel(
                pretrained, network, weights, PlainEngine(network), plain_logprobs, self._thread
            )
        else:
            engine = TreeEngine(network, self._cache_tokens or self._default_cache_tokens(self._fit))
            scorer = functools.partial(tree_logprobs, max_tokens=self._micro_batch_tokens)
            model = LocalModel(pretrained, network, weights, engine, scorer, self._thread)
        self._models.append(model)
        return model

    def _default_cache_tokens(self, fit: Fit) -> int:
        on_gpu = self._device.type == "cuda"
        budget = _GPU_CACHE_SHARE * torch.cuda.mem_get_info(self._device)[0] if on_gpu else _CPU_CACHE_BYTES
        return int(budget / (fit.cache_values_per_token * (2 if self._bfloat16 else 4)))


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *["cuda"] * bool(gpus), *gpus]
    if name not in known:
        raise InputError(f"there is no device {name}; this machine has {', '.join(known)}")
    return torch.device(name)
