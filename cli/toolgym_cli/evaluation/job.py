"""Playing one model on one task, from whatever is saved of it."""

import dataclasses
import os
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, TextIO

from toolgym import ChatVectorEnv, InputError
from toolgym.data.sources import warn_of_bad_rows
from toolgym.registry import open_test_task
from toolgym_agent import Policy, Scores, StopReason, TokenPolicy, Trajectory, score
from toolgym_agent.rollouts import Player
from toolgym_agent.storage import write_episodes
from toolgym_cli.evaluation.saved import saved_eval
from toolgym_cli.evaluation.suite import ModelSettings, TaskSettings
from toolgym_cli.policies import open_policy
from toolgym_cli.terminal import progress_bars
from toolgym_trainer.rollout.preflight import check_tasks
from toolgym_trainer.run.folder import model_location
from toolgym_trainer.run.signals import Stop

_GENERATED_TASKS = 64


def open_envs(task: TaskSettings) -> closing[ChatVectorEnv]:
    return closing(
        open_test_task(task.id, task.concurrency, {"slot_timeout": task.env_timeout} | task.kwargs)
    )


class Policies(AsyncExitStack):
    """One model's policy for each task. Its weights load once, when the first task needs them."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self._settings = settings
        self._local: TokenPolicy | None = None

    async def open(self, temperature: float, envs: ChatVectorEnv, tasks: list[int]) -> Policy:
        if local := self._local:
            await check_tasks(envs, tasks, local.renderer, local.context_length)
            return dataclasses.replace(local, temperature=temperature)
        own = self._settings
        if "api_key_env" in own.model_fields_set and own.base_url and own.api_key_env not in os.environ:
            raise InputError(f"the environment variable {own.api_key_env} is not set")
        policy = await self.enter_async_context(
            open_policy(
                own.model,
                own.base_url,
                temperature,
                own.timeout,
                own.body,
                envs,
                tasks,
                own.image_kwargs,
                own.api_key_env,
            )
        )
        self._local = policy if isinstance(policy, TokenPolicy) else None
        return policy


@dataclasses.dataclass
class Job:
    """`name` is the task's in a suite. `episodes` grows as it plays, so a stopped job has a score too."""

    model: ModelSettings
    task: TaskSettings
    envs: ChatVectorEnv
    out: Path | None
    name: str = ""
    episodes: list[Trajectory] = dataclasses.field(default_factory=list)
    is_done: bool = False

    @property
    def indices(self) -> range:
        wanted, rows = self.task.tasks, self.envs.task_env.num_tasks
        return range((wanted or _GENERATED_TASKS) if rows is None else min(wanted or rows, rows))

    @property
    def has_score(self) -> bool:
        return any(episode.reward is not None for episode in self.episodes)

    @property
    def has_failures(self) -> bool:
        return not self.is_done or any(episode.stop is StopReason.ERROR for episode in self.episodes)

    async def play(self, policies: Policies, resume: bool, stop: Stop) -> None:
        with saved_eval(self.out, resume, self._record(), self.envs.task_env, self.indices) as (kept, file):
            self.episodes = kept
            done = {episode.index for episode in kept}
            if left := [index for index in self.indices if index not in done]:
                policy = await policies.open(self.task.sampling_temperature, self.envs, left)
                await self._play(policy, left, file, stop)
        self.is_done = True

    def scores(self) -> Scores:
        scores = score(sorted(self.episodes, key=lambda episode: (episode.index, episode.member)))
        return dataclasses.replace(scores, missing_tasks=len(self.indices) - scores.tasks)

    def result(self) -> dict[str, Any]:
        """What --json prints. It also warns of the rows that were left out."""
        skipped = {own.index: own.reason for own in self.episodes if own.stop is StopReason.SKIPPED}
        warn_of_bad_rows(skipped, self.name or "the evaluation")
        return dataclasses.asdict(self.scores()) | {"skipped": sorted(skipped), "partial": not self.is_done}

    async def _play(self, policy: Policy, left: list[int], file: TextIO | None, stop: Stop) -> None:
        def on_episode(episode: Trajectory) -> None:
            episode.task, episode.task_id, episode.model = self.name, self.task.id, self.model.model
            self.episodes.append(episode)
            bars.advance(bar)
            if file:
                write_episodes(file, [episode])

        player, samples = (
            Player(self.envs, policy, self.task.budget(), on_episode=on_episode),
            self.task.samples,
        )
        player.expect_only(self.indices)
        with progress_bars() as bars, stop.listening():
            bar = bars.add_task("episodes", total=len(self.indices) * samples, completed=len(self.episodes))
            await stop.unless_stopped(
                player.play_batch({index: index for index in left}, samples, self.task.seed)
            )
        player.check_whole_job(self.episodes)

    def _record(self) -> dict[str, Any]:
        """What a resume may not change. A run's folder stands for other weights once it has gone on."""
        model, task = self.model, self.task
        return {
            "task": task.id,
            "arguments": task.kwargs,
            "model": model.model,
            "weights": model.model if model.base_url else model_location(model.model),
            "body": model.body,
            "samples": task.samples,
            "image_kwargs": model.image_kwargs,
            "temperature": task.sampling_temperature,
            "seed": task.seed,
            **dataclasses.asdict(task.budget()),
        }
