"""Cutting a batch into forward passes, and dealing them out to ranks."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from toolgym_trainer.backend import Alternatives, Datum
from toolgym_trainer.local.scoring import tokens_read
from toolgym_trainer.local.tree import common_length


@dataclass(frozen=True)
class Objective:
    """With no loss, a pass leaves the gradients alone. `alternatives` is a count, and a seed for draws."""

    temperature: float = 1.0
    loss: str | None = None
    settings: Mapping[str, float] = field(default_factory=dict)
    alternatives: tuple[int, int | None] | None = None


@dataclass(frozen=True)
class PassOutput:
    loss: float
    logprobs: list[list[float]]
    values: list[list[float]]
    alternatives: Alternatives | None = None


@dataclass
class Pass:
    """Places in the batch, and the number of distinct tokens that those data hold."""

    numbers: list[int] = field(default_factory=list)
    size: int = 0


def plan_passes(data: Sequence[Datum], max_tokens: int | None, ranks: int = 1) -> list[list[Pass]]:
    """Return rounds of one pass for each rank. A pass may be empty.

    A pass is a prefix tree of at most `max_tokens` or of one longer sequence, or with None any one sequence.
    Ranks wait for each other in every layer, so a round's passes are made as alike in size as can be.
    """
    ordered = sorted(
        (tokens_read(datum), number) for number, datum in enumerate(data) if len(datum.positions)
    )
    if max_tokens is None:
        passes = [Pass([number], len(tokens)) for tokens, number in ordered]
    else:
        # In sorted order, a sequence shares the most with the one just before it.
        arrays = (np.asarray(tokens) for tokens, _ in [([], 0), *ordered])
        shared = [common_length(*pair) for pair in pairwise(arrays)]
        sequences = [
            (number, len(tokens), common) for (tokens, number), common in zip(ordered, shared, strict=True)
        ]
        passes = _cut(sequences, max_tokens)
        if ranks > 1:
            count = math.ceil(len(passes) / ranks) * ranks
            least = bisect.bisect(
                range(max_tokens), False, key=lambda limit: len(_cut(sequences, limit)) <= count
            )
            passes = _cut(sequences, least)
    passes.sort(key=lambda each: -each.size)
    passes += [Pass() for _ in range(-len(passes) % ranks)]
    return [passes[start : start + ranks] for start in range(0, len(passes), ranks)]


def _cut(sequences: list[tuple[int, int, int]], limit: int) -> list[Pass]:
    passes: list[Pass] = []
    for number, length, shared in sequences:
        if passes and (shared == length or passes[-1].size + length - shared <= limit):
            passes[-1].numbers.append(number)
            passes[-1].size += length - shared
        else:
            passes.append(Pass([number], length))
    return passes
