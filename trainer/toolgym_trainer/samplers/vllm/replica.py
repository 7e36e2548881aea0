"""One vLLM server, over HTTP."""

import asyncio
import base64
import contextlib
import functools
import io
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np

from toolgym.errors import InfrastructureError, InputError, describe
from toolgym_agent import SamplingParams
from toolgym_agent.image_tokens import NoVisionError, PromptImage, has_images, images_in
from toolgym_agent.sampling import Routing
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.modeling.adapter_files import has_fused_experts
from toolgym_trainer.samplers.vllm.images import Uploads, flag_against_cache, flags_in, places_of
from toolgym_trainer.samplers.vllm.server import Server

TESTED_SERIES = "0.35."

_FULL_WEIGHTS = "toolgym-weights-"
_GENERATE = "/inference/v1/generate"
_UPLOAD_TRIES = 3  # vLLM keeps an image in two processes, and each may have dropped it
_POLL_SECONDS = 0.5
_HEALTH_SECONDS = 10


class Generated(NamedTuple):
    """`ending` is "stop", "length", or "abort" for new weights."""

    tokens: list[int]
    logprobs: list[float]
    ending: str
    routing: Routing | None = None


class ReplicaDownError(InfrastructureError):
    """It does not answer, or is no longer the server that was given the weights."""


class Replica:
    """Give it a `url` to attach to, or a `server` to launch.

    Attributes:
        image_marker: The token that vLLM writes out as an image. Prompts with images need it.
    """

    def __init__(self, settings: SamplerSettings, url: str = "", server: Server | None = None) -> None:
        self.url = url
        self.life = 0
        self.version = 0
        self.context_length = 0
        self.in_flight = 0
        self.sleeps = bool(server and server.sleeps)
        self.image_marker: int | None = None
        self._uploads = Uploads()
        self._keeps_images = bool(server)  # the flags of our own are checked before it is launched
        self._asleep = False
        self._settings = settings
        self._server = server
        self._base_name = ""
        self._adapter: str | None = None
        self._adapters: set[str] = set()
        self._label = ""
        self._paused = False
        self._idle = asyncio.Event()
        self._idle.set()
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            # A kept connection that the server has just closed would look like the server's death.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def start(self) -> str:
        """Launch it if it is ours, wait until it answers, and return its release."""
        self.life, self._adapter, self._adapters = self.life + 1, None, set()
        self._asleep = False
        self._uploads.clear()
        if self._server:
            self.url = self._server.launch()
        await self._wait_for_health()
        base, *_ = (await self._request("GET", "/v1/models"))["data"]
        self._base_name, self.context_length = base["id"], base["max_model_len"]
        return str((await self._request("GET", "/version"))["version"])

    async def close(self) -> None:
        """Leave somebody else's server running, and without our adapter."""
        if self._server:
            self._server.end()
        elif self._base_name:
            with contextlib.suppress(InfrastructureError, InputError, TimeoutError):
                async with asyncio.timeout(_HEALTH_SECONDS):
                    await self._request("POST", "/resume")
                    for name in list(self._adapters):
                        await self.remove_adapter(name)
        await self._client.aclose()

    async def generate(
        self, prompt: Sequence[int], params: SamplingParams, adapter: str | None = None
    ) -> Generated:
        self.in_flight += 1
        self._idle.clear()
        try:
            complete = self._complete_with_images if has_images(prompt) else self._complete
            choice = await complete(prompt, params, adapter)
        except _BusyError:
            if not self._paused:
                raise
            return Generated([], [], "abort")
        finally:
            self.in_flight -= 1
            if not self.in_flight:
                self._idle.set()
        if choice["finish_reason"] == "error":
            raise ReplicaDownError(f"vLLM at {self.url} failed in the middle of a reply")
        if not (tokens := choice["token_ids"]):
            return Generated([], [], choice["finish_reason"])
        routing = None
        if encoded := choice.get("routed_experts"):
            routing = np.load(io.BytesIO(base64.b64decode(encoded)))[: len(prompt) + len(tokens) - 1]
        return Generated(tokens, choice["logprobs"]["token_logprobs"], choice["finish_reason"], routing)

    async def score(self, tokens: Sequence[int], adapter: str | None = None) -> list[float]:
        """The plain logprob of every token but the first."""
        choice = await self._complete(tokens, SamplingParams(max_tokens=1), adapter, prompt_logprobs=0)
        pairs = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in pairs]

    async def pause(self) -> None:
        """Cut running requests short. Their callers go on from the tokens so far, with the new weights."""
        self._paused = True
        await self._request("POST", "/pause", params={"mode": "abort"})
        await self._idle.wait()
        self._uploads.clear()  # a pause empties vLLM's caches

    async def sleep(self) -> None:
        """Give the GPU back: the weights wait in the CPU's memory, and the cache is dropped."""
        await self.pause()
        await self._request("POST", "/sleep", params={"level": 1})
        self._asleep = True

    async def wake(self) -> None:
        if self._asleep:
            await self._request("POST", "/wake_up")
            await self._request("POST", "/resume")
            self._asleep = self._paused = False

    async def resume(self, version: int, *, full_weights: bool) -> None:
        """The label is new each time. As the cache's salt, it keeps out all that older weights computed."""
        self.version, self._label = version, f"{_FULL_WEIGHTS * full_weights}{version}-{secrets.token_hex(8)}"
        await self._request("POST", "/update_weight_version", json={"new_version": self._label})
        await self._request("POST", "/resume")
        self._paused = False

    async def require_base_weights(self) -> None:
        if str((await self._request("GET", "/weight_info"))["weight_version"]).startswith(_FULL_WEIGHTS):
            raise InputError(f"vLLM at {self.url} holds an earlier run's weights, not the base's: restart it")

    async def load_weights(self, folder: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self._request("POST", "/collective_rpc", json=call)

    async def load_adapter(self, folder: Path) -> None:
        """Under a new name, since vLLM keeps what it computed for one that is replaced."""
        if self._adapter:
            await self.remove_adapter(self._adapter)
        self._adapter = await self.add_adapter(folder)

    async def add_adapter(self, folder: Path) -> str:
        name = f"toolgym-{secrets.token_hex(8)}"
        adapter = {
            "lora_name": name,
            "lora_path": str(folder),
            "is_3d_lora_weight": has_fused_experts(folder),
        }
        await self._request("POST", "/v1/load_lora_adapter", json=adapter)
        self._adapters.add(name)
        return name

    async def remove_adapter(self, name: str) -> None:
        if name in self._adapters:
            self._adapters.remove(name)
            await self._request("POST", "/v1/unload_lora_adapter", json={"lora_name": name})

    async def count_workers(self) -> int:
        return int((await self._request("GET", "/get_world_size"))["world_size"])

    async def _complete(
        self, prompt: Sequence[int], params: SamplingParams, adapter: str | None, **extra: Any
    ) -> Any:
        body = {"prompt": list(prompt), **_sampling(params), "return_weight_versions": True, **extra}
        (choice,) = (await self._ask("/v1/completions", body, adapter))["choices"]
        return choice

    async def _complete_with_images(
        self, prompt: Sequence[int], params: SamplingParams, adapter: str | None
    ) -> Any:
        """Return a choice in the form that `_complete` gives."""
        for tries_left in reversed(range(_UPLOAD_TRIES)):
            try:
                reply = await self._ask_with_images(prompt, params, adapter)
                break
            except _FailedError:  # vLLM reports a dropped image as any other failure
                self._uploads.forget(images_in(prompt))
                if not tries_left:
                    raise
        (choice,) = reply["choices"]
        if choice["token_ids"] and reply["prompt_token_ids"] != list(prompt):
            raise InfrastructureError(f"vLLM at {self.url} read other tokens than those of the prompt")
        entries = (choice["logprobs"] or {}).get("content") or ()
        return choice | {"logprobs": {"token_logprobs": [entry["logprob"] for entry in entries]}}

    async def _ask_with_images(
        self, prompt: Sequence[int], params: SamplingParams, adapter: str | None
    ) -> Any:
        hashes = [
            await self._uploads.hash_of(image, functools.partial(self._upload, image, adapter))
            for image in images_in(prompt)
        ]
        features = {"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": places_of(prompt)}}
        body = {"token_ids": list(prompt), "features": features, "sampling_params": _sampling(params)}
        return await self._ask(_GENERATE, body, adapter)

    async def _upload(self, image: PromptImage, adapter: str | None, url: str) -> Any:
        """vLLM keeps an image's features under its name. With the label in it, none outlasts its tower."""
        await self._require_image_cache()
        part = {"type": "image_url", "url": url, "uuid": f"{self._label}-{image.key:x}"}
        body = {"token_ids": [self.image_marker], "content_parts": [part]}
        try:
            return await self._ask(_GENERATE, body | {"sampling_params": {"max_tokens": 1}}, adapter)
        except InputError as error:
            if "At most 0 image" not in str(error):
                raise
            raise NoVisionError(
                f"vLLM at {self.url} takes no images: start it without --language-model-only, and with no "
                "limit of 0 images in --limit-mm-per-prompt"
            ) from None

    async def _require_image_cache(self) -> None:
        if not self._keeps_images:
            info = await self._request("GET", "/server_info", params={"config_format": "json"})
            if flag := flag_against_cache(flags_in(info["vllm_config"])):
                raise NoVisionError(f"vLLM at {self.url} cannot take images: start it without --{flag}")
            self._keeps_images = True

    async def _ask(self, path: str, body: dict[str, Any], adapter: str | None) -> Any:
        label, model = self._label, adapter or self._adapter or self._base_name
        body = {"model": model, "cache_salt": label, "return_token_ids": True, **body}
        reply = await self._request("POST", path, json=body)
        if any(span["version"] != label for span in reply["choices"][0].get("weight_versions") or ()):
            raise ReplicaDownError(f"vLLM at {self.url} sampled with weights that are not this run's")
        return reply

    async def _wait_for_health(self) -> None:
        seconds, cause = self._settings.start_timeout, "it did not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if self._server and (ending := self._server.how_it_ended()):
                        raise ReplicaDownError(f"vLLM did not start: {ending}")
                    try:
                        response = await self._client.get(f"{self.url}/health", timeout=_HEALTH_SECONDS)
                        response.raise_for_status()
                        return
                    except httpx.HTTPError as error:
                        cause = describe(error, 100)
                    await asyncio.sleep(_POLL_SECONDS)
        raise ReplicaDownError(f"vLLM at {self.url} was not ready within {seconds:g} s: {cause}")

    async def _request(self, method: str, path: str, **arguments: Any) -> Any:
        url = self.url
        try:
            response = await self._client.request(method, url + path, **arguments)
        except httpx.TimeoutException:
            raise ReplicaDownError(
                f"vLLM at {url} did not answer within {self._settings.timeout:g} s"
            ) from None
        except httpx.HTTPError as error:
            ending = await asyncio.to_thread(self._server.how_it_ended, 1) if self._server else None
            raise ReplicaDownError(f"vLLM at {url} was lost: {ending or describe(error)}") from error
        if response.is_success:
            return response.json() if "json" in response.headers.get("content-type", "") else None
        raise _refusal(url, path, response)


def _sampling(params: SamplingParams) -> dict[str, Any]:
    """It has every setting that a model's own generation defaults could otherwise fill."""
    return {
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_k": params.top_k or 0,
        "seed": params.seed % 2**63,
        "stop": list(params.stop_strings),
        "stop_token_ids": sorted(params.stop_tokens),
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,
        "skip_special_tokens": False,
        "logprobs": 0,
    }


class _BusyError(ReplicaDownError):
    """It is paused."""


class _FailedError(ReplicaDownError):
    """It answered a prompt with images with status 500."""


def _refusal(url: str, path: str, response: httpx.Response) -> Exception:
    status = response.status_code
    message = f"vLLM at {url} answered {path} with {status}: {' '.join(response.text.split())[:300]}"
    if status == httpx.codes.UNAUTHORIZED:
        return InputError(f"vLLM at {url} wants a key: set VLLM_API_KEY")
    if path == _GENERATE and status == httpx.codes.INTERNAL_SERVER_ERROR:
        return _FailedError(message)
    if path in ("/v1/completions", _GENERATE):
        return {400: InputError, 503: _BusyError}.get(status, ReplicaDownError)(message)
    if status == httpx.codes.NOT_FOUND and response.text.replace(" ", "") == '{"detail":"NotFound"}':
        needs = (
            "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            if "lora" in path
            else "VLLM_SERVER_DEV_MODE=1"
        )
        return InputError(f"vLLM at {url} has no route {path}: start it with {needs}")
    return InfrastructureError(message)
