"""Registering tasks with Gymnasium, finding task packs, and making a task from what a user typed."""

import importlib
import importlib.metadata
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from toolgym.data.load import share_rows
from toolgym.errors import InputError, describe, suggestion
from toolgym.vector.env import ChatVectorEnv

PACK_GROUP = "toolgym.tasks"
_VECTOR_ENTRY_POINTS = "toolgym.vector.by_id:"
_ARGUMENT_CLASH = re.compile(r"got multiple values for (?:keyword )?argument '(\w+)'")
_MAKE_ARGUMENTS = ("max_episode_steps", "disable_env_checker", "slot_wrappers", "max_threads", "slot_timeout")


def register(
    id: str,
    entry_point: str | Callable[..., gym.Env[Any, Any]] = "toolgym:ChatEnv",
    *,
    nondeterministic: bool = False,
    max_episode_steps: int | None = None,
    **kwargs: Any,
) -> None:
    """Make a task available to `gym.make`, `gym.make_vec` and every command.

    Args:
        id: Such as `me/Reverse-v0`.
        entry_point: A subclass of `ChatEnv`, or its `module:name`, which is imported on first use.
        nondeterministic: Whether the same seed and actions may give another episode.
        max_episode_steps: For Gymnasium's `TimeLimit` wrapper.
        **kwargs: The env's default arguments, such as `data`, `verifier` and `tools`.
    """
    if isinstance(entry_point, gym.Env):
        raise InputError(f"register {id} with the class or function that makes its env, and not with one env")
    share_rows(kwargs)
    gym.register(
        id,
        entry_point,
        vector_entry_point=_VECTOR_ENTRY_POINTS + id,
        nondeterministic=nondeterministic,
        max_episode_steps=max_episode_steps,
        kwargs=kwargs,
    )


def load_packs() -> None:
    """Import every installed task pack. A broken one only warns."""
    for pack in importlib.metadata.entry_points(group=PACK_GROUP):
        try:
            importlib.import_module(pack.module)
        except Exception as error:  # noqa: BLE001  one pack must not take down the others
            warnings.warn(
                f"the task pack {pack.name} ({pack.module}) failed: {describe(error)}", stacklevel=2
            )


def task_specs() -> dict[str, EnvSpec]:
    """Return the tasks that `register` has seen, by id."""
    ours = (
        spec
        for spec in gym.registry.values()
        if str(spec.vector_entry_point).startswith(_VECTOR_ENTRY_POINTS)
    )
    return {spec.id: spec for spec in ours}


def import_tasks(module: str) -> None:
    """Import the `module` of a `module:id`."""
    if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
        raise InputError(f"{module} is not a module's name: for the file mine.py, write mine")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"cannot import {module}: {error}") from error


def open_task(env_id: str, num_envs: int, kwargs: Mapping[str, Any]) -> ChatVectorEnv:
    """Make a vector env from an id or `module:id`, with one clear line for an unknown id or argument."""
    spec = _find_task(env_id)
    if (known := _argument_names(spec)) is not None:
        for key in sorted(kwargs.keys() - {*known, *_MAKE_ARGUMENTS}):
            raise InputError(f"{spec.id} takes no argument {key}; {suggestion(key, known)}")
    try:
        return ChatVectorEnv(spec.id, num_envs, **kwargs)
    except TypeError as error:
        if clash := _ARGUMENT_CLASH.search(str(error)):
            raise InputError(f"{spec.id} sets {clash[1]} itself, so it cannot be given") from error
        raise


def open_test_task(env_id: str, num_envs: int, kwargs: Mapping[str, Any]) -> ChatVectorEnv:
    """Like `open_task`, but a task that has splits serves the test split, unless `kwargs` names one."""
    known = _argument_names(_find_task(env_id))
    takes_split = known is None or "split" in known
    envs = open_task(env_id, num_envs, {"split": "test", **kwargs} if takes_split else kwargs)
    if envs.task_env.has_splits and envs.task_env.split != kwargs.get("split", "test"):
        envs.close()
        raise InputError(f"{env_id} cannot serve its test split: its __init__ must pass split= on to ChatEnv")
    return envs


def env_creator(spec: EnvSpec) -> Any:
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def _find_task(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_tasks(module)
    specs = task_specs()
    if name in gym.registry and name not in specs:
        raise InputError(f"{name} is not a chat task: register it with toolgym.register")
    if name not in specs:
        raise InputError(f"there is no task {name}; {suggestion(name, specs)}")
    return specs[name]


def _argument_names(spec: EnvSpec) -> set[str] | None:
    """Follow `**kwargs` up a class's bases. None means that any name might do."""
    creator = env_creator(spec)
    initialisers = [creator]
    if inspect.isclass(creator):
        initialisers = [vars(base)["__init__"] for base in creator.__mro__ if "__init__" in vars(base)]
    names = set()
    for initialiser in initialisers:
        parameters = inspect.signature(initialiser).parameters.values()
        names |= {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            return names - {"self"}
    return None
