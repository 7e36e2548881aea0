"""The Tinker server's many adapters, on one `VllmSampler` that serves their base."""

import asyncio
import dataclasses
import shutil
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from toolgym.errors import ToolgymError
from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.config.recipe import Hardware, validate_recipe
from toolgym_trainer.interface import AdamParams, Backend, LoraParams, Model
from toolgym_trainer.samplers.vllm.replica import Generated, Replica
from toolgym_trainer.samplers.vllm.sampler import Probe, VllmSampler

_ADAPTERS_IN_A_BATCH = 8


class VllmAdapters:
    """Stands in for `backend`: the adapters that it opens sample on vLLM.

    `image_kwargs` is None for a model that cannot be shown images.
    """

    def __init__(
        self,
        backend: Backend,
        model: str,
        hardware: Hardware,
        max_rank: int,
        context: int,
        image_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        settings = hardware.model_dump() | {"image_kwargs": dict(image_kwargs or {})}
        settings |= {"model": model, "env": {"id": "any"}, "lora": {"rank": max_rank}}
        settings["algorithm"] = {"replay_routing": False}  # the Tinker API has no place for a routing
        # A client may sample at any time, so no server sleeps.
        args = {"max_loras": _ADAPTERS_IN_A_BATCH, **hardware.sampler.args, "enable_sleep_mode": False}
        settings["sampler"]["args"] = args
        self.sampler = VllmSampler(validate_recipe(settings), context, LoraParams(rank=max_rank, output=True))
        # A client may send an image at any time. Whether somebody else's server takes it shows then.
        is_text_only = hardware.sampler.urls or hardware.sampler.flags.get("language-model-only")
        self.sampler.takes_images = image_kwargs is not None and not is_text_only
        self.sampler.prepare(episode_tokens=0, spare=0.5)  # the other half is for training adapters
        self._backend = backend

    @property
    def description(self) -> str:
        return f"{self._backend.description}; {self.sampler.description}"

    async def start(self, stack: AsyncExitStack, folder: Path) -> Backend:
        stack.push_async_callback(self.sampler.close)
        await self.sampler.start(await self._backend.open(LoraParams(rank=1)), folder)  # equal to the base
        return cast(Backend, self)

    async def open(self, lora: LoraParams) -> Model:
        return cast(Model, _Served(await self._backend.open(lora), self.sampler))


@dataclass(eq=False)
class _Snapshot:
    """One version of an adapter. A replica gets it when a request first needs it there."""

    folder: Path
    version: int
    probe: Probe
    expected: list[float]
    users: int = 1  # the model itself, until it changes
    _names: dict[tuple[Replica, int], str] = field(default_factory=dict)
    _loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def generate(self, replica: Replica, prompt: Sequence[int], params: SamplingParams) -> Generated:
        async with self._loading:
            if (key := (replica, replica.life)) not in self._names:
                name = await replica.add_adapter(self.folder)
                await self.probe.check_weights(replica, self.expected, name)
                self._names[key] = name
        return await replica.generate(prompt, params, self._names[key])

    async def release(self) -> None:
        self.users -= 1
        if not self.users:
            for (replica, _), name in self._names.items():
                with suppress(ToolgymError):  # a replica that is gone has let go of it too
                    await replica.remove_adapter(name)
            shutil.rmtree(self.folder, ignore_errors=True)


class _Served:
    """All but `sample` is the learner's. A running sample ends on the weights that it began with."""

    def __init__(self, learner: Model, sampler: VllmSampler) -> None:
        self._learner = learner
        self._sampler = sampler
        self._snapshot: _Snapshot | None = None
        self._changing = asyncio.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        async with self._changing:
            snapshot = self._snapshot = self._snapshot or await self._publish()
            snapshot.users += 1
        try:
            sample = await self._sampler.sample(prompt, params, snapshot.generate)
        finally:
            await snapshot.release()
        self._sampler.fleet.forgive()
        return dataclasses.replace(sample, versions=[snapshot.version] * len(sample.tokens))

    async def optim_step(self, adam: AdamParams) -> float:
        return float(await self._change(self._learner.optim_step(adam)))

    async def load(self, folder: str | Path, *, optimizer: bool = True) -> None:
        await self._change(self._learner.load(folder, optimizer=optimizer))

    async def close(self) -> None:
        await self._change(self._learner.close())

    async def _change(self, change: Coroutine[Any, Any, Any]) -> Any:
        async with self._changing:
            if older := self._snapshot:
                self._snapshot = None
                await older.release()
            return await change

    async def _publish(self) -> _Snapshot:
        await self._sampler.save(self._learner, folder := self._sampler.scratch / uuid.uuid4().hex)
        probe = self._sampler.probe_of(self._learner)
        return _Snapshot(folder, self._learner.version, probe, await probe.expected())
