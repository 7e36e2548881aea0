"""The learner's logprobs: over prefix trees, or in padded batches. A batch of one is the reference twin."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from toolgym.errors import InputError
from toolgym_agent.image_tokens import (
    ImageToken,
    NoVisionError,
    content_keys,
    has_images,
    require_whole_images,
)
from toolgym_agent.sampling import Routing
from toolgym_trainer.interface import Alternatives, Datum
from toolgym_trainer.modeling.image_layout import ImageLayout
from toolgym_trainer.modeling.logits import ChunkedHead, Indices, target_scores
from toolgym_trainer.modeling.network import Network, tempered_logprobs
from toolgym_trainer.modeling.pretrained import Pretrained
from toolgym_trainer.modeling.routing import RoutingShape
from toolgym_trainer.modeling.tree import Slots, Span, common_length


@dataclass(frozen=True)
class Objective:
    """With no loss, a pass leaves the gradients alone. `alternatives` is a count, and a seed for draws."""

    temperature: float = 1.0
    loss: str | None = None
    settings: Mapping[str, float] = field(default_factory=dict)
    alternatives: tuple[int, int | None] | None = None


@dataclass(frozen=True)
class Scores:
    """For each position of each datum: its target's logprob, the entropy, and its row of the last states."""

    logprobs: Tensor
    entropies: Tensor
    state_rows: list[int]
    alternatives: Alternatives | None = None
    overruled: tuple[int, int] = 0, 0  # see `Routers.overruled`


def padded_logprobs(
    network: Network, head: ChunkedHead | None, data: Sequence[Datum], objective: Objective
) -> Scores:
    sequences = [*map(tokens_read, data)]
    width = max(map(len, sequences))
    scored = [number * width + np.asarray(datum.positions) - 1 for number, datum in enumerate(data)]
    rows, places = np.unique(np.concatenate(scored), return_inverse=True)
    network.routers.replay([(datum.routing, width) for datum in data], network.device)
    run = functools.partial(network.padded_logits, sequences, rows.tolist())
    scores = _score(network, head, run, places, data, objective)
    return replace(scores, overruled=network.routers.overruled(rows[places]))


def tree_logprobs(
    network: Network, head: ChunkedHead | None, data: Sequence[Datum], objective: Objective
) -> Scores:
    """Return the targets' logprobs. A prefix shared with the previous sequence is computed once."""
    spans, paths, routings = _tree(data, network.layout_of)
    scored = [path[np.asarray(datum.positions) - 1] for datum, path in zip(data, paths, strict=True)]
    rows, places = np.unique(np.concatenate(scored), return_inverse=True)
    batch = network.training_batch(spans, network.device)
    network.routers.replay(routings, network.device)
    run = functools.partial(network.tree_logits, batch, torch.from_numpy(rows), spans=spans)
    scores = _score(network, head, run, places, data, objective)
    return replace(scores, overruled=network.routers.overruled(rows[places]))


def _score(
    network: Network,
    head: ChunkedHead | None,
    run: Callable[[], Tensor],
    places: Indices,
    data: Sequence[Datum],
    objective: Objective,
) -> Scores:
    """`run` gives the (rows, vocabulary) logits, and `places` each position's row."""
    targets, temperature = np.concatenate([*map(_targets, data)]), objective.temperature
    found: list[Alternatives] = []

    def from_logits(chunks: Iterable[Tensor]) -> Tensor:
        logprobs, alternatives = _with_alternatives(chunks, targets, objective)
        found.append(alternatives)
        return torch.stack([logprobs, torch.zeros_like(logprobs)], 1)  # nobody reads these entropies

    if objective.alternatives and head:
        with network.ending_in(lambda states: from_logits(head.logits(states[places]))):
            scores = run()
    elif objective.alternatives:
        scores = from_logits([run()[places]])
    elif head and places.max() >= head.chunk_rows:
        with network.ending_in(lambda states: head.target_scores(states, places, targets, temperature)):
            scores = run()
    else:
        scores = target_scores(run(), places, targets, temperature, network.softmax)
    return Scores(scores[:, 0], scores[:, 1], places.tolist(), found[0] if found else None)


def _with_alternatives(
    chunks: Iterable[Tensor], targets: Indices, objective: Objective
) -> tuple[Tensor, Alternatives]:
    """The chunks hold a row of logits for each target."""
    assert objective.alternatives
    count, seed = objective.alternatives
    random, start, parts = None, 0, []
    for logits in chunks:
        distributions = tempered_logprobs(logits, objective.temperature)
        if seed is None:
            tokens = distributions.topk(count).indices
        else:
            random = random or torch.Generator(logits.device).manual_seed(seed % 2**64)
            tokens = distributions.exp().multinomial(count, replacement=True, generator=random)
        own = targets[start : (start := start + len(logits))]
        parts.append((distributions[range(len(own)), own], tokens, distributions.gather(-1, tokens)))
    logprobs, tokens, theirs = map(torch.cat, zip(*parts, strict=True))
    return logprobs, Alternatives(tokens.cpu().numpy(), theirs.cpu().numpy())


def check_prompt(prompt: Sequence[int], max_tokens: int, model: Pretrained, context: int) -> None:
    check_tokens(prompt, "the prompt", model, context)
    if len(prompt) + max_tokens > context:
        raise InputError(f"{len(prompt)} prompt tokens and {max_tokens} more exceed the context of {context}")


def check_datum(datum: Datum, name: str, inputs: Collection[str], model: Pretrained) -> None:
    check_tokens(datum.tokens, name, model, model.context_length)
    _require_images_of_placeholders(datum, name, model)
    vocabulary_size = model.vocabulary_size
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


def check_routing(routing: Routing | None, name: str, shape: RoutingShape | None) -> None:
    if routing is None:
        return
    if shape is None:
        raise InputError(f"{name} has a routing, and this model has no routers that can replay one")
    expected = shape.layers, shape.choices
    if not isinstance(routing, np.ndarray) or routing.dtype.kind not in "iu" or routing.shape[1:] != expected:
        raise InputError(f"{name}: routing must be an integer array of shape (tokens, {str(expected)[1:]}")
    if routing.size and not 0 <= routing.min() <= routing.max() < shape.experts:
        raise InputError(f"{name}: routing names an expert outside the model's {shape.experts}")


def check_tokens(tokens: Sequence[int], name: str, model: Pretrained, context: int) -> None:
    if not 0 < len(tokens) <= context:
        raise InputError(f"{name} has {len(tokens)} tokens, and the model takes 1 to {context}")
    if min(tokens) < 0 or max(tokens) >= model.vocabulary_size:
        raise InputError(f"{name} has a token outside the vocabulary of {model.vocabulary_size}")
    if has_images(tokens):
        if model.why_no_images:
            raise NoVisionError(f"{name} has an image, which the model cannot read: {model.why_no_images}")
        require_whole_images(tokens, name)


def _require_images_of_placeholders(datum: Datum, name: str, model: Pretrained) -> None:
    """A model may sample a placeholder. Anywhere else, a run of plain ones is an image that was lost."""
    if model.placeholder is None or model.placeholder not in datum.tokens:
        return
    tokens = enumerate(datum.tokens)
    plain = {
        place for place, each in tokens if each == model.placeholder and not isinstance(each, ImageToken)
    }
    if any(place + 1 in plain for place in plain.difference(datum.positions)):
        raise InputError(
            f"{name} has an image's placeholders as plain ids, as a saved episode does. Render its messages "
            "again, and keep the tokens in lists"
        )


def _tree(
    data: Sequence[Datum], layout_of: Callable[[list[int]], ImageLayout | None] = lambda tokens: None
) -> tuple[list[Span], list[Slots], list[tuple[Routing | None, int]]]:
    spans, paths, routings, size = [], [], [], 0
    previous = path = np.empty(0, np.int64)
    for datum in data:
        tokens = tokens_read(datum)
        current = np.asarray(prefix_keys(datum))
        shared = common_length(previous, current)
        new = tokens[shared:]
        path = np.concatenate([path[:shared], np.arange(size, size + len(new))])
        if new:
            spans.append(Span(new, path, layout=layout_of(tokens)))
            routings.append((None if datum.routing is None else datum.routing[shared:], len(new)))
        paths.append(path)
        size, previous = size + len(new), current
    return spans, paths, routings


def prefix_keys(datum: Datum) -> list[int]:
    """Return a number for each token that is read. To share it, data need the same image and routing too."""
    tokens = content_keys(tokens_read(datum))
    if datum.routing is None or not len(datum.routing):
        return tokens
    chosen = np.sort(datum.routing[: len(tokens)])
    multipliers = np.random.default_rng(0).integers(2**31, size=chosen.shape[1:])
    keys = np.array(tokens, np.int64)
    keys[: len(chosen)] ^= (np.einsum("tlc,lc->t", chosen, multipliers) + 1) << 32
    return list(keys.tolist())


def tokens_read(datum: Datum) -> list[int]:
    """Tokens from the last scored position on cannot change any score, but for the rest of an image."""
    end = max(datum.positions)
    while end < len(datum.tokens) and isinstance(token := datum.tokens[end], ImageToken) and token.row:
        end += 1
    return list(datum.tokens[:end])


def _targets(datum: Datum) -> list[int]:
    return (
        [datum.tokens[position] for position in datum.positions]
        if datum.targets is None
        else [*datum.targets]
    )
