"""The learner's logprobs: over prefix trees, and the plain twin that runs one sequence at a time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from toolgym.errors import InputError
from toolgym_trainer.backend import Datum
from toolgym_trainer.local.network import Network, tempered_logprobs
from toolgym_trainer.local.tree import Run, Slots, TreeBatch, common_length

# The logprobs of one forward pass, by the datum's place in the caller's list.
Piece = dict[int, Tensor]


def plain_logprobs(network: Network, data: Sequence[Datum], temperature: float) -> Iterator[Piece]:
    for number, datum in enumerate(data):
        if len(datum.positions):
            logits = network.plain_logits(_read(datum))[[position - 1 for position in datum.positions]]
            yield {number: tempered_logprobs(logits, temperature)[range(len(logits)), _targets(datum)]}


def tree_logprobs(
    network: Network, data: Sequence[Datum], temperature: float, max_tokens: int
) -> Iterator[Piece]:
    """Compute what sequences share once, in trees of at most `max_tokens` or of one longer sequence."""
    for tree in _trees(data, max_tokens):
        numbers = list(tree.paths)
        scored = [tree.paths[number][np.asarray(data[number].positions) - 1] for number in numbers]
        rows, places = np.unique(np.concatenate(scored), return_inverse=True)
        logits = network.tree_logits(TreeBatch(tree.runs, network.device), torch.from_numpy(rows))
        targets = [target for number in numbers for target in _targets(data[number])]
        logprobs = tempered_logprobs(logits, temperature)[places.tolist(), targets]
        del logits  # the largest tensor of the pass, and not needed for the backward one
        yield dict(zip(numbers, logprobs.split([len(each) for each in scored]), strict=True))


def check_datum(datum: Datum, name: str, inputs: Collection[str], vocabulary_size: int, context: int) -> None:
    check_tokens(datum.tokens, name, vocabulary_size, context)
    last = len(datum.tokens) - (datum.targets is None)
    if not all(1 <= position <= last for position in datum.positions):
        raise InputError(f"{name}: positions must lie between 1 and {last}")
    if datum.targets is not None and not all(0 <= target < vocabulary_size for target in datum.targets):
        raise InputError(f"{name}: a target is outside the vocabulary of {vocabulary_size}")
    if len(_targets(datum)) != len(datum.positions):
        raise InputError(f"{name}: there must be one target for each position")
    for key in inputs:
        values = datum.inputs.get(key)
        if values is None or len(values) != len(datum.positions) or not np.isfinite(values).all():
            raise InputError(
                f"{name}: the loss needs inputs[{key!r}], with a finite number for each position"
            )


def check_tokens(tokens: Sequence[int], name: str, vocabulary_size: int, context: int) -> None:
    if not 0 < len(tokens) <= context:
        raise InputError(f"{name} has {len(tokens)} tokens, and the model takes 1 to {context}")
    if min(tokens) < 0 or max(tokens) >= vocabulary_size:
        raise InputError(f"{name} has a token outside the vocabulary of {vocabulary_size}")


@dataclass
class _Tree:
    runs: list[Run]
    paths: dict[int, Slots]
    size: int = 0


def _trees(data: Sequence[Datum], max_tokens: int) -> Iterator[_Tree]:
    """In sorted order, a sequence shares the most with the one just before it."""
    sequences = sorted((_read(datum), number) for number, datum in enumerate(data) if len(datum.positions))
    tree = _Tree([], {})
    previous = path = np.empty(0, np.int64)
    for tokens, number in sequences:
        current = np.asarray(tokens)
        shared = common_length(previous, current)
        if tree.size and shared < len(tokens) and tree.size + len(tokens) - shared > max_tokens:
            yield tree
            tree, shared = _Tree([], {}), 0
        new = tokens[shared:]
        path = np.concatenate([path[:shared], np.arange(tree.size, tree.size + len(new))])
        if new:
            tree.runs.append(Run(new, path))
        tree.paths[number] = path
        tree.size += len(new)
        previous = current
    if tree.size:
        yield tree


def _read(datum: Datum) -> list[int]:
    """Tokens from the last scored position on cannot change any score."""
    return list(datum.tokens[: max(datum.positions)])


def _targets(datum: Datum) -> list[int]:
    return (
        [datum.tokens[position] for position in datum.positions]
        if datum.targets is None
        else [*datum.targets]
    )
