"""The task under test, and ways of playing it that the checks and the audit share."""

import copy
import ctypes
import json
import shlex
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from toolgym.chat.calls import split_calls
from toolgym.chat.messages import Action
from toolgym.concurrency import start_thread
from toolgym.data.task import MissingFieldError
from toolgym.env import ChatEnv
from toolgym.registry import open_task
from toolgym.vector.slot import Env

T = TypeVar("T")

GIVING_UP = "I do not know."
FULL_REWARD = 1.0 - 1e-9
_EXAMPLES: dict[str, Any] = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


class HangError(Exception):
    pass


@dataclass(frozen=True)
class Subject:
    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @contextmanager
    def env(self) -> Iterator[Env]:
        with closing(open_task(self.id, 1, self.kwargs)) as envs:
            envs.task_env  # noqa: B018  it refuses an env that is no ChatEnv
            yield envs.envs[0]

    def command(self, verb: str, *options: str) -> str:
        """Return a `toolgym` command for this task. Arguments that have no text form become `...`."""
        arguments = (f"{name}={_typed(value)}" for name, value in self.kwargs.items())
        return shlex.join(["toolgym", verb, self.id, *arguments, *options])


def _typed(value: object) -> str:
    if isinstance(value, str) or hasattr(value, "__fspath__"):
        return str(value)
    text = json.dumps(value, default=lambda _: "...", ensure_ascii=False)
    return text if len(text) <= 500 else "..."


def chat_env(env: Env) -> ChatEnv:
    inner: Any = env.unwrapped
    return inner  # type: ignore[no-any-return]


def some_tasks(env: Env, count: int) -> list[int]:
    """Return up to `count` indices, evenly spread over the usable rows."""
    return list(chat_env(env).usable_indices(spread(chat_env(env).num_tasks, count)))


def spread(rows: int | None, count: int) -> list[int]:
    return list(range(count)) if rows is None else sorted({place * rows // count for place in range(count)})


def start(env: Env, index: int) -> tuple[Any, dict[str, Any]]:
    return env.reset(seed=0, options={"index": index})


def solution_of(env: Env) -> str | None:
    """None if the task has no reference solution."""
    try:
        return chat_env(env).solution()
    except MissingFieldError:
        return None


def solving(env: Env) -> Iterator[Action]:
    """Yield `solution()` at each turn. If it repeats the same tool calls, give up instead."""
    last = None
    while (reply := solution_of(env)) is not None:
        yield GIVING_UP if reply == last and split_calls(reply)[1] else reply
        last = reply


def example_of(schema: Mapping[str, Any], text: str) -> Any:
    """A value of an argument's type. `text` stands for a string, or a type that is not known."""
    return schema["enum"][0] if schema.get("enum") else _EXAMPLES.get(str(schema.get("type")), text)


def play(env: Env, actions: Iterable[Action]) -> list[tuple[Any, ...]]:
    """Step until the actions or the episode end. Return a copy of each step's results."""
    steps = []
    for action, _ in zip(actions, range(10 * chat_env(env).max_turns), strict=False):
        steps.append(copy.deepcopy(env.step(action)))
        if steps[-1][2] or steps[-1][3]:
            break
    return steps


def total(steps: list[tuple[Any, ...]]) -> float:
    return float(sum(step[1] for step in steps))


def within(seconds: float, work: Callable[[], T]) -> T:
    """Return `work()`, or raise `HangError`. On a hang, `SystemExit` is raised in the work's thread."""
    threads: list[int] = []

    def run() -> T:
        threads.append(threading.get_ident())
        return work()

    if futures.wait([outcome := start_thread(run)], seconds).done:
        return outcome.result()
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
    raise HangError(f"it did not answer within {seconds:g} s")
