"""The agent loop: any policy, on any task, with each slot at its own pace."""

import asyncio
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from toolgym import ChatVectorEnv
from toolgym.chat.client import RequestRefusedError
from toolgym.errors import InfrastructureError, InputError, describe, require_count
from toolgym.verdict import finite_reward
from toolgym_agent.groups import score_group
from toolgym_agent.policies.base import Policy
from toolgym_agent.sampling import derive_seed
from toolgym_agent.trajectory import StopReason, Trajectory

logger = logging.getLogger(__name__)

_MIN_FAILURES_IN_A_ROW = 16
_in_use: weakref.WeakSet[ChatVectorEnv] = weakref.WeakSet()


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on an episode, beside the env's own. The token limits count sampled tokens."""

    max_reply_tokens: int = 512
    max_episode_tokens: int | None = None
    max_turns: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_count(name, value)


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
    indices = range(envs.num_envs) if tasks is None else tasks
    plan = [_Job(index, group, member) for group, index in enumerate(indices) for member in range(group_size)]
    player = _Player(envs, policy, budget or Budget(), seed, retries)
    waiting = iter(plan)
    finished: dict[_Job, Trajectory] = {}
    failure_limit = min(len(plan), max(_MIN_FAILURES_IN_A_ROW, 2 * envs.num_envs, 2 * group_size))
    scores_groups = getattr(envs.envs[0].unwrapped, "group_verifier", None) is not None
    failures_in_a_row = 0

    async def drive(slot: int) -> None:
        nonlocal failures_in_a_row
        for job in waiting:
            finished[job], failure = await player.play(slot, job)
            ended = [finished[job]]
            if scores_groups:
                members = [finished.get(_Job(job.index, job.group, member)) for member in range(group_size)]
                ended = [each for each in members if each] if all(members) else []
                failure = await score_group(envs.task_env, ended, retries) or failure
            if failure:
                failures_in_a_row += max(len(ended), 1)
            elif ended:
                failures_in_a_row = 0
            if on_episode:
                for episode in ended:
                    on_episode(episode)
            if failure and failures_in_a_row >= failure_limit:
                kind = InputError if isinstance(failure, InputError) else InfrastructureError
                count = f"{failures_in_a_row} episodes in a row" if failures_in_a_row > 1 else "the episode"
                raise kind(f"{count} failed: {describe(failure)}") from failure

    if envs in _in_use:
        raise InputError("another rollout is using this vector env; give each its own")
    _in_use.add(envs)
    try:
        async with asyncio.TaskGroup() as slots:
            for slot in range(min(envs.num_envs, len(plan))):
                slots.create_task(drive(slot))
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__
    finally:
        _in_use.remove(envs)
    episodes = [finished[job] for job in plan]
    if failed := [episode for episode in episodes if episode.stop is StopReason.ERROR]:
        logger.warning(
            "%d of %d episodes failed and have no score: %s", len(failed), len(plan), failed[0].reason
        )
    return episodes


@dataclass(frozen=True)
class _Job:
    index: int
    group: int
    member: int


class _EpisodeError(Exception):
    """A failure that concerns one episode, and need not end the rollout."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


@contextmanager
def _failing_the_episode(*kinds: type[Exception], unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except unless:
        raise
    except kinds as error:
        raise _EpisodeError(error) from error


@dataclass
class _Player:
    envs: ChatVectorEnv
    policy: Policy
    budget: Budget
    seed: int
    retries: int

    async def play(self, slot: int, job: _Job) -> tuple[Trajectory, Exception | None]:
        attempt = 0
        while True:
            episode = Trajectory(index=int(job.index), group=job.group, retries=attempt)
            try:
                await self._attempt(slot, job, episode)
            except _EpisodeError as error:
                self.envs.discard_slot(slot)
                if attempt == self.retries or isinstance(error.cause, InputError):
                    episode.stop, episode.reason = StopReason.ERROR, describe(error.cause)
                    return episode, error.cause
                attempt += 1
            else:
                return episode, None

    async def _attempt(self, slot: int, job: _Job, episode: Trajectory) -> None:
        with _failing_the_episode(Exception, unless=InputError):
            seed = episode.seed = derive_seed(self.seed, job.group)
            observation, info = await self.envs.reset_slot(slot, seed=seed, options={"index": job.index})
        episode.messages, episode.opening = list(observation), len(observation)
        episode.tools = info.get("tools", [])
        while episode.stop is None:
            await self._turn(
                slot, episode, derive_seed(self.seed, job.group, job.member, len(episode.rewards))
            )

    async def _turn(self, slot: int, episode: Trajectory, seed: int) -> None:
        budget = self.budget
        left = (
            None if budget.max_episode_tokens is None else budget.max_episode_tokens - episode.sampled_tokens
        )
        max_tokens = budget.max_reply_tokens if left is None else min(budget.max_reply_tokens, left)
        if max_tokens < 1:
            episode.stop = StopReason.EPISODE_LIMIT
            return
        with _failing_the_episode(InfrastructureError, RequestRefusedError):
            reply = await self.policy.reply(episode, max_tokens=max_tokens, seed=seed)
        episode.sampled_tokens += reply.tokens
        if reply.prompt is not None and reply.sample is not None:
            episode.add_tokens(reply.prompt, reply.sample)
        if (action := reply.action) is not None:
            episode.messages.append(
                {"role": "assistant", "content": action} if isinstance(action, str) else action
            )
        if reply.stop or action is None:
            episode.cut_off = action is not None
            episode.rewards += [0.0] * episode.cut_off
            out_of_budget = reply.stop is StopReason.REPLY_LIMIT and max_tokens < budget.max_reply_tokens
            episode.stop = StopReason.EPISODE_LIMIT if out_of_budget else reply.stop or StopReason.TURN_LIMIT
            return
        with _failing_the_episode(Exception):
            observation, reward, terminated, truncated, info = await self.envs.step_slot(slot, action)
            episode.rewards.append(finite_reward(reward, f"task {episode.index}"))
        episode.messages += observation
        episode.tool_calls += int(info.get("tool_calls", 0))
        episode.tool_errors += int(info.get("tool_errors", 0))
        episode.add_parts(info.get("parts", {}))
        episode.reason = str(info.get("reason", ""))
        if terminated:
            episode.stop = StopReason.DONE
        elif truncated or len(episode.rewards) == budget.max_turns:
            episode.stop = StopReason.TURN_LIMIT
