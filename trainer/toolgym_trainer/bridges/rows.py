"""Tasks under verl and SkyRL: rows as their Parquet, and the way back from such a row to its episode."""

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolgym import ChatVectorEnv, InputError
from toolgym.chat.messages import Message, image_urls, message_text
from toolgym.checks.subject import FULL_REWARD, solution_of, start
from toolgym.envs.games import GameEnv
from toolgym.errors import require_choice
from toolgym.registry import open_task
from toolgym.vector.slot import Env
from toolgym_agent.rendering.conversation import tools_in_text
from toolgym_trainer.bridges.splits import Split, open_splits
from toolgym_trainer.system import files

logger = logging.getLogger(__name__)

FORMAT = 1
LAYOUTS = ("verl", "skyrl")
SKYRL_ENV = "toolgym"

_idle: dict[tuple[int, str, str], list[ChatVectorEnv]] = defaultdict(list)
_lending = threading.Lock()


def export_rows(
    task: str,
    out: str | os.PathLike[str],
    layout: str,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tasks: int | None = None,
    test_tasks: int = 512,
) -> dict[str, int]:
    """Write train.parquet and test.parquet to a new folder, and return how many rows each has.

    A row holds its prompt, and names its task. The grading stays with toolgym, so the trainer's machines
    need the task and its files.

    Args:
        layout: "verl" or "skyrl".
        kwargs: The task's arguments.
        tasks: The most training rows. By default all, or 4,096 of a generator.
    """
    import pyarrow
    import pyarrow.parquet

    require_choice("layout", layout, LAYOUTS)
    folder = files.require_unused(Path(out))
    with open_splits(task, _with_whole_paths(kwargs or {}), tasks, test_tasks, slots=1) as splits:
        env = splits["train"].envs.task_env
        if env.group_verifier or env.runs_a_program:
            raise InputError(f"{task} has a group verifier or its own program, which no row can stand for")
        if layout == "verl":
            _require_one_reply(task, splits["train"])
        tables = {
            name: [_row(task, name, split, index, layout) for index in split.indices]
            for name, split in splits.items()
        }
    with files.atomically(folder) as unfinished:
        unfinished.mkdir()
        for name, rows in tables.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), unfinished / f"{name}.parquet")
    return {name: len(rows) for name, rows in tables.items()}


@contextmanager
def episode_of(extra_info: Mapping[str, Any] | None) -> Iterator[tuple[Env, list[Message], dict[str, Any]]]:
    """Begin a row's episode, in an env that goes back to be used again unless the episode fails."""
    if (found := (extra_info or {}).get("toolgym_format")) != FORMAT or not extra_info:
        raise InputError(
            f"the row's extra_info has toolgym_format {found!r}, and this toolgym reads {FORMAT}"
        )
    key = os.getpid(), extra_info["task"], extra_info["task_kwargs"]
    with _lending:
        envs = _idle[key].pop() if _idle[key] else None
    envs = envs or open_task(key[1], 1, json.loads(key[2]))
    try:
        yield (envs.envs[0], *envs.envs[0].reset(seed=0, options={"index": int(extra_info["index"])}))
    except BaseException:
        envs.close()
        raise
    envs.task_env.abandon_episode()
    _idle[key].append(envs)


def in_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Neither trainer hands a row's tools to the chat template, so the prompt spells them out."""
    if image_urls(messages):
        raise InputError("the task shows images, and the rows for verl and SkyRL hold only text")
    return [{"role": each["role"], "content": message_text(each)} for each in tools_in_text(messages, tools)]


def _require_one_reply(task: str, split: Split) -> None:
    """verl's reward function sees one reply, and no tool runs before it."""
    env, why = split.envs.envs[0], f"verl's reward function grades one reply, and {task}"
    if isinstance(env.unwrapped, GameEnv):
        raise InputError(f"{why} is a game of many")
    has_tools = start(env, split.indices[0])[1]["tools"]
    wins = not (has_tools and split.envs.task_env.needs_tools)
    if wins and (solution := solution_of(env)) is not None:
        _, reward, is_over, *_ = env.step(solution)
        wins = is_over and (not has_tools or float(reward) >= FULL_REWARD)
    if not wins:
        need = "needs tools, which would not run there" if has_tools else "takes several to win"
        raise InputError(f"{why} {need}. Use --rows skyrl")
    if has_tools:
        logger.warning("%s has tools, which its rows leave out. Check that it can be won without them.", why)


def _row(task: str, name: str, split: Split, index: int, layout: str) -> dict[str, Any]:
    messages, info = split.envs.envs[0].reset(seed=0, options={"index": index})
    answer = split.envs.task_env.task.get("answer")
    truth = "" if answer is None else answer if isinstance(answer, str) else json.dumps(answer, default=str)
    place = {"task": task, "task_kwargs": json.dumps(split.kwargs), "split": name, "index": index}
    row = {
        "data_source": task,
        "prompt": in_text(messages, [] if layout == "verl" else info["tools"]),
        "extra_info": {"toolgym_format": FORMAT, **place},
    }
    if layout == "verl":
        return row | {"ability": "toolgym", "reward_model": {"style": "rule", "ground_truth": truth}}
    return row | {"env_class": SKYRL_ENV, "reward_spec": {"method": "rule", "ground_truth": truth}}


def _with_whole_paths(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer may run in another folder."""
    return {
        key: str(Path(value).expanduser().resolve())
        if key in ("data", "corpus") and _is_path(value)
        else value
        for key, value in kwargs.items()
    }


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).expanduser().exists()


def register_with_skyrl() -> None:
    """Register the environment `toolgym`, which plays the rows that `export_rows` wrote."""
    from skyrl_gym.envs.registration import register, registry

    if SKYRL_ENV not in registry:
        register(SKYRL_ENV, "toolgym_trainer.bridges.skyrl_env:TaskEnv")


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: Mapping[str, Any] | None = None,
    **_: Any,
) -> float:
    """Grade one reply to a row that `export_rows` wrote. A failure of the verifier is raised."""
    with episode_of(extra_info) as (env, _messages, _info):
        return float(env.step(solution_str)[1])
