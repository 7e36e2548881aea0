"""The checks. Each raises `CheckFailedError` with what is wrong, or `CheckSkippedError`."""

import gc
import math
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import repeat
from typing import Any

import gymnasium as gym
from gymnasium.utils.env_checker import check_env, data_equivalence

from toolgym.chat.calls import CLOSE, OPEN, call_text
from toolgym.chat.messages import Action, content_text
from toolgym.checks.subject import (
    FULL_REWARD,
    GIVING_UP,
    Subject,
    chat_env,
    example_of,
    play,
    solution_of,
    solving,
    some_tasks,
    start,
    total,
)
from toolgym.errors import describe
from toolgym.registry import open_task
from toolgym.vector.slot import Env
from toolgym.verdict import run_group_verifier

SOLVED_TASKS = 10
_LATER_TURNS = 8
_BUGS = ("Error: NameError", "Error: UnboundLocalError")
_HUGE = 1_000_000
_SETTLING_SECONDS = 3.0


class CheckFailedError(AssertionError):
    pass


class CheckSkippedError(Exception):
    pass


def gymnasium(subject: Subject) -> None:
    """Gymnasium's own checker accepts it."""
    with subject.env() as env, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_env(env.unwrapped)


def seeding(subject: Subject) -> None:
    """The same seed and actions give the same episode."""
    with subject.env() as first, subject.env() as second:
        _require_determinism(first)
        for seed in range(3):
            openings = [env.reset(seed=seed) for env in (first, second)]
            actions = _typical_actions(first, openings[0][1])
            episodes = [
                [opening, *play(env, actions)] for env, opening in zip((first, second), openings, strict=True)
            ]
            _require_same(
                episodes[0],
                episodes[1],
                f"two envs differ after reset(seed={seed}); draw only from self.np_random",
            )


def independent_episodes(subject: Subject) -> None:
    """An episode does not depend on those before it."""
    with subject.env() as env:
        _require_determinism(env)
        word = uuid.uuid4().hex[:8]  # a tool argument that no earlier check can have stored
        first = _episode(env, 0, word)
        for index in some_tasks(env, 2)[::-1]:
            start(env, index)
            play(env, solving(env))
            play(env, _typical_actions(env, start(env, index)[1])[:1])  # and one that is left unfinished
        _require_same(
            first,
            _episode(env, 0, word),
            "task 0 differs after other episodes; set all state anew in begin()",
        )


def independent_slots(subject: Subject) -> None:
    """Envs that take turns do not disturb each other."""
    with subject.env() as first, subject.env() as second:
        _require_determinism(first)
        other = some_tasks(first, 2)[-1]
        alone = _episode(first, 0)
        mixed: list[Any] = [opening := start(first, 0)]
        for action in _typical_actions(first, opening[1])[: len(alone) - 1]:
            play(second, _typical_actions(second, start(second, other)[1])[:1])
            mixed += play(first, [action])
            if mixed[-1][2] or mixed[-1][3]:
                break
        _require_same(
            alone,
            mixed,
            "task 0 differs while another env plays; keep state on self, not the class or module",
        )


def vector_agreement(subject: Subject) -> None:
    """A vector env's slots give what single envs give."""
    with subject.env() as env, closing(open_task(subject.id, 2, subject.kwargs)) as envs:
        _require_determinism(env)
        openings, _ = envs.reset(seed=0)
        actions = [solution_of(slot_env) or GIVING_UP for slot_env in envs.envs]
        together = envs.step(actions)[:4]
        for slot, action in enumerate(actions):
            single = [env.reset(seed=slot)[0], *env.step(action)[:4]]
            in_slot = [openings[slot], together[0][slot], *(batch[slot].item() for batch in together[1:])]
            fault = (
                f"slot {slot} differs from a single env; slots run on threads, so nothing may be tied to one"
            )
            _require_same(single, in_slot, fault)


def tool_schemas(subject: Subject) -> None:
    """Each tool has a description and a valid JSON schema, and a call that fits it meets no plain bug."""
    import jsonschema

    with subject.env() as env:
        for tool in start(env, 0)[1]["tools"]:
            function = tool["function"]
            if not function.get("description"):
                raise CheckFailedError(f"the tool {function['name']} has no description; give it a docstring")
            try:
                jsonschema.Draft202012Validator.check_schema(function["parameters"])
            except jsonschema.SchemaError as error:
                raise CheckFailedError(
                    f"the tool {function['name']} has a bad schema: {error.message}"
                ) from None
        for call in _calls(start(env, 0)[1], "1"):
            start(env, 0)
            for message in env.step(call)[0]:
                if (result := content_text(message)).startswith(_BUGS):
                    raise CheckFailedError(f"the call {call} meets a bug in its tool: {result}")


def malformed_actions(subject: Subject) -> None:
    """Broken calls and nonsense are answered, not raised."""
    calls = [f'{OPEN}{{"name": ', f"{OPEN}[1]{CLOSE}", call_text("no such tool", {}), CLOSE]
    native = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": 7, "arguments": "{"}}],
    }
    _survives(
        subject, ["", " \n", "{", "-", "\\boxed{", "<answer>", "```", "<think>", "nan", *calls, native], ""
    )


def huge_actions(subject: Subject) -> None:
    """A million characters are answered, not raised."""
    _survives(
        subject, ["9" * _HUGE, "a " * (_HUGE // 2), "[" * _HUGE, "\\boxed{" * (_HUGE // 7)], "x" * _HUGE
    )


def non_ascii_actions(subject: Subject) -> None:
    """Any Unicode is answered, not raised."""
    _survives(subject, ["é中文🙂 ‮", "²", "٣", "\0", "\ud800"], "é中文🙂\0")


def turn_limit(subject: Subject) -> None:
    """An episode ends within `max_turns`, and then takes no more steps."""
    with subject.env() as env:
        limit = chat_env(env).max_turns
        for action in (call_text("no such tool", {}), GIVING_UP):
            start(env, 0)
            steps = play(env, repeat(action, limit))
            if not (steps[-1][2] or steps[-1][3]):
                raise CheckFailedError(
                    f"the episode goes on after {limit} turns of {action!r}; pass on `truncated`"
                )
            if env.spec and env.spec.max_episode_steps:  # Gymnasium's TimeLimit does not refuse more steps
                continue
            try:
                env.step(action)
            except gym.error.ResetNeeded:
                continue
            raise CheckFailedError("a finished episode takes another step, so it could be paid twice")


def finite_rewards(subject: Subject) -> None:
    """Every reward is a finite number."""
    with subject.env() as env:
        for index in some_tasks(env, 3):
            conversations = []
            for action in ("", "0", "inf", GIVING_UP):
                _try(env, index, action)
                conversations.append(chat_env(env).messages)
            if group_verifier := chat_env(env).group_verifier:
                run_group_verifier(group_verifier, conversations, chat_env(env).task)


def solution(subject: Subject) -> None:
    """The reference solution earns full reward."""
    with subject.env() as env:
        for index in some_tasks(env, SOLVED_TASKS):
            start(env, index)
            if (reply := solution_of(env)) is None or chat_env(env).group_verifier:
                raise CheckSkippedError("it has no solution=, or its reward depends on the group")
            if (reward := total(steps := play(env, solving(env)))) < FULL_REWARD:
                raise CheckFailedError(
                    f"on task {index}, the solution {reply!r:.200} earns {reward:g}, not 1 "
                    f"({steps[-1][4].get('reason') or 'no reason'}); fix the verifier, or give solution="
                )


def nothing_left_open(subject: Subject) -> None:
    """`close` ends the threads, processes and files that an env opened."""
    closed = []  # kept, so that the garbage collector does not do the work of close()

    def use() -> None:
        with subject.env() as env:
            _episode(env, 0)
            play(env, _typical_actions(env, start(env, 0)[1])[:1])
            closed.append(env)

    use()  # the first use opens what the whole process shares
    counts = [_open_things()]
    for _ in range(2):
        use()
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (
            any((now := _open_things())[kind] > counts[-1][kind] for kind in counts[0])
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        counts.append(now)
    for kind, before in counts[0].items():
        if before < counts[1][kind] < counts[2][kind]:
            raise CheckFailedError(f"each env leaves more {kind} open; release them in end() or close()")


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        gymnasium,
        seeding,
        independent_episodes,
        independent_slots,
        vector_agreement,
        tool_schemas,
        malformed_actions,
        huge_actions,
        non_ascii_actions,
        turn_limit,
        finite_rewards,
        solution,
        nothing_left_open,
    )
}


def _require_determinism(env: Env) -> None:
    if env.spec and env.spec.nondeterministic:
        raise CheckSkippedError("it is registered with nondeterministic=True")


def _require_same(first: list[Any], second: list[Any], fault: str) -> None:
    for one, other in (*zip(first, second, strict=False), (len(first), len(second))):
        if repr(one) != repr(other) and not (
            type(one) is type(other) and data_equivalence(one, other, exact=True)
        ):
            if isinstance(one, int | float) and one == other:
                continue
            raise CheckFailedError(f"{fault}\n  once: {one!r:.400}\n  then: {other!r:.400}")


def _episode(env: Env, index: int, word: str = "1") -> list[Any]:
    opening = start(env, index)
    return [opening, *play(env, _typical_actions(env, opening[1], word))]


def _typical_actions(env: Env, info: dict[str, Any], word: str = "1") -> list[Action]:
    """Call the tools in both orders, to expose any state that they keep, and then give the solution."""
    calls = _calls(info, word)
    return [
        *["".join(calls[::-1] + calls)] * bool(calls),
        solution_of(env) or "1",
        *[GIVING_UP] * _LATER_TURNS,
    ]


def _calls(info: dict[str, Any], text: str) -> list[str]:
    calls = []
    for function in (tool["function"] for tool in info["tools"]):
        fields = function["parameters"].get("properties", {})
        arguments = {
            name: example_of(fields[name], text) for name in function["parameters"].get("required", ())
        }
        calls.append(call_text(function["name"], arguments))
    return calls


def _survives(subject: Subject, actions: Iterable[Action], argument: str) -> None:
    with subject.env() as env:
        for action in (*actions, *_calls(start(env, 0)[1], argument)):
            _try(env, 0, action)


def _try(env: Env, index: int, action: Action) -> None:
    start(env, index)
    on = f"on task {index}, the action {action!a:.80}"
    try:
        observation, reward, *_ = env.step(action)
    except Exception as error:
        raise CheckFailedError(
            f"{on} raises {describe(error)}; a model's mistake must be an observation or a low reward"
        ) from error
    if not math.isfinite(reward):
        raise CheckFailedError(f"{on} earns {reward}, which is not finite")
    if observation not in env.observation_space:
        raise CheckFailedError(f"{on} gives an observation that is no list of messages: {observation!r:.200}")


def _open_things() -> dict[str, int]:
    import psutil

    gc.collect()
    process = psutil.Process()
    files = process.num_fds() if hasattr(process, "num_fds") else process.num_handles()  # type: ignore[attr-defined]
    return {
        "threads": threading.active_count(),
        "processes": len(process.children()),
        "files or sockets": files,
    }
