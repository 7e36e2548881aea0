"""How far a verifier agrees with labels, or with a verifier that is trusted."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from toolgym.data.fields import Columns, load_fields
from toolgym.data.images import images_key
from toolgym.data.load import Table
from toolgym.data.sources import Rows
from toolgym.data.task import Task
from toolgym.errors import InfrastructureError, InputError
from toolgym.verdict import run_group_verifier, run_verifier
from toolgym.verifiers.judges import RankingJudge, conversation_of

_THREADS = 16
_LABELS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}


@dataclass(frozen=True)
class Measurement:
    """A verifier's agreement with the labels. A figure is None if the rows are too few to compute it.

    Attributes:
        unscored: Rows on which the verifier failed. They are left out of the figures below.
        false_accepts: The share of wrong responses that it accepts.
        false_rejects: The share of right ones that it rejects.
        length_bias: The rank correlation of score with length, among responses with the same label.
        position_bias: For a group verifier, the score that a response gains by being first instead of last.
        disagreements: The indices of the rows on which the verifier and the label differ.
    """

    rows: int
    unscored: int
    agreement: float | None
    false_accepts: float | None
    false_rejects: float | None
    length_bias: float | None
    position_bias: float | None
    disagreements: list[int]


def measure(
    verifier: Callable[..., Any],
    data: Table,
    *,
    trusted: Callable[..., Any] | None = None,
    columns: Columns | None = None,
    threshold: float = 0.5,
    group: bool | None = None,
) -> Measurement:
    """Score rows that have a task's fields, a `response`, and `correct` unless `trusted` gives the labels.

    Args:
        threshold: The lowest score that counts as accepting a response.
        group: Whether it is a group verifier, as a `RankingJudge` is. Rows with the same question then
            form a group, which is scored in both orders.
    """
    rows = load_fields(data, columns)
    responses = [str(row["response"] or "") if row["response"] != 0 else "0" for row in rows]
    gains: list[float] = []
    with ThreadPoolExecutor(_THREADS) as threads:
        labels = [
            score >= threshold for score in threads.map(partial(_label, trusted, rows=rows), responses, rows)
        ]
        if isinstance(verifier, RankingJudge) if group is None else group:
            scores = _in_groups(threads, verifier, responses, rows, gains)
        else:
            scores = list(threads.map(partial(_score, verifier, rows=rows), responses, rows))
    scored = {place: score for place, score in enumerate(scores) if score is not None}
    differs = {place: (score >= threshold) != labels[place] for place, score in scored.items()}
    by_label = [[place for place in scored if labels[place] == label] for label in (False, True)]
    return Measurement(
        rows=len(rows),
        unscored=len(rows) - len(scored),
        agreement=_mean([not wrong for wrong in differs.values()]),
        false_accepts=_mean([differs[place] for place in by_label[0]]),
        false_rejects=_mean([differs[place] for place in by_label[1]]),
        length_bias=_length_bias(
            [[(len(responses[place]), scored[place]) for place in places] for places in by_label]
        ),
        position_bias=_mean(gains),
        disagreements=[place for place, wrong in differs.items() if wrong],
    )


def _label(trusted: Callable[..., Any] | None, response: str, row: Task, rows: Rows) -> float:
    if trusted:
        return run_verifier(trusted, response, row, conversation_of(response, row, rows)).score
    if (label := row.text("correct").strip().lower()) not in _LABELS:
        raise InputError(f"{row.origin}: 'correct' must be true or false, not {label!r}")
    return _LABELS[label]


def _score(verifier: Callable[..., Any], response: str, row: Task, rows: Rows) -> float | None:
    with suppress(InfrastructureError):
        return run_verifier(verifier, response, row, conversation_of(response, row, rows)).score
    return None


def _in_groups(
    threads: ThreadPoolExecutor,
    verifier: Callable[..., Any],
    responses: list[str],
    rows: Rows,
    gains: list[float],
) -> list[float | None]:
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        groups[repr(row.get("question") or row["prompt"]), images_key(row, rows)].append(place)
    scores: list[float | None] = [None] * len(rows)

    def score_group(places: list[int]) -> None:
        conversations = [conversation_of(responses[place], rows[place], rows) for place in places]
        with suppress(InfrastructureError):
            forwards = run_group_verifier(verifier, conversations, rows[places[0]])
            for place, verdict in zip(places, forwards, strict=True):
                scores[place] = verdict.score
            if len(places) > 1:
                backwards = run_group_verifier(verifier, conversations[::-1], rows[places[0]])
                gains.extend(
                    [forwards[0].score - backwards[-1].score, backwards[0].score - forwards[-1].score]
                )

    list(threads.map(score_group, groups.values()))
    return scores


def _length_bias(classes: list[list[tuple[int, float]]]) -> float | None:
    """Right answers may well be longer, so lengths and scores are ranked within each label."""
    lengths = [rank for pairs in classes for rank in _centred_ranks([length for length, _ in pairs])]
    scores = [rank for pairs in classes for rank in _centred_ranks([score for _, score in pairs])]
    if not any(lengths):
        return None
    return statistics.correlation(lengths, scores) if any(scores) else 0.0


def _centred_ranks(values: Sequence[float]) -> list[float]:
    places = defaultdict(list)
    for place, value in enumerate(sorted(values)):
        places[value].append(place)
    return [(places[value][0] + places[value][-1] + 1 - len(values)) / len(values) for value in values]


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
