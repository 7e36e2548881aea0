"""What a verifier says about a response."""

import math
import numbers
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolgym.background import resolve
from toolgym.data.task import Task
from toolgym.errors import InfrastructureError, ToolgymError, describe


@dataclass(frozen=True)
class Verdict:
    """A score, and why it was given.

    The reason may name the right answer: it is shown only once the episode is over.
    """

    score: float
    reason: str = ""


Score = bool | float | Verdict
Verifier = Callable[[str, Task], Score | Awaitable[Score]]


def run_verifier(verifier: Verifier, response: str, task: Task) -> Verdict:
    """Return the verifier's verdict. One that crashes or gives no finite number raises instead."""
    try:
        result: Any = resolve(verifier(response, task))
    except ToolgymError:
        raise
    except Exception as error:
        raise InfrastructureError(f"the verifier failed on {task.origin}: {describe(error)}") from error
    verdict = result if isinstance(result, Verdict) else Verdict(result)
    return Verdict(finite_reward(verdict.score, task.origin), verdict.reason)


def finite_reward(score: object, origin: str) -> float:
    if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
        raise InfrastructureError(f"the score for {origin} must be a finite number, not {score!r:.80}")
    return float(score)
