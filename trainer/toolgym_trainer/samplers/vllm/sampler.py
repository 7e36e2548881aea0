"""The vLLM sampler: it keeps a fleet of replicas on the weights of the model that is being trained."""

import asyncio
import functools
import logging
import shutil
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

import numpy as np

from toolgym.chat.images import image_part
from toolgym.concurrency import all_of
from toolgym.errors import InfrastructureError, InputError
from toolgym_agent import Renderer, Sample, SamplingParams
from toolgym_agent.image_tokens import NoVisionError, has_images
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.config.sections import SamplerSettings
from toolgym_trainer.hardware.memory import model_size
from toolgym_trainer.interface import Datum, LoraParams, Model, lora_of
from toolgym_trainer.modeling.adapter_files import unfuse_for_vllm
from toolgym_trainer.modeling.pretrained import Pretrained, adapter_base, inspect_model
from toolgym_trainer.modeling.scoring import check_prompt
from toolgym_trainer.run.folder import model_location
from toolgym_trainer.samplers.base import TrainingSampler
from toolgym_trainer.samplers.vllm import checks
from toolgym_trainer.samplers.vllm.fleet import Fleet, Generate
from toolgym_trainer.samplers.vllm.images import image_flags
from toolgym_trainer.samplers.vllm.replica import Replica
from toolgym_trainer.samplers.vllm.server import GpuShare, Server, mixture_flags, reaches_output
from toolgym_trainer.samplers.vllm.sizing import share_gpus
from toolgym_trainer.samplers.vllm.transfer import Route

logger = logging.getLogger(__name__)

_TEXT = (
    "The ferry leaves at a quarter past nine, and takes forty minutes to reach the island. "
    "If 12 + 30 = 42, then the answer is 42."
)
_TRIAL_TEMPERATURE = 0.5
_TRIAL_TOKENS = 16
_STRIDE = 3
_UNMOVED = 1e-7
_MOVED = 1e-3


class Probe:
    def __init__(self, learner: Model, pretrained: Pretrained, tolerance: float) -> None:
        self._learner = learner
        self._tokens = pretrained.tokenizer.encode(_TEXT)[:48]
        self._tolerance = tolerance
        self._last_moved: dict[tuple[Replica, int], tuple[list[float], list[float]]] = {}

    async def expected(self) -> list[float]:
        return (await self._learner.forward([Datum(self._tokens, range(1, len(self._tokens)))]))[0]

    async def check_weights(
        self, replica: Replica, expected: list[float], adapter: str | None = None
    ) -> None:
        """One small update hides within the tolerance, but it cannot leave every logprob as it was."""
        found = await self._ask(replica, adapter)
        before = self._last_moved.get(key := (replica, replica.life))
        failed = f"the weights did not reach vLLM at {replica.url}"
        if not (gap := _gap(found, expected)) <= self._tolerance:
            raise InfrastructureError(
                f"{failed}: its logprobs are {gap:.3g} from the learner's, "
                f"and sampler.tolerance is {self._tolerance:g}"
                + ("" if before else "; it may serve another model")
            )
        if before is None or _gap(found, before[0]) > _UNMOVED:
            self._last_moved[key] = found, expected
        elif _gap(expected, before[1]) > _MOVED:
            raise InfrastructureError(f"{failed}: the learner's logprobs have changed, and its have not")

    async def check_temperature(self, replica: Replica) -> None:
        prompt = self._tokens[:4]
        params = SamplingParams(max_tokens=8, temperature=_TRIAL_TEMPERATURE)
        tokens, found, *_ = await replica.generate(prompt, params)
        data = [Datum(prompt + tokens, range(len(prompt), len(prompt) + len(tokens)))]
        (tempered,) = await self._learner.forward(data, temperature=_TRIAL_TEMPERATURE)
        (raw,) = await self._learner.forward(data)
        if _gap(found, raw) < _gap(found, tempered) / 2:
            raise InputError(
                f"vLLM at {replica.url} reports logprobs from before the temperature: "
                "start it with --logprobs-mode processed_logprobs"
            )

    async def check_image(self, replica: Replica, renderer: Renderer) -> None:
        """Only the tokens of a reply are compared, since they depend on the image the most."""
        colours = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
        content = [image_part(colours.repeat(32, 0).repeat(32, 1)), {"type": "text", "text": "Describe it."}]
        prompt = renderer.prompt([{"role": "user", "content": content}], [])
        if len(prompt) + _TRIAL_TOKENS > replica.context_length:
            logger.warning("An image takes too many of vLLM's %d tokens to be tried.", replica.context_length)
            return
        tokens, found, *_ = await replica.generate(prompt, SamplingParams(max_tokens=_TRIAL_TOKENS))
        datum = Datum(prompt + tokens, range(len(prompt), len(prompt) + len(tokens)))
        if not (gap := _gap(found, (await self._learner.forward([datum]))[0])) <= self._tolerance:
            raise InfrastructureError(
                f"vLLM at {replica.url} does not see an image as the learner does: its logprobs are "
                f"{gap:.3g} from the learner's, and sampler.tolerance is {self._tolerance:g}; "
                "its --mm-processor-kwargs may differ from image_kwargs"
            )

    async def _ask(self, replica: Replica, adapter: str | None) -> list[float]:
        return await replica.score(self._tokens, adapter)


class GreedyProbe(Probe):
    """It compares the likeliest tokens, since vLLM scores no prompts once adapters reach the output."""

    async def expected(self) -> list[float]:
        best = await self._learner.alternatives(Datum(self._tokens, range(1, len(self._tokens), _STRIDE)), 1)
        return [float(logprob) for (logprob,) in best.logprobs]

    async def _ask(self, replica: Replica, adapter: str | None) -> list[float]:
        greedy, ends = SamplingParams(max_tokens=1, temperature=0), range(1, len(self._tokens), _STRIDE)
        answers = await all_of(replica.generate(self._tokens[:end], greedy, adapter) for end in ends)
        return [logprob for answer in answers for logprob in answer.logprobs]


def _gap(first: Sequence[float], second: Sequence[float]) -> float:
    return float(np.abs(np.subtract(first, second)).mean())


def make_replicas(
    settings: SamplerSettings,
    model: str,
    lora: LoraParams | None,
    logs: Path,
    shares: Sequence[GpuShare] = (),
    model_flags: Mapping[str, Any] | None = None,
) -> list[Replica]:
    """`shares` has one entry for each launched server, or none on a machine with no GPU."""
    if settings.urls:
        return [Replica(settings, url) for url in settings.urls]
    while base := adapter_base(model):  # the merged weights follow, as any later ones do
        model = base
    servers = (
        Server(settings, number, model, lora, logs / f"vllm-{number}.log", share, model_flags or {})
        for number, share in enumerate(shares or [None] * settings.replicas)
    )
    return [Replica(settings, server=server) for server in servers]


class VllmSampler(TrainingSampler):
    """`largest` is the largest adapter that the servers must take. By default it is the recipe's."""

    def __init__(self, recipe: Recipe, context_length: int, largest: LoraParams | None = None) -> None:
        self._settings, self._location = recipe.sampler, model_location(recipe.model)
        self._lora = largest or lora_of(recipe)
        self._pretrained = inspect_model(self._location)
        checks.check_settings(self._settings, self._location, self._pretrained, self._lora)
        super().__init__(recipe, min(context_length, checks.stated_context(self._settings) or context_length))
        self._shares: list[GpuShare] = []
        self._changing = asyncio.Lock()  # held while the learner's weights differ from the replicas'
        self._gpu_turn = asyncio.Lock()  # an update and a server's start would not fit side by side
        self._cleanup = AsyncExitStack()
        self._saves = 0
        self._is_mixture = model_size(recipe.model).is_mixture
        self._replays = self._is_mixture and recipe.algorithm.replay_routing

    def prepare(self, episode_tokens: int, spare: float = 1.0) -> None:
        checks.check_this_machine(self._settings)
        checks.check_transfer(self._settings, self.recipe.backend)
        if self._expects_images:
            checks.check_images(self._settings)
            self._renderer.require_images()
        self._shares = share_gpus(self.recipe, episode_tokens, spare)

    async def start(self, model: Model, folder: Path) -> None:
        self.model: Any = model  # our own backends' models can also send weights and release memory
        self.scratch = (folder / "scratch").absolute()
        self._cleanup.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        flags = mixture_flags(self._settings, self._lora, self._replays) if self._is_mixture else {}
        if self.recipe.backend.kwargs.get("float32_logits"):
            flags["hf-overrides"] = {"head_dtype": "float32"}
        if self._expects_images:
            flags |= image_flags(self.recipe.image_kwargs)
        logs = folder / "logs"
        replicas = make_replicas(self._settings, self._location, self._lora, logs, self._shares, flags)
        self.fleet = Fleet(replicas, self._revive, self._pretrained.decode)
        self._cleanup.push_async_callback(self.fleet.close)
        self._shares_a_gpu = any(replica.sleeps for replica in replicas)
        self._probe = self.probe_of(model)
        await self._make_room()
        await self.fleet.start()
        if self._lora:
            await all_of(replica.require_base_weights() for replica in replicas)
        expected = await self._export()
        await all_of(self._admit(replica, expected) for replica in replicas)
        self.description = self.fleet.description
        self.context_length = min(self._pretrained.context_length, self.fleet.context_length)

    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, generate: Generate | None = None
    ) -> Sample:
        check_prompt(prompt, params.max_tokens, self._pretrained, self.context_length)
        if has_images(prompt):
            self._allow_images()
        sample = await self.fleet.sample(prompt, params, generate)
        if self._replays and sample.routing is None:
            self._replays = False
            logger.warning(
                "vLLM returned no routing, so the learner chooses its own experts. Start vLLM with "
                "--enable-return-routed-experts and its prefix cache, or set algorithm.replay_routing=false."
            )
        return sample

    @asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """It ends once a probe shows that every replica has the new weights."""
        async with self._learner_alone() if self._shares_a_gpu else nullcontext(), self._changing:
            version = self.model.version
            yield
            if self.model.version != version:
                expected = await self._export()
                async with self.fleet.held():
                    await self._wake()
                    await self.fleet.on_each(lambda replica: self._deliver(replica, expected))

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def save(self, model: Model, folder: Path) -> None:
        """Write `model`'s weights as the servers read them."""
        await model.save(folder, optimizer=False)
        if self._lora and self._is_mixture:
            await asyncio.to_thread(unfuse_for_vllm, folder)

    def probe_of(self, model: Model) -> Probe:
        kind = GreedyProbe if self._lora and reaches_output(self._lora) else Probe
        return kind(model, self._pretrained, self._settings.tolerance)

    @property
    def _expects_images(self) -> bool:
        is_asked_for = not self._settings.flags.get("language-model-only", True)
        return self.takes_images or (is_asked_for and not self._pretrained.why_no_images)

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return self._pretrained.renderer(self.recipe.template_kwargs, self.recipe.image_kwargs)

    def _allow_images(self) -> None:
        """Somebody else's server may take an image that the run did not expect."""
        if not self._expects_images and not self._settings.urls:
            raise NoVisionError(
                "a prompt has an image, and vLLM was launched for text alone: "
                "set sampler.args.language_model_only=false"
            )
        marker = self._pretrained.tokenizer.convert_tokens_to_ids(self._renderer.require_images().marker)
        for replica in self.fleet.replicas:
            replica.image_marker = cast(int, marker)

    @asynccontextmanager
    async def _learner_alone(self) -> AsyncIterator[None]:
        """Servers that share the learner's GPUs sleep, and samples wait."""
        async with self._gpu_turn, self.fleet.held():
            await self.fleet.on_each(lambda replica: replica.sleep() if replica.sleeps else asyncio.sleep(0))
            yield
            await self._wake()

    async def _wake(self) -> None:
        await self._make_room()
        await self.fleet.on_each(Replica.wake)

    async def _make_room(self) -> None:
        if self._shares_a_gpu:
            await self.model.release_memory()

    async def _revive(self, replica: Replica) -> None:
        async with self._gpu_turn if replica.sleeps else nullcontext():
            await replica.start()
            if self._lora:
                await replica.require_base_weights()
            async with self._changing:
                await self._admit(replica, await self._probe.expected())

    async def _admit(self, replica: Replica, expected: list[float]) -> None:
        await self._deliver(replica, expected)
        await self._probe.check_temperature(replica)
        if self._expects_images:
            self._allow_images()
            await self._probe.check_image(replica, self._renderer)
        self.fleet.admit(replica)

    async def _export(self) -> list[float]:
        """The slow part of a sync, during which sampling goes on. Return what the probe should give."""
        if self._settings.sync == "files":
            self._saves += 1
            await self.save(self.model, self._weights(self._saves))
            in_use = {self._weights(self._saves), self._weights(self._saves - 1)}
            for older in {*self.scratch.glob("weights-*")} - in_use:
                shutil.rmtree(older, ignore_errors=True)
        return await self._probe.expected()

    async def _deliver(self, replica: Replica, expected: list[float]) -> None:
        await replica.pause()
        if (sync := self._settings.sync) == "files":
            await (replica.load_adapter if self._lora else replica.load_weights)(self._weights(self._saves))
        else:
            workers = await replica.count_workers()
            route = Route(sync, replica.url, workers, replica.life, self._settings.timeout)
            await self.model.send_weights(route)
        await replica.resume(self.model.version, full_weights=not self._lora)
        await self._probe.check_weights(replica, expected)

    def _weights(self, save: int) -> Path:
        return self.scratch / f"weights-{save}"
