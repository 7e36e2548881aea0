"""A model of the local backend."""

import asyncio
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TypeVar

import torch

from toolgym.errors import InputError
from toolgym_agent import Sample, SamplingParams
from toolgym_agent.sampling import check_temperature
from toolgym_trainer.backend import AdamParams, Datum, LossOutput
from toolgym_trainer.local.engine import Engine
from toolgym_trainer.local.network import Network
from toolgym_trainer.local.optimizer import Optimizer
from toolgym_trainer.local.request import Request
from toolgym_trainer.local.scoring import Piece, check_datum, check_tokens
from toolgym_trainer.local.weights import Weights
from toolgym_trainer.losses import bind_loss
from toolgym_trainer.pretrained import Pretrained, loading

T = TypeVar("T")
Scorer = Callable[[Network, Sequence[Datum], float], Iterator[Piece]]

FORMAT = 1
_STATE_FILE = "toolgym.json"
_OPTIMIZER_FILE = "optimizer.safetensors"


class LocalModel:
    """All its work runs on the backend's one thread, so an update lands between two of the engine's steps."""

    def __init__(
        self,
        pretrained: Pretrained,
        network: Network,
        weights: Weights,
        engine: Engine,
        scorer: Scorer,
        thread: Executor,
    ) -> None:
        self.version = 0
        self.weights = weights
        self.engine = engine
        self._pretrained = pretrained
        self._network = network
        self._scorer = scorer
        self._thread = thread
        self._optimizer = Optimizer(weights.parameters)
        self._stepping = False

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        context = self._pretrained.context_length
        check_tokens(prompt, "the prompt", self._network.vocabulary_size, context)
        if len(prompt) + params.max_tokens > context:
            raise InputError(
                f"{len(prompt)} prompt tokens and {params.max_tokens} more exceed the context of {context}"
            )
        request = Request(prompt, params, lambda tokens: str(self._pretrained.tokenizer.decode(tokens)))
        self.engine.waiting.append(request)
        self._thread.submit(self._wake_engine)
        return await asyncio.wrap_future(request.future)

    async def forward(self, data: Sequence[Datum], *, temperature: float = 1.0) -> list[list[float]]:
        self._check(data, (), temperature)
        logprobs: list[list[float]] = [[] for _ in data]

        @torch.no_grad()
        def work() -> None:
            for piece in self._scorer(self._network, data, temperature):
                for number, values in piece.items():
                    logprobs[number] = values.tolist()

        await self._run(work)
        return logprobs

    async def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str,
        settings: Mapping[str, float] | None = None,
        *,
        temperature: float = 1.0,
    ) -> LossOutput:
        loss_of, inputs = bind_loss(loss, settings or {})
        self._check(data, inputs, temperature)
        logprobs: list[list[float]] = [[] for _ in data]

        def backward(piece: Piece) -> float:
            losses = []
            for number, values in piece.items():
                logprobs[number] = values.tolist()
                losses.append(
                    loss_of(values, *(values.new_tensor(data[number].inputs[name]) for name in inputs))
                )
            total = torch.stack(losses).sum()
            total.backward()
            return total.item()

        def work() -> float:
            if not self.engine.busy:
                self.engine.drop_cache()  # the coming update would drop it anyway, and this needs the memory
            return sum(map(backward, self._scorer(self._network, data, temperature)), 0.0)

        return LossOutput(await self._run(work), logprobs)

    async def optim_step(self, adam: AdamParams) -> float:
        def work() -> float:
            norm = self._optimizer.step(adam)
            self.version += 1
            self.engine.drop_cache()
            return norm

        return await self._run(work)

    async def save(self, folder: str | Path, *, optimizer: bool = True) -> None:
        folder = Path(folder)

        def work() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            self.weights.save(folder)
            self._pretrained.tokenizer.save_pretrained(folder)
            if optimizer:
                self._optimizer.save(folder / _OPTIMIZER_FILE)
            (folder / _STATE_FILE).write_text(json.dumps({"format": FORMAT, "version": self.version}))

        await self._run(work)

    async def load(self, folder: str | Path, *, optimizer: bool = True) -> None:
        folder = Path(folder)
        with loading(str(folder)):
            state = json.loads((folder / _STATE_FILE).read_bytes())
        if state.get("format") != FORMAT:
            raise InputError(f"{folder} has format {state.get('format')!r}, and this toolgym reads {FORMAT}")
        if optimizer and not (folder / _OPTIMIZER_FILE).is_file():
            raise InputError(f"{folder} was saved without its optimizer")

        def work() -> None:
            self.weights.load(folder)
            self.version = state["version"]
            self.engine.drop_cache()
            self._optimizer.reset()
            if optimizer:
                with loading(str(folder)):
                    self._optimizer.load(folder / _OPTIMIZER_FILE)

        await self._run(work)

    def _check(self, data: Sequence[Datum], inputs: Collection[str], temperature: float) -> None:
        """Before any work, so that a bad datum leaves no part of a gradient behind."""
        check_temperature(temperature)
        for number, datum in enumerate(data):
            check_datum(
                datum,
                f"datum {number}",
                inputs,
                self._network.vocabulary_size,
                self._pretrained.context_length,
            )

    async def _run(self, work: Callable[[], T]) -> T:
        def with_own_weights() -> T:
            self.weights.activate()
            return work()

        return await asyncio.wrap_future(self._thread.submit(with_own_weights))

    def _wake_engine(self) -> None:
        if not self._stepping:
            self._stepping = True
            self._thread.submit(self._step_engine)

    def _step_engine(self) -> None:
        """One step for each job, so that other work on the thread gets its turn."""
        self.weights.activate()
        self.engine.step(self.version)
        self._stepping = False
        if self.engine.busy:
            self._wake_engine()
