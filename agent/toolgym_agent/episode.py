"""The agent loop: one episode of any task, with any policy."""

import asyncio
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from toolgym import ChatVectorEnv
from toolgym.chat.calls import read_calls, with_sound_calls
from toolgym.chat.client import RequestRefusedError
from toolgym.chat.messages import Action, Message
from toolgym.errors import BadRowError, InfrastructureError, InputError
from toolgym.interface import Info, Traits
from toolgym.vector.slot import StepResult
from toolgym.verdict import finite_reward
from toolgym_agent.budget import NOTICE, Budget, Window
from toolgym_agent.failures import RetryableError
from toolgym_agent.policies.base import Policy, Reply
from toolgym_agent.policies.tokens import TokenPolicy
from toolgym_agent.sampling import derive_seed
from toolgym_agent.trajectory import FORFEITS, StopReason, Trajectory
from toolgym_agent.transcript import Transcript


@dataclass
class Setup:
    """What the episodes on one vector env share."""

    envs: ChatVectorEnv
    policy: Policy
    budget: Budget

    def __post_init__(self) -> None:
        if tokens := self.budget.max_thinking_tokens:
            if not isinstance(self.policy, TokenPolicy):
                raise InputError(
                    "max_thinking_tokens needs a model that is sampled by tokens, and no endpoint"
                )
            self.policy = dataclasses.replace(self.policy, max_thinking_tokens=tokens)
        self.window = Window(self.policy, self.budget)
        self.traits = Traits.of(self.envs.envs[0])
        for env in self.envs.envs if self.traits.runs_a_program else ():
            if hasattr(env.unwrapped, "_counts_with"):  # an agent may ask how long a prompt is
                env.unwrapped._counts_with = self.policy if isinstance(self.policy, TokenPolicy) else None
        # An env that runs an agent's code enforces `max_seconds` itself, to leave out the verifier's time.
        self.env_keeps_time = self.traits.runs_a_program and self.budget.max_seconds is not None


@dataclass(frozen=True)
class Job:
    """Member `member` of group `group`, on task `index`. The group shares its env's seed."""

    index: int
    group: int
    member: int
    seed: int


class Episode:
    """One attempt at a job, on one slot. A game has a transcript for each agent, and other tasks have one."""

    def __init__(self, setup: Setup, slot: int, job: Job, retries: int) -> None:
        self._setup, self._slot, self._job, self._retries = setup, slot, job, retries
        self._seed = derive_seed(job.seed, job.group)
        self._transcripts: dict[str, Transcript] = {}
        self._unpaid: dict[str, float] = defaultdict(float)
        self._info: Info = {}
        self._agent = ""
        self._is_game = False
        self._turns = 0
        self._env_seconds = 0.0
        self._reason = ""

    async def play(self) -> list[Trajectory]:
        """Ask the policy and step the env, until either ends the episode."""
        setup = self._setup
        limits = {"max_seconds": setup.budget.max_seconds} if setup.env_keeps_time else {}
        try:
            options = {"index": self._job.index, **limits}
            observation, info = await setup.envs.reset_slot(self._slot, seed=self._seed, options=options)
            self._observe(observation, cast(Info, info))
            self._is_game = "forfeit_reward" in info or bool(self._agent)
        except Exception as error:
            if isinstance(error, InputError) and not isinstance(error, BadRowError):
                raise
            raise RetryableError(error) from error
        while not (stop := await self._turn()):
            pass
        if stop in FORFEITS:
            self._pay({self._agent: self._info.get("forfeit_reward", 0.0)})
        if self._is_unfinished(stop):
            rule, episode = setup.budget.unfinished, self._speaker.episode
            named = "fixed" if not isinstance(rule, str) else "skip" if rule == "skip" else "lowest"
            episode.unfinished = episode.unfinished or named
        return self.end(stop, self._reason)

    @property
    def has_begun(self) -> bool:
        return self._turns > 0

    def end(self, stop: StopReason, reason: str) -> list[Trajectory]:
        """Return a trajectory for each agent that moved."""
        episodes = [transcript.episode for transcript in self._transcripts.values() or [self._speaker]]
        for episode in episodes:
            episode.stop, episode.reason = stop, reason
            # A summary belongs to the turn after it, which a limit may have prevented.
            episode.branches = [each for each in episode.branches if each.turns[:1] != [len(episode.rewards)]]
        return [episode for episode in episodes if episode.rewards] or episodes[:1]

    async def _turn(self) -> StopReason | None:
        speaker = self._speaker
        try:
            reply = await self._ask()
        except (InfrastructureError, RequestRefusedError, BadRowError) as error:
            raise RetryableError(error) from error
        if reply.action is None:
            return reply.stop or StopReason.TURN_LIMIT
        env_hears_it = reply.stop is StopReason.REPLY_LIMIT and self._setup.traits.hears_cut_off_replies
        message = speaker.say(reply, marked=env_hears_it)
        if self._agent and "state" in self._info:
            speaker.episode.states.append(self._info["state"])
        self._turns += 1
        speaker.episode.rewards[-1] += self._unpaid.pop(self._agent, 0.0)
        action = message if env_hears_it else reply.action
        if self._setup.traits.counts_tokens and reply.tokens:
            action = message | {"tokens": reply.tokens}
        if reply.stop and not env_hears_it:
            speaker.episode.cut_off = True
            is_answer = not (speaker.thread.tools and read_calls(message))
            if self._setup.budget.unfinished == "grade" and is_answer:
                is_graded = await self._step(action) is StopReason.DONE
                speaker.episode.unfinished = "grade" * is_graded
            return reply.stop
        return await self._step(action)

    def _is_unfinished(self, stop: StopReason) -> bool:
        """A game has its forfeit instead. A task that pays by the turn may well end at its turn limit."""
        if stop is StopReason.DONE or self._is_game:
            return False
        episode = self._speaker.episode
        was_paid = max(episode.rewards, default=0) > 0
        return stop is not StopReason.TURN_LIMIT or not was_paid or episode.messages[-1]["role"] == "tool"

    async def _ask(self) -> Reply:
        """Get a reply within the tightest token limit. If it is cut off, its `stop` names that limit."""
        setup, budget, speaker, job = self._setup, self._setup.budget, self._speaker, self._job
        seed = derive_seed(job.seed, job.group, job.member, self._turns)
        reply_tokens = min(budget.max_reply_tokens, self._info.get("max_tokens") or budget.max_reply_tokens)
        limits = {StopReason.REPLY_LIMIT: reply_tokens}
        if budget.notice_at and speaker.can_be_notified and self._share_left() <= budget.notice_at + 1e-9:
            speaker.notify(NOTICE)
        if (room := await setup.window.make_room(speaker, reply_tokens, seed)) is not None:
            limits[StopReason.CONTEXT_FULL] = room
        if budget.max_episode_tokens is not None:
            limits[StopReason.EPISODE_LIMIT] = budget.max_episode_tokens - speaker.episode.sampled_tokens
        tightest = min(limits, key=limits.__getitem__)
        if limits[tightest] < 1:
            return Reply(None, stop=tightest)
        reply = await setup.policy.reply(speaker.view(), max_tokens=limits[tightest], seed=seed)
        if isinstance(reply.action, dict) and reply.sample is None:  # a renderer's calls are sound already
            reply = dataclasses.replace(reply, action=with_sound_calls(reply.action))
        return dataclasses.replace(reply, stop=tightest) if reply.stop is StopReason.REPLY_LIMIT else reply

    def _share_left(self) -> float:
        """Of the tightest limit. Before the last turn, nothing is left."""
        setup, budget = self._setup, self._setup.budget
        turns = min(
            budget.max_turns or math.inf, getattr(setup.envs.envs[0].unwrapped, "max_turns", math.inf)
        )
        return min(
            setup.window.share_left(self._speaker),
            1 - self._speaker.episode.sampled_tokens / (budget.max_episode_tokens or math.inf),
            0.0 if self._turns + 1 == turns else 1 - self._turns / turns,
        )

    async def _step(self, action: Action) -> StopReason | None:
        try:
            return await self._step_and_record(action)
        except Exception as error:
            raise RetryableError(error) from error

    async def _step_and_record(self, action: Action) -> StopReason | None:
        budget, episode, started = self._setup.budget, self._speaker.episode, time.monotonic()
        if not (result := await self._step_in_time(action)):
            return StopReason.TIME_LIMIT
        self._env_seconds += time.monotonic() - started
        observation, reward, terminated, truncated, info = *result[:4], cast(Info, result[4])
        self._pay({**(info.get("rewards", {}) if self._agent else {}), self._agent: float(reward)})
        episode.tool_calls += int(info.get("tool_calls", 0))
        episode.tool_errors += int(info.get("tool_errors", 0))
        episode.add_parts(info.get("parts", {}))
        self._reason = str(info.get("reason", ""))
        self._observe(observation, info)
        if terminated:
            return StopReason.DONE
        if info.get("out_of_time"):
            return StopReason.TIME_LIMIT
        if truncated or self._turns == budget.max_turns:
            return StopReason.TURN_LIMIT
        return StopReason.TIME_LIMIT if self._env_seconds >= (budget.max_seconds or math.inf) else None

    async def _step_in_time(self, action: Action) -> StepResult | None:
        """Return None if tool calls outlast the budget. A slow verifier is not the model's fault."""
        setup, speaker, seconds = self._setup, self._speaker, self._setup.budget.max_seconds
        step = setup.envs.step_slot(self._slot, action)
        if seconds is None or setup.env_keeps_time:
            return await step
        calls_tools = speaker.thread.tools and read_calls(speaker.episode.messages[-1])
        try:
            async with asyncio.timeout(seconds - self._env_seconds if calls_tools else None) as deadline:
                return await step
        except TimeoutError:
            if not deadline.expired():
                raise
        return None

    def _observe(self, observation: list[Message], info: Info) -> None:
        self._info, self._agent = info, info.get("seat", self._agent)  # a game's last step names no agent
        self._speaker.hear(observation, info.get("conversation"), info.get("tools", []), info.get("stop"))

    def _pay(self, rewards: Mapping[str, float]) -> None:
        """Add each agent's reward to its latest turn, or hold it for its first."""
        for agent, reward in rewards.items():
            self._unpaid[agent] += finite_reward(reward, f"task {self._job.index}")
            if agent in self._transcripts and (own := self._transcripts[agent].episode.rewards):
                own[-1] += self._unpaid.pop(agent)

    @property
    def _speaker(self) -> Transcript:
        if self._agent not in self._transcripts:
            job = self._job
            episode = Trajectory(index=int(job.index), group=job.group, member=job.member, seat=self._agent)
            episode.seed, episode.retries = self._seed, self._retries
            self._transcripts[self._agent] = Transcript(episode)
        return self._transcripts[self._agent]
