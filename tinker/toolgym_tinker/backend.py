"""A backend that is a client of a Tinker endpoint: `toolgym serve`, or the hosted service."""

import asyncio
import functools
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import tinker
import torch
from tinker import types

from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe
from toolgym_agent import Sample, SamplingParams
from toolgym_agent.image_tokens import image_tokens
from toolgym_tinker.chunks import model_input
from toolgym_trainer import AdamParams, Datum, LoraParams, LossOutput
from toolgym_trainer.algorithms.losses import ENTROPY, LOSSES, bind_loss, with_metrics
from toolgym_trainer.backends.trainable import FORMAT
from toolgym_trainer.interface import LAYER_KINDS
from toolgym_trainer.modeling.adapter_files import ADAPTER_FILE, CONFIG_FILE
from toolgym_trainer.modeling.pretrained import Pretrained, inspect_model, loading, saving
from toolgym_trainer.modeling.scoring import check_datum, tokens_read
from toolgym_trainer.run.checkpoints import STATE_FILE

_ALPHA = 32  # the API has no setting for it
_EXPORT_SECONDS = 3600


class TinkerBackend:
    """The API key is read from TINKER_API_KEY. It is not an argument, since a run saves its recipe.

    Args:
        model: The base model, as the endpoint names it. Its tokenizer is loaded here by that name.
        base_url: By default TINKER_BASE_URL, and failing that the hosted service.
    """

    def __init__(self, model: str, *, base_url: str | None = None) -> None:
        self._model = model
        self._url = base_url or os.environ.get("TINKER_BASE_URL") or None
        self._service = tinker.ServiceClient(base_url=self._url)
        self.description = f"Tinker at {self._url or 'the hosted service'}"

    async def open(self, lora: LoraParams | None = None, *, value_head: bool = False) -> "TinkerModel":
        if lora is None or lora.alpha != _ALPHA:
            raise InputError(
                f"Tinker trains adapters with an alpha of {_ALPHA}: set lora.rank, and not lora.alpha"
            )
        if value_head:
            raise InputError("Tinker has no value head, so it cannot run algorithm=ppo")
        asked = {*lora.asked_for}
        if names := asked - {*LAYER_KINDS}:
            raise InputError(f"Tinker adapts whole kinds of layer, so lora.targets cannot have {min(names)}")
        with _tinker_errors():
            await self._check_reachable()
            client = await self._service.create_lora_training_client(
                self._model,
                lora.rank,
                lora.seed,
                train_attn="attention" in asked,
                train_mlp=not asked.isdisjoint({"mlp", "experts"}),  # one switch serves both
                train_unembed="output" in asked,
            )
        return TinkerModel(self._service, tinker.RestClient(base_url=self._url), client, self._model)

    async def reference(self, model: str) -> "_Reference":
        with _tinker_errors():
            return _Reference(await self._service.create_sampling_client(base_model=model), model)

    async def close(self) -> None:
        with suppress(tinker.TinkerError, TimeoutError):
            await asyncio.wait_for(self._service.close("success").result_async(), 10)

    async def _check_reachable(self) -> None:
        """Fail at once on a wrong address, which the SDK would retry for five minutes."""
        if self._url:
            async with httpx.AsyncClient(timeout=20) as client:
                await client.get(f"{self._url.rstrip('/')}/api/v1/healthz")


class TinkerModel:
    def __init__(
        self, service: tinker.ServiceClient, rest: tinker.RestClient, client: tinker.TrainingClient, base: str
    ) -> None:
        self.version = 0
        self._service = service
        self._rest = rest
        self._client = client
        self._base = base
        self._sampler: tinker.SamplingClient | None = None
        self._changing = asyncio.Lock()

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        """A running sample ends on the weights that it began with."""
        given = types.SamplingParams(
            max_tokens=params.max_tokens,
            seed=params.seed,
            stop=stop_condition(params, lambda tokens: self._pretrained.decode(tokens)),
            temperature=params.temperature,
            top_k=params.top_k or -1,
            top_p=params.top_p,
        )
        with _tinker_errors():
            async with self._changing:
                self._sampler = self._sampler or await self._client.save_weights_and_get_sampling_client()
                sampler, version = self._sampler, self.version
            (found,) = (await sampler.sample(model_input(prompt), 1, given)).sequences
        return Sample(
            found.tokens, found.logprobs or [], [version] * len(found.tokens), found.stop_reason == "length"
        )

    async def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[list[float]]:
        return (
            await self._send(self._client.forward, data, temperature, ["weights"], "cross_entropy")
        ).logprobs

    async def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str,
        settings: Mapping[str, float] | None = None,
        *,
        temperature: float = 1.0,
    ) -> LossOutput:
        loss_of, inputs = bind_loss(loss, settings or {})
        if ENTROPY in inputs or any("entropy_weights" in datum.inputs for datum in data):
            raise InputError("Tinker gives no entropy, so neither a loss nor a bonus can use it")
        # Tinker has no dppo, and dro's penalty would also apply to the prompt's tokens.
        if loss in LOSSES and loss not in ("dppo", "dro"):
            defaults = LOSSES[loss].__kwdefaults__ or {}  # sent explicitly: a server's defaults may differ
            config = {**defaults, **(settings or {})} or None
            return await self._send(self._client.forward_backward, data, temperature, [*inputs], loss, config)

        def summed(_: object, logprobs: list[torch.Tensor]) -> tuple[Any, dict[str, float]]:
            parts = (
                loss_of(
                    own[_rows(datum)],
                    **{key: torch.tensor(datum.inputs[key]) for key in inputs.keys() & datum.inputs},
                )
                for datum, own in zip(data, logprobs, strict=True)
            )
            results = [*map(with_metrics, parts)]
            for name in {name for _, own in results for name in own}:
                means[name] = float(torch.cat([own[name] for _, own in results if name in own]).mean())
            return sum(value for value, _ in results), {}

        means: dict[str, float] = {}
        output = await self._send(
            self._client.forward_backward_custom, data, temperature, ["weights"], summed
        )
        return LossOutput(output.loss, output.logprobs, metrics=means)

    async def optim_step(self, adam: AdamParams) -> float:
        """Return the gradient norm, or 0 if the endpoint reports none."""
        given = types.AdamParams(**{name: getattr(adam, name) for name in types.AdamParams.model_fields})
        with _tinker_errors():
            async with self._changing:
                metrics = (await self._client.optim_step(given).result_async()).metrics or {}
                self.version, self._sampler = self.version + 1, None
        return next(
            (value for name, value in metrics.items() if "grad" in name and ("norm" in name or "l2" in name)),
            0.0,
        )

    async def save(self, folder: str | Path, *, optimizer: bool = True) -> None:
        """Download the adapter. Optimizer state stays on the endpoint, and the folder records its path."""
        name, rest, folder = f"toolgym-{self.version}-{uuid.uuid4().hex[:8]}", self._rest, Path(folder)
        with _tinker_errors():
            state = (await self._client.save_state(name).result_async()).path if optimizer else None
            export = (await self._client.save_weights_external(name, _EXPORT_SECONDS).result_async()).path
            urls = (await rest.get_external_weights_urls(export)).urls
            await asyncio.to_thread(self._download, urls, folder, state)
            await rest.delete_checkpoint_from_tinker_path(export)

    async def load(self, folder: str | Path, *, optimizer: bool = True) -> None:
        with loading(str(folder)):
            state = json.loads(await asyncio.to_thread(Path(folder, STATE_FILE).read_bytes))
        if not (path := state.get("tinker_path")):
            raise InputError(f"{folder} was not saved with its optimizer on a Tinker endpoint")
        service = self._service
        restore = (
            service.create_training_client_from_state_with_optimizer
            if optimizer
            else service.create_training_client_from_state
        )
        with _tinker_errors():
            async with self._changing:
                self._client, self._sampler, self.version = await restore(path), None, state["version"]

    async def close(self) -> None:
        """Do nothing: the API frees a model only when its session ends."""

    @functools.cached_property
    def _pretrained(self) -> Pretrained:
        return inspect_model(self._base)

    async def _send(
        self, method: Any, data: Sequence[Datum], temperature: float, inputs: list[str], *arguments: Any
    ) -> LossOutput:
        _require_no_temperature(temperature)
        if not data:
            return LossOutput(0.0, [])
        _require_images_of_placeholders(data, self._base)
        with _tinker_errors():
            output = await method([_shifted(datum, inputs) for datum in data], *arguments).result_async()
        found = (outputs["logprobs"].to_numpy() for outputs in output.loss_fn_outputs)
        logprobs = [own[_rows(datum)].tolist() for datum, own in zip(data, found, strict=True)]
        return LossOutput(output.metrics["loss:sum"], logprobs)

    def _download(self, urls: Mapping[str, str], folder: Path, state: str | None) -> None:
        with saving(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name in (CONFIG_FILE, ADAPTER_FILE):
                with (
                    httpx.stream("GET", urls[name], timeout=600) as response,
                    (folder / name).open("wb") as file,
                ):
                    if not response.is_success:  # httpx's error would show the URL, which is a secret
                        raise InfrastructureError(
                            f"downloading {name} failed with status {response.status_code}"
                        )
                    file.writelines(response.iter_bytes())
            base = str(Path(self._base).resolve()) if Path(self._base).is_dir() else self._base
            config = json.loads((folder / CONFIG_FILE).read_bytes()) | {"base_model_name_or_path": base}
            (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))
            (folder / STATE_FILE).write_text(
                json.dumps({"format": FORMAT, "version": self.version, "tinker_path": state})
            )


class _Reference:
    def __init__(self, sampler: tinker.SamplingClient, base: str) -> None:
        self._sampler = sampler
        self._base = base

    async def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[list[float]]:
        _require_no_temperature(temperature)
        _require_images_of_placeholders(data, self._base)
        with _tinker_errors():
            prompts = (model_input(datum.tokens) for datum in data)
            found = await asyncio.gather(*(self._sampler.compute_logprobs(prompt) for prompt in prompts))
        return [
            [own[place] or 0.0 for place in datum.positions] for datum, own in zip(data, found, strict=True)
        ]


def stop_condition(params: SamplingParams, decode: Callable[[list[int]], str]) -> list[str] | list[int]:
    """Tinker stops on strings or on tokens, and not on both. Beside strings, tokens are spelled out."""
    tokens = sorted(params.stop_tokens)
    return [*params.stop_strings, *(decode([token]) for token in tokens)] if params.stop_strings else tokens


def _rows(datum: Datum) -> list[int]:
    return [position - 1 for position in datum.positions]


def _shifted(datum: Datum, inputs: list[str]) -> types.Datum:
    """Convert a datum. Tinker scores every token, so tokens outside `positions` get loss inputs of 0."""
    rows = _rows(datum)
    if datum.targets is not None or not rows:
        raise InputError("the Tinker backend scores a sequence's own tokens, and at least one")
    length = len(tokens := tokens_read(datum))
    targets = np.array([*datum.tokens[1:], 0][:length], np.int64)
    # As in the cookbook, an image's places have the target 0.
    targets[list({place - 1 for place, _ in image_tokens(datum.tokens[: length + 1])} - {-1, *rows})] = 0
    tensors: dict[str, Any] = {"target_tokens": targets}
    for name in inputs:
        tensors[name] = np.zeros(length, np.float32)
        tensors[name][rows] = datum.inputs.get(name, 1.0)
    return types.Datum(model_input(tokens), tensors)


def _require_images_of_placeholders(data: Sequence[Datum], base: str) -> None:
    """An endpoint would take the placeholders of a lost image for text."""
    if model := _seeing_model(base):
        for number, datum in enumerate(data):
            if model.placeholder in datum.tokens:
                check_datum(datum, f"datum {number}", datum.inputs.keys(), model)


@functools.cache
def _seeing_model(name: str) -> Pretrained | None:
    with suppress(InputError):  # only the endpoint knows the name, so nothing here can have rendered images
        model = inspect_model(name)
        return None if model.why_no_images else model
    return None


def _require_no_temperature(temperature: float) -> None:
    if temperature not in (0, 1):
        raise InputError("Tinker's learner has no temperature, so train with temperature=1")


@contextmanager
def _tinker_errors() -> Iterator[None]:
    """Raise the SDK's failures as `InputError` or `InfrastructureError`."""
    try:
        yield
    except ToolgymError:
        raise
    except Exception as error:  # the SDK raises its own, httpx's, ValueError and more
        status = getattr(error, "status_code", None)
        is_bad_input = (
            status in (400, 401, 403, 413)
            or getattr(error, "category", None) == types.RequestErrorCategory.User
        )
        raise (InputError if is_bad_input else InfrastructureError)(
            f"Tinker: {describe(error, 500)}"
        ) from error
