"""Playing a list of tasks to its end."""

import gc
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from toolgym import ChatVectorEnv
from toolgym.errors import InputError, require_count
from toolgym_agent.budget import Budget
from toolgym_agent.player import Player, all_of
from toolgym_agent.policies.base import Policy
from toolgym_agent.trajectory import StopReason, Trajectory

logger = logging.getLogger(__name__)

_MIN_FAILURES_IN_A_ROW = 16
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_in_use: weakref.WeakSet[ChatVectorEnv] = weakref.WeakSet()


async def rollout(
    envs: ChatVectorEnv,
    policy: Policy,
    tasks: Iterable[int] | None = None,
    *,
    group_size: int = 1,
    budget: Budget | None = None,
    seed: int = 0,
    retries: int = 2,
    on_episode: Callable[[Trajectory], None] | None = None,
) -> list[Trajectory]:
    """Play each task `group_size` times, and return the episodes in the order of the tasks.

    A game gives a trajectory for each seat that the policy played.

    An episode that fails is begun again in a new env, `retries` times, and is then left unscored. If all
    episodes fail, or many in a row, the last failure is raised.

    Args:
        tasks: Task indices. By default, one for each slot.
        seed: Decides the envs' seeds, which a group shares, and the sampling seeds, which all differ.
        on_episode: Called as each episode ends or, with a group verifier, once its group is scored.
    """
    if not isinstance(envs, ChatVectorEnv):
        raise InputError(
            f"rollout needs the vector env that gym.make_vec(id, n) gives by default, not {envs!r}"
        )
    require_count("group_size", group_size)
    require_count("retries", retries, minimum=0)
    indices = list(range(envs.num_envs) if tasks is None else tasks)
    limit = min(len(indices) * group_size, max(_MIN_FAILURES_IN_A_ROW, 2 * envs.num_envs, 2 * group_size))
    player = Player(
        envs, policy, budget or Budget(), retries=retries, failure_limit=limit, on_episode=on_episode
    )
    waiting = enumerate(indices)
    groups: dict[int, list[Trajectory]] = {}

    async def drive() -> None:
        for group, index in waiting:
            groups[group] = await player.play_group(index, group=group, size=group_size, seed=seed)

    if envs in _in_use:
        raise InputError("another rollout is using this vector env; give each its own")
    _in_use.add(envs)
    try:
        with _fewer_collections():
            await all_of(drive() for _ in range(min(envs.num_envs, len(indices))))
    finally:
        _in_use.remove(envs)
    episodes = [episode for group in range(len(indices)) for episode in groups[group]]
    if failed := [episode for episode in episodes if episode.stop is StopReason.ERROR]:
        logger.warning(
            "%d of %d episodes failed and have no score: %s", len(failed), len(episodes), failed[0].reason
        )
    return episodes


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Episodes in flight are many objects that live on, which Python would search again and again."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
