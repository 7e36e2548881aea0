"""Playing a run's tasks: all of a mix at once, so that the sampler batches them together."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from toolgym import InfrastructureError, ToolgymError
from toolgym_agent import Budget, Policy, Trajectory, rollout
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.task_plan import TaskPlan, TaskSource, naming

MAX_UNSCORED_STEPS = 3


class Player:
    def __init__(self, plan: TaskPlan, group_size: int, on_episode: Callable[[Trajectory], None]) -> None:
        self._plan = plan
        self._group_size = group_size
        self._on_episode = on_episode
        self._unscored_steps: Counter[str] = Counter()

    async def test(self, policy: Policy) -> list[Trajectory]:
        sources = self._plan.sources
        return await self._play(policy, [source.eval_tasks for source in sources], None)

    async def train(self, policy: Policy, step: int) -> list[Trajectory]:
        """A task of a mix may have only one group in a step, so one failed step does not end the run."""
        episodes = await self._play(policy, self._plan.tasks_at(step), step)
        scored = {episode.task for episode in episodes if episode.reward is not None}
        for name, episode in {episode.task: episode for episode in episodes}.items():
            self._unscored_steps[name] = 0 if name in scored else self._unscored_steps[name] + 1
            if not scored or self._unscored_steps[name] == MAX_UNSCORED_STEPS:
                raise InfrastructureError(f"mix.{name}: every episode failed: {episode.reason}")
        return episodes

    async def _play(
        self, policy: Policy, tasks: Sequence[Sequence[int]], step: int | None
    ) -> list[Trajectory]:
        try:
            async with asyncio.TaskGroup() as running:
                parts = [
                    running.create_task(self._play_source(source, policy, indices, step))
                    for source, indices in zip(self._plan.sources, tasks, strict=True)
                ]
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__
        episodes: list[Trajectory] = []
        for part in parts:
            earlier_groups = episodes[-1].group + 1 if episodes else 0
            for episode in part.result():
                episode.group += earlier_groups
            episodes += part.result()
        return episodes

    async def _play_source(
        self, source: TaskSource, policy: Policy, tasks: Sequence[int], step: int | None
    ) -> list[Trajectory]:
        group_size, ended = self._group_size if step else 1, []

        def on_episode(episode: Trajectory) -> None:
            episode.task = source.name
            ended.append(episode)
            self._on_episode(episode)

        try:
            with naming(source.name):
                return await rollout(
                    source.train_envs if step else source.eval_envs,
                    policy,
                    tasks,
                    group_size=group_size,
                    budget=Budget(**source.settings.model_dump(include=set(vars(Budget())))),
                    seed=derive_seed(source.seed, step or "eval"),
                    on_episode=on_episode,
                )
        except ToolgymError:
            if source.name and step and len(ended) == len(tasks) * group_size:  # `train` judges that
                return sorted(ended, key=lambda episode: episode.group)
            raise
