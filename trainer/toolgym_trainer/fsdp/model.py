"""A model of the FSDP backend."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from typing import Any

from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.backend import Datum
from toolgym_trainer.fsdp.ranks import Ranks
from toolgym_trainer.local.model import LocalModel
from toolgym_trainer.local.passes import PassOutput
from toolgym_trainer.local.scoring import Objective
from toolgym_trainer.local.trainable import Layout, TrainableModel
from toolgym_trainer.pretrained import Pretrained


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
    ) -> list[list[PassOutput]]:
        """A call for each round, so that the deadline is for one pass however large the batch is."""
        return [
            await asyncio.wrap_future(
                self._thread.submit(
                    self._ranks.call_each, [("run_pass", (self._number, data, objective)) for data in passes]
                )
            )
            for passes in rounds
        ]
