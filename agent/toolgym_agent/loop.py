"""The agent loop: one episode of any task, with any policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from toolgym import ChatVectorEnv
from toolgym.chat.client import RequestRefusedError
from toolgym.errors import InfrastructureError, InputError, describe, require_count
from toolgym.verdict import finite_reward
from toolgym_agent.policies.base import Policy
from toolgym_agent.sampling import derive_seed
from toolgym_agent.trajectory import StopReason, Trajectory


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


@dataclass(frozen=True)
class Job:
    index: int
    group: int
    member: int
    seed: int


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
class EpisodeLoop:
    envs: ChatVectorEnv
    policy: Policy
    budget: Budget
    retries: int

    async def play(self, slot: int, job: Job) -> tuple[Trajectory, Exception | None]:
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

    async def _attempt(self, slot: int, job: Job, episode: Trajectory) -> None:
        with _failing_the_episode(Exception, unless=InputError):
            seed = episode.seed = derive_seed(job.seed, job.group)
            observation, info = await self.envs.reset_slot(slot, seed=seed, options={"index": job.index})
        episode.messages, episode.opening = list(observation), len(observation)
        episode.tools = info.get("tools", [])
        while episode.stop is None:
            await self._turn(
                slot, episode, derive_seed(job.seed, job.group, job.member, len(episode.rewards))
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
