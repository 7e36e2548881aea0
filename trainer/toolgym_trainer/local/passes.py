"""Cutting a batch into forward passes, and dealing them out to ranks."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from toolgym_trainer.backend import Alternatives, Datum
from toolgym_trainer.local.scoring import tokens_read
from toolgym_trainer.local.tree import common_length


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


class _Sequence(NamedTuple):
    number: int
    length: int
    shared: int  # with the one before it


def plan_passes(data: Sequence[Datum], max_tokens: int | None, ranks: int = 1) -> list[list[Pass]]:
    """Return rounds of one pass for each rank. A pass may be empty.

    A pass is a prefix tree of at most `pass_limit` tokens, or with None any one sequence.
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
            _Sequence(number, len(tokens), common)
            for (tokens, number), common in zip(ordered, shared, strict=True)
        ]
        if ranks == 1:
            passes = _cut(sequences, max_tokens, between_groups=True)
        else:
            count = math.ceil(len(_cut(sequences, max_tokens)) / ranks) * ranks
            least = bisect.bisect(
                range(max_tokens), False, key=lambda limit: len(_cut(sequences, limit)) <= count
            )
            passes = _cut(sequences, least)
    passes.sort(key=lambda each: -each.size)
    passes += [Pass() for _ in range(-len(passes) % ranks)]
    return [passes[start : start + ranks] for start in range(0, len(passes), ranks)]


def pass_limit(max_tokens: int, length: int) -> int:
    """A long sequence has room beside it, or its prompt would be computed again for each of its samples."""
    return max(max_tokens, length + max_tokens // 2)


def _cut(sequences: Sequence[_Sequence], limit: int, between_groups: bool = False) -> list[Pass]:
    """What is shared across a cut is computed twice. `between_groups` gives up to half a pass for less."""
    passes, start = [], 0
    while start < len(sequences):
        end = start + len(_filled(sequences, range(start, len(sequences)), limit).numbers)
        if between_groups and end < len(sequences):
            end = min(
                range(end, max((start + end - 1) // 2, start), -1), key=lambda place: sequences[place].shared
            )
        passes.append(_filled(sequences, range(start, end), limit))
        start = end
    return passes


def _filled(sequences: Sequence[_Sequence], places: range, limit: int) -> Pass:
    first = sequences[places[0]]
    own, limit = Pass([first.number], first.length), pass_limit(limit, first.length)
    for place in places[1:]:
        number, length, shared = sequences[place]
        if shared < length and own.size + length - shared > limit:
            break
        own.numbers.append(number)
        own.size += length - shared
    return own
