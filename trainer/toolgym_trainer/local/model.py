"""A model of the local backend."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

from torch import Tensor

from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.backend import Datum
from toolgym_trainer.local.engine import Engine
from toolgym_trainer.local.learner import Learner
from toolgym_trainer.local.passes import PassOutput
from toolgym_trainer.local.request import Request, Source
from toolgym_trainer.local.scoring import Objective, check_prompt
from toolgym_trainer.local.trainable import Layout, TrainableModel
from toolgym_trainer.pretrained import Pretrained

T = TypeVar("T")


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
        check_prompt(
            prompt, params.max_tokens, self._pretrained.vocabulary_size, self._pretrained.context_length
        )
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
    ) -> list[list[PassOutput]]:
        def work() -> list[list[PassOutput]]:
            if objective.loss and not self.engine.busy:
                self.engine.drop_cache()  # the coming update would drop it anyway, and this needs the memory
            outputs, seconds = [], 0.0
            for (data,) in rounds:
                self._sample_for(seconds)
                started = time.monotonic()
                outputs.append([self._learner.run_pass(data, objective)])
                seconds = time.monotonic() - started
            return outputs

        return await self._run(work)

    def _sample_for(self, seconds: float) -> None:
        """Between two passes the engine may take as long as a pass did, so that episodes go on."""
        until = time.monotonic() + seconds
        while self.engine.busy and time.monotonic() < until:
            self.engine.step()

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))
