"""Telling sound rows from those whose reward is wrong or varies, by playing each several times."""

import queue
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import repeat
from typing import Literal

from toolgym.checks.subject import (
    FULL_REWARD,
    GIVING_UP,
    Subject,
    chat_env,
    play,
    solution_of,
    solving,
    start,
    total,
)
from toolgym.errors import describe
from toolgym.vector.slot import Env

Status = Literal["sound", "unsolved", "free", "flaky", "no verdict"]


@dataclass(frozen=True)
class Validated:
    """A row is `unsolved` if its solution is never paid in full, and `free` if doing nothing always is."""

    index: int
    status: Status
    reason: str = ""


def validate(
    subject: Subject, indices: Sequence[int], runs: int, jobs: int
) -> Generator[Validated, None, None]:
    """Yield each row's status, in order. `jobs` rows are played at once."""
    # Gymnasium's passive checker breaks for good if an env's first reset raises, as a bad row makes it.
    subject = Subject(subject.id, {**subject.kwargs, "disable_env_checker": True})
    idle: queue.SimpleQueue[Env] = queue.SimpleQueue()

    def of_row(index: int) -> Validated:
        env = idle.get()
        try:
            return _validate_row(env, index, runs)
        except Exception as error:  # noqa: BLE001  one row must not end the others
            return Validated(index, "no verdict", describe(error))
        finally:
            idle.put(env)

    with ExitStack() as stack:
        for _ in range(jobs := min(jobs, len(indices))):
            idle.put(env := stack.enter_context(subject.env()))
            chat_env(env)._is_validating = True
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        yield from threads.map(of_row, indices)


def _validate_row(env: Env, index: int, runs: int) -> Validated:
    start(env, index)
    if solution_of(env) is None:
        return Validated(index, "no verdict", "it has no solution")
    for has_solution in (True, False):
        faults = []
        for _ in range(runs):
            start(env, index)
            steps = play(env, solving(env) if has_solution else repeat(GIVING_UP))
            if (total(steps) >= FULL_REWARD) != has_solution:
                faults.append(f"earns {total(steps):g} ({steps[-1][4].get('reason') or 'no reason'})")
        if faults:
            status: Status = "flaky" if len(faults) < runs else "unsolved" if has_solution else "free"
            who = "its solution" if has_solution else "doing nothing"
            return Validated(index, status, f"in {len(faults)} of {runs} runs, {who} {faults[0]}")
    return Validated(index, "sound")
