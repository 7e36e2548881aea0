"""What a model does alike, wherever its learner runs: checking data, cutting it, and its folder's layout."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from toolgym.errors import InputError
from toolgym_agent.sampling import check_temperature
from toolgym_trainer.algorithms.losses import ENTROPY, bind_loss
from toolgym_trainer.interface import AdamParams, Alternatives, Datum, LossOutput
from toolgym_trainer.modeling.adapter_files import CONFIG_FILE
from toolgym_trainer.modeling.micro_batches import MicroBatchOutput, joined, plan_micro_batches
from toolgym_trainer.modeling.pretrained import Pretrained, loading, saving
from toolgym_trainer.modeling.scoring import Objective, check_datum, check_routing
from toolgym_trainer.modeling.support import Support
from toolgym_trainer.run.checkpoints import OPTIMIZER_FILE, STATE_FILE
from toolgym_trainer.samplers.vllm.transfer import Route
from toolgym_trainer.system.files import make_readable

FORMAT = 1


@dataclass(frozen=True)
class Layout:
    micro_batch_tokens: int
    support: Support
    value_head: bool
    bfloat16: bool
    ranks: int = 1


class TrainableModel(ABC):
    def __init__(self, pretrained: Pretrained, layout: Layout) -> None:
        self.version = 0
        self.bfloat16 = layout.bfloat16
        self._pretrained = pretrained
        self._layout = layout

    async def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[list[float]]:
        return (await self._score(data, Objective(temperature))).logprobs

    async def values(self, data: Sequence[Datum]) -> list[list[float]]:
        self._require_value_head()
        return (await self._score(data, Objective())).values

    async def alternatives(
        self, datum: Datum, count: int, *, temperature: float = 1.0, seed: int | None = None
    ) -> Alternatives:
        if not 0 < count <= self._pretrained.vocabulary_size:
            raise InputError(
                f"there can be 1 to {self._pretrained.vocabulary_size} alternatives, not {count}"
            )
        found = (await self._score([datum], Objective(temperature, alternatives=(count, seed)))).alternatives
        return found or Alternatives(np.empty((0, count), np.int64), np.empty((0, count), np.float32))

    async def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str,
        settings: Mapping[str, float] | None = None,
        *,
        temperature: float = 1.0,
    ) -> LossOutput:
        output = await self._score(data, Objective(temperature, loss, dict(settings or {})))
        overruled, replayed = output.overruled
        means = {name: total / count for name, (total, count) in output.metrics.items() if count}
        mismatch = overruled / replayed if replayed else None
        return LossOutput(output.loss, output.logprobs, mismatch, output.entropies, means)

    async def optim_step(self, adam: AdamParams) -> float:
        norm: float = await self._change_weights("step", adam)
        return norm

    async def save(self, folder: str | Path, *, optimizer: bool = True) -> None:
        folder, version = _for_any_rank(folder), self.version
        with saving(folder):
            folder.mkdir(parents=True, exist_ok=True)
        await self._call("save_weights", folder)
        if optimizer:
            await self._call("save_optimizer", folder)
        with saving(folder):
            if not (folder / CONFIG_FILE).exists():  # an adapter has its base's
                self._pretrained.save(folder)
            state = {"format": FORMAT, "version": version, "bfloat16": self.bfloat16}
            (folder / STATE_FILE).write_text(json.dumps(state))
            make_readable(folder)

    async def load(self, folder: str | Path, *, optimizer: bool = True) -> None:
        folder = _for_any_rank(folder)
        state = {"format": FORMAT, "version": 0}
        if (folder / STATE_FILE).exists() or not (folder / CONFIG_FILE).exists():
            with loading(str(folder)):
                state = json.loads((folder / STATE_FILE).read_bytes())
        if state.get("format") != FORMAT:
            raise InputError(f"{folder} has format {state.get('format')!r}, and this toolgym reads {FORMAT}")
        if optimizer and not (folder / OPTIMIZER_FILE).is_file():
            raise InputError(f"{folder} was saved without its optimizer")
        await self._change_weights("load", folder, optimizer, version=state["version"])

    async def send_weights(self, route: Route) -> None:
        """Hand the full weights to a vLLM server, from GPU to GPU."""
        await self._call("send_weights", route)

    async def release_memory(self) -> None:
        """Give the GPU memory that torch keeps for reuse to other processes."""
        await self._call("release_memory")

    @abstractmethod
    async def _call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Learner` on every rank, and return rank 0's result."""

    @abstractmethod
    async def _change_weights(self, method: str, *arguments: Any, version: int | None = None) -> Any:
        """Like `_call`, and then let sampling see the new weights: as `version`, by default the next."""

    @abstractmethod
    async def _run_rounds(
        self, rounds: list[list[list[Datum]]], objective: Objective
    ) -> list[list[MicroBatchOutput]]:
        """Both lists are by round and then by rank."""

    async def _score(self, data: Sequence[Datum], objective: Objective) -> MicroBatchOutput:
        await asyncio.to_thread(self._check, data, objective)  # a large batch would hold up the event loop
        layout = self._layout
        plan = await asyncio.to_thread(
            plan_micro_batches, data, layout.micro_batch_tokens, layout.ranks, layout.support.padded_up_to
        )
        rounds = [[[data[number] for number in micro.numbers] for micro in own] for own in plan]
        outputs = [*chain.from_iterable(await self._run_rounds(rounds, objective))]
        return joined(outputs, [*chain.from_iterable(plan)], len(data))

    def _check(self, data: Sequence[Datum], objective: Objective) -> None:
        """Before any work, so that a bad datum leaves no part of a gradient behind."""
        check_temperature(objective.temperature)
        model = self._pretrained
        inputs = {} if objective.loss is None else bind_loss(objective.loss, objective.settings)[1]
        for number, datum in enumerate(data):
            needed = [
                key
                for key, required in inputs.items()
                if (required and key != ENTROPY) or key in datum.inputs
            ]
            needed += {"entropy_weights"} & datum.inputs.keys()
            if objective.loss is not None and "returns" in datum.inputs:
                self._require_value_head()
                needed += ["returns", "value_weights"]
            check_datum(datum, f"datum {number}", needed, model)
            check_routing(datum.routing, f"datum {number}", self._layout.support.routing)

    def _require_value_head(self) -> None:
        if not self._layout.value_head:
            raise InputError("this model has no value head: open it with value_head=True")


def _for_any_rank(folder: str | Path) -> Path:
    return Path(folder).absolute()
