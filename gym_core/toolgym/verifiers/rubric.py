"""Several verifiers as one."""

import asyncio
import copy
import functools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from toolgym.chat.messages import Message
from toolgym.concurrency import nesting, without_blocking
from toolgym.data.task import Task
from toolgym.errors import InputError, suggestion
from toolgym.verdict import Verdict, Verifier, run_verifier


class Rubric:
    """The weighted mean of named verifiers. Each one's score is reported by its name.

    Args:
        weights: By default 1. A part of weight 0 is only reported, and a negative weight is a penalty.
        gates: Verifiers that run first, in order. If one scores below 1, the reward is 0 and no other runs.
    """

    def __init__(
        self,
        parts: Mapping[str, Verifier],
        *,
        weights: Mapping[str, float] | None = None,
        gates: Mapping[str, Verifier] | None = None,
    ) -> None:
        for group in (parts, gates or {}):
            if not isinstance(group, Mapping) or not all(map(callable, group.values())):
                raise InputError(f"a rubric's parts and gates map names to verifiers, unlike {group!r:.80}")
        self._parts, self._gates = dict(parts), dict(gates or {})
        self._verifiers = [*self._gates.values(), *self._parts.values()]  # `asks_for` looks into them
        self._weights = dict.fromkeys(parts, 1.0) | dict(weights or {})
        for name in self._gates.keys() & parts:
            raise InputError(f"{name} is both a part and a gate")
        for name, weight in self._weights.items():
            if name not in parts:
                raise InputError(f"there is no part {name} to weigh; {suggestion(name, parts)}")
            if not isinstance(weight, int | float) or not math.isfinite(weight):
                raise InputError(f"the weight of {name} must be a finite number, not {weight!r}")
        if max(self._weights.values(), default=0) <= 0:
            raise InputError("a rubric needs a part with a weight above 0")

    def __call__(self, response: str, task: Task, messages: Sequence[Message] = ()) -> Verdict:
        """In async code the verdict may be awaited, which lets other episodes go on meanwhile."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._verdict(response, task, messages)
        pending = _PendingVerdict(functools.partial(self._verdict, response, task, copy.copy(messages)))
        if not nesting():  # on the caller's own loop, which no other episode shares
            pending.score  # noqa: B018  so that an error is raised here
        return pending

    def _verdict(self, response: str, task: Task, messages: Sequence[Message]) -> Verdict:
        scores: dict[str, float] = {}
        reasons = []
        for name, verifier in (self._gates | self._parts).items():
            verdict = run_verifier(verifier, response, task, messages)
            scores[name] = verdict.score
            scores |= {f"{name}.{inner}": score for inner, score in verdict.parts.items()}
            reasons.append(f"{name}: {verdict.reason or format(verdict.score, 'g')}")
            if name in self._gates and verdict.score < 1:
                return Verdict(0.0, reasons[-1], parts=scores)
        earned = math.fsum(weight * scores[name] for name, weight in self._weights.items())
        full = math.fsum(weight for weight in self._weights.values() if weight > 0)
        return Verdict(earned / full, "; ".join(reasons), parts=scores)

    @property
    def solution(self) -> Callable[[Task], str] | None:
        """The `solution` of the first part or gate that has one."""
        own = (getattr(verifier, "solution", None) for verifier in (self._parts | self._gates).values())
        return next(filter(None, own), None)


class _PendingVerdict(Verdict):
    """It is worked out when it is awaited, or else when one of its fields is first read."""

    def __init__(self, work: Callable[[], Verdict]) -> None:
        vars(self)["_work"] = functools.cache(work)

    def __getattribute__(self, name: str) -> Any:
        if name in ("score", "reason", "parts"):
            return getattr(vars(self)["_work"](), name)
        return super().__getattribute__(name)

    def __eq__(self, other: object) -> bool:
        return bool(vars(self)["_work"]() == other)

    def __await__(self) -> Generator[Any, None, Verdict]:
        return without_blocking(vars(self)["_work"]).__await__()
