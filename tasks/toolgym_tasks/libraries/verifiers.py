"""Environments of the `verifiers` library: `SingleTurnEnv`, `ToolEnv` and `MultiTurnEnv` of version 0.3."""

import asyncio
import contextvars
import functools
import importlib.util
import inspect
import json
import pkgutil
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

from toolgym import InfrastructureError, InputError, Task, Verdict
from toolgym.arguments import Flag, checked
from toolgym.chat.messages import Message, content_text, is_message, join_text_parts
from toolgym.data.sources import Rows, numbered
from toolgym.envs.driven import DrivenEnv, Line, Question
from toolgym.errors import describe
from toolgym.lookup import import_library, load_named

_REQUIREMENT = "verifiers>=0.3,<0.5"
_loading = threading.RLock()
_reward_failures: contextvars.ContextVar[list[Exception]] = contextvars.ContextVar("reward_failures")


class VerifiersEnv(DrivenEnv):
    """An environment of the verifiers library, run by its own rollout loop and scored by its own rubric.

    Args:
        environment: An installed environment's name, or a function that makes one, or its `module:function`.
            With verifiers 0.4, an installed taskset's id.
        args: Keyword arguments for that function. With verifiers 0.4, the taskset's settings.
        config: With verifiers 0.4, the rest of its `env` settings, such as `agent`.
        answer_form: A template for `solution()`, with `{}` for the row's answer.
        zero_on_error: Score a reward function that raises as 0, as verifiers does. By default the episode
            fails, since the cause may be a judge's outage.
    """

    @checked
    def __init__(
        self,
        environment: str | Callable[..., Any] | None = None,
        *,
        args: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        answer_form: str = "{}",
        zero_on_error: Flag = False,
        split: str = "train",
        **kwargs: Any,
    ) -> None:
        if not (isinstance(environment, str) or callable(environment)):
            raise InputError("this task needs environment=: a name, a module:function or a function")
        if config:
            raise InputError("config needs verifiers 0.4")
        self._loaded = _load(environment, json.dumps(dict(args or {}), sort_keys=True))
        self._zero_on_error = zero_on_error
        limit = self._loaded.env.max_turns
        solution = functools.partial(_solution, answer_form)
        defaults: dict[str, Any] = {"solution": solution, "max_turns": limit if limit > 0 else 100}
        super().__init__(
            self._loaded.rows.get(split) or self._loaded.rows["train"], split=split, **defaults | kwargs
        )

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]  # the class keeps its signature
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if importlib.util.find_spec("verifiers") and not importlib.util.find_spec("verifiers.legacy"):
            # It needs the model at a URL, which only the agent's package can serve.
            return load_named("env", "toolgym_agent.serving.tasksets:TasksetEnv")(*args, **kwargs)
        return super().__new__(cls)

    async def drive(self, task: Task, line: Line) -> Any:
        env, failures = self._loaded.env, list[Exception]()
        _reward_failures.set(failures)
        state = await env.rollout(dict(task), _client_class()(line), "policy", env.sampling_args)
        try:
            # As in verifiers, a call that cannot be read or run is the model's fault, and is still scored.
            if (error := state.get("error")) and not isinstance(error, _library().ToolError):
                raise InfrastructureError(f"the environment failed: {describe(error.__cause__ or error)}")
            await env.rubric.score_rollout(state)
        finally:
            await env.rubric.cleanup(state)
        if failures and not self._zero_on_error:
            raise InfrastructureError(
                f"a reward function raised {describe(failures[0])}; zero_on_error=true scores that as 0"
            )
        return state

    def judge(self, result: Any) -> Verdict:
        return Verdict(
            result["reward"], str(result.get("stop_condition") or ""), parts=result["metrics"] or {}
        )

    def _needs_verifier(self) -> bool:
        return False


@dataclass(frozen=True)
class _Loaded:
    """An environment and its splits. All copies of a `VerifiersEnv` share it, as verifiers' rollouts do."""

    env: Any
    rows: dict[str, Rows]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _library() -> Any:
    return import_library("verifiers.legacy", _REQUIREMENT)


def _solution(form: str, task: Task) -> str:
    return form.replace("{}", task.text("answer"))


@functools.cache
def _load(environment: str | Callable[..., Any], args: str) -> _Loaded:
    library, name = _library(), getattr(environment, "__name__", environment)
    try:
        with _without_signal_handlers():
            if isinstance(environment, str) and ":" not in environment:
                env = library.load_environment(environment, **json.loads(args))
            else:
                make = pkgutil.resolve_name(environment) if isinstance(environment, str) else environment
                env = make(**json.loads(args))
        if not isinstance(env, library.MultiTurnEnv):
            raise TypeError(f"it is a {type(env).__name__}, and no SingleTurnEnv, ToolEnv or MultiTurnEnv")
        splits = {"train": env.build_dataset(), "test": env.build_eval_dataset()}
    except Exception as error:
        raise InputError(f"cannot load the environment {name}: {describe(error)}") from error
    if env.rubric.has_group_rewards:
        raise InputError(f"{name} has a reward function of a whole group; write that as a group_verifier")
    _watch(env.rubric)
    if not (tables := [table for table in splits.values() if table is not None]):
        raise InputError(f"{name} has no dataset")
    rows = [Rows(numbered(table, str(name)), str(name), has_splits=len(tables) == 2) for table in tables]
    return _Loaded(env, dict(zip(splits, rows, strict=False)))


@contextmanager
def _without_signal_handlers() -> Iterator[None]:
    """Keep verifiers from installing its SIGINT and SIGTERM handlers while an environment is built.

    Its constructor has no option for this, and saving and restoring the handlers would not be enough, since
    `signal.signal` raises outside the main thread. So that one module of verifiers gets an inert `signal`.
    The process's own `signal` module is untouched.
    """
    module = import_library("verifiers.legacy.envs.environment", _REQUIREMENT)
    with _loading:
        real, module.signal = module.signal, SimpleNamespace(**vars(signal) | {"signal": lambda *_: None})
        try:
            yield
        finally:
            module.signal = real


def _watch(rubric: Any) -> None:
    """Record the exceptions of the rubric's reward functions, which verifiers would log and score as 0."""
    for inner in getattr(rubric, "rubrics", ()):
        _watch(inner)
    rubric.funcs[:] = map(_watched, rubric.funcs)


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    async def watched(**arguments: Any) -> float:
        try:
            result = await asyncio.to_thread(function, **arguments)  # keeps the event loop free
            return float(await result if inspect.isawaitable(result) else result)
        except Exception as error:  # noqa: BLE001  the episode raises it
            _reward_failures.get().append(error)
            return 0.0

    return watched


@functools.cache
def _client_class() -> Any:
    library = _library()

    class Client(library.Client):  # type: ignore[misc, name-defined]
        """A verifiers model client that passes each request to toolgym's agent loop, via `self.client`."""

        async def get_response(self, prompt: Any, sampling_args: Any, tools: Any = None, **_: Any) -> Any:
            schemas = [
                {"type": "function", "function": tool.model_dump(exclude={"strict"})} for tool in tools or ()
            ]
            reply = await self.client.ask(_as_question(prompt, schemas, sampling_args or {}))
            calls = [{"id": call["id"], **call["function"]} for call in reply.get("tool_calls", ())]
            message = {
                "content": content_text(reply),
                "tool_calls": calls or None,
                "finish_reason": "length" if reply.get("cut_off") else "tool_calls" if calls else "stop",
                "is_truncated": bool(reply.get("cut_off")),
            }
            return library.types.Response(id="", created=0, model="policy", message=message)

    Client.__abstractmethods__ = frozenset()  # only the base class's `get_response` calls them
    return Client


def _as_question(prompt: Any, tools: list[dict[str, Any]], sampling: Mapping[str, Any]) -> Question:
    stop = sampling.get("stop") or ()
    return Question(
        [*map(_as_message, prompt)],
        tools,
        (stop,) if isinstance(stop, str) else tuple(stop),
        sampling.get("max_completion_tokens") or sampling.get("max_tokens"),
        bool((sampling.get("extra_body") or {}).get("include_stop_str_in_output")),
    )


def _as_message(theirs: Any) -> Message:
    fields = join_text_parts(
        theirs.model_dump(include={"role", "content", "tool_call_id"}, exclude_none=True)
    )
    if calls := getattr(theirs, "tool_calls", None):
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    if not is_message(fields):
        raise InputError("the environment's messages must be chat messages of text and image_url parts")
    return fields
