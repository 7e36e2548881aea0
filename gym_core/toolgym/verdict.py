"""What a verifier says about a response."""

import copy
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from toolgym.chat.calls import Call, tool_calls
from toolgym.chat.messages import Message, content_text, message_text
from toolgym.concurrency import resolve
from toolgym.data.task import Task
from toolgym.errors import InfrastructureError, ToolgymError, describe

MAX_REWARD = 1e12  # a gradient's square must fit in float32
_CHARACTERS_IN_A_TOKEN = 4
_ON_REQUEST = ("calls", "tokens")
_NUMBERS = float, int, np.bool_, numbers.Real  # the last is slow to check


@dataclass(frozen=True)
class Verdict:
    """A score, and why it was given.

    The reason may name the right answer: it is shown only once the episode is over. `parts` are named
    scores, which appear in `info` and in the metrics.
    """

    score: float
    reason: str = ""
    parts: Mapping[str, float] = field(default_factory=dict, kw_only=True, hash=False)


Score = bool | float | Verdict
Verifier = Callable[..., Score | Awaitable[Score]]
GroupVerifier = Callable[[list[list[Message]], Task], Sequence[Score] | Awaitable[Sequence[Score]]]


class Record(list[Message]):
    """A conversation, with what the env knows of the policy's part in it: its calls and replies' tokens."""

    def __init__(
        self, messages: Iterable[Message] = (), calls: Iterable[Call] = (), tokens: Iterable[int | None] = ()
    ) -> None:
        super().__init__(messages)
        self.calls, self._tokens = list(calls), list(tokens)

    @classmethod
    def of(cls, messages: Sequence[Message], opening: int = 0) -> "Record":
        """From the messages alone, in which a failed call is told by its result's first word."""
        if isinstance(messages, Record):
            return messages
        record, unanswered = cls(messages), []
        for message in messages[opening:]:
            if message["role"] == "assistant":
                record.calls += (unanswered := tool_calls(message))
                record._tokens.append(None)
            elif message["role"] == "tool" and unanswered:
                call, result = unanswered.pop(0), content_text(message)
                call.update({"error": result} if result.startswith("Error: ") else {})
        return record

    @property
    def tokens(self) -> list[int]:
        """A reply that no model's tokenizer has counted, as in the checks, is estimated from its length."""
        replies = [message for message in self if message["role"] == "assistant"]
        return [
            math.ceil(len(message_text(reply)) / _CHARACTERS_IN_A_TOKEN) if count is None else count
            for reply, count in zip(replies[len(replies) - len(self._tokens) :], self._tokens, strict=False)
        ]


def run_verifier(verifier: Verifier, response: str, task: Task, messages: Sequence[Message] = ()) -> Verdict:
    """Return the verifier's verdict. One that crashes or gives no finite number raises instead."""
    parameters = _parameters(verifier)
    extra: dict[str, Any] = {}
    requested = [name for name in _ON_REQUEST if _is_required(parameters, name)]
    if requested or "messages" in parameters:
        record = copy.deepcopy(Record.of(messages))
        extra = {name: getattr(record, name) for name in requested}
        extra |= {"messages": record} if "messages" in parameters else {}
    return _checked(_called(lambda: verifier(response, task, **extra), task), task)


def run_group_verifier(
    verifier: GroupVerifier, conversations: list[list[Message]], task: Task
) -> list[Verdict]:
    results = _called(lambda: verifier(copy.deepcopy(conversations), task), task)
    if not isinstance(results, Sequence | np.ndarray) or len(results) != len(conversations):
        raise InfrastructureError(
            f"the group verifier must give {len(conversations)} scores, not {results!r:.80}"
        )
    return [_checked(result, task) for result in results]


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    return name in _parameters(function)


def asks_for(verifier: Verifier, name: str) -> bool:
    """Whether a verifier, or one of a rubric's parts, has this parameter to be filled in."""
    inner = getattr(verifier, "_verifiers", ())
    return _is_required(_parameters(verifier), name) or any(asks_for(part, name) for part in inner)


def _is_required(parameters: Mapping[str, inspect.Parameter], name: str) -> bool:
    """A parameter with a default, as in `functools.partial(f, tokens=...)`, is the user's own."""
    return name in list(parameters)[2:] and parameters[name].default is inspect.Parameter.empty


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(ValueError, TypeError):
        return inspect.signature(function).parameters
    return {}


def _called(call: Callable[[], Any], task: Task) -> Any:
    try:
        return resolve(call())
    except ToolgymError:
        raise
    except (Exception, SystemExit) as error:
        raise InfrastructureError(f"the verifier failed on {task.origin}: {describe(error)}") from error


def _checked(result: Any, task: Task) -> Verdict:
    verdict = result if isinstance(result, Verdict) else Verdict(result)
    parts = {str(name): finite_reward(score, task.origin) for name, score in verdict.parts.items()}
    return Verdict(finite_reward(verdict.score, task.origin), verdict.reason, parts=parts)


def finite_reward(score: object, origin: str) -> float:
    if not isinstance(score, _NUMBERS) or not abs(cast(float, score)) <= MAX_REWARD:
        raise InfrastructureError(
            f"the score for {origin} must be a finite number, not {score!r:.80}; the limit is ±{MAX_REWARD:g}"
        )
    return float(score)
