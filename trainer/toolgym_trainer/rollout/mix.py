"""Sending each of a run's groups to its task's `Player`."""

import dataclasses
from collections.abc import Callable
from itertools import count

from toolgym.concurrency import all_of
from toolgym_agent import Budget, Policy, StopReason, Trajectory
from toolgym_agent.failures import give_up
from toolgym_agent.rollouts import Player
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.rollout.strict import StrictVerifier
from toolgym_trainer.rollout.tasks import TaskPlan, TaskSource, naming


class Mix:
    """All tasks of a run play at once, so that the sampler batches them together. Often there is only one."""

    def __init__(
        self,
        plan: TaskPlan,
        policy: Policy,
        group_size: int,
        on_episode: Callable[[Trajectory], None],
        model: str = "",
    ) -> None:
        self._plan = plan
        self._group_size, self._model = group_size, model
        self._on_episode = on_episode
        self._players = {
            source.name: Player(source.train_envs, policy, _budget(source), on_episode=self._reporter(source))
            for source in plan.sources
        }
        self._strict = {source.name: StrictVerifier(source) for source in plan.sources}

    async def play_group(self, number: int) -> list[Trajectory]:
        draw = self._plan.draw(number)
        episodes = await self._play(draw.source.name, draw.index, draw.group, self._group_size, draw.seed)
        _note_skips(draw.source, "train", episodes)
        return episodes

    async def play_one_of_each(self) -> list[Trajectory]:
        """For a dry run, in which any failure is raised."""
        episodes = []
        for source in self._plan.sources:
            usable = (row for row in map(source.task_at, count()) if ("train", row) not in source.skipped)
            episodes += await self._play(name := source.name, next(usable), 0, 1, source.seed)
            if failure := self._players[name].failures.last or self._strict[name].failure:
                with naming(name):
                    give_up("the episode", failure)
        return episodes

    async def evaluate(self, policy: Policy, name: str = "") -> list[Trajectory]:
        """Play the run's own evaluation tasks, or the named one of `eval.sets`."""
        sources = [each for each in self._plan.eval_sets if each.name == name] or self._plan.sources
        section = "eval.sets" if name else "mix"
        parts = await all_of(self._evaluate(source, policy, section) for source in sources)
        episodes = [episode for part in parts for episode in part]
        groups: dict[tuple[str, int], int] = {}
        for episode in episodes:
            episode.group = groups.setdefault((episode.task, episode.group), len(groups))
            episode.task = "" if name else episode.task
        return episodes

    def check_batch(self, episodes: list[Trajectory]) -> None:
        scored = any(episode.stop is not StopReason.ERROR for episode in episodes)
        for name, player in self._players.items():
            if own := [episode for episode in episodes if episode.task == name]:
                with naming(name):
                    player.failures.check_batch(own, others_scored=scored)

    async def _play(self, name: str, index: int, group: int, size: int, seed: int) -> list[Trajectory]:
        with naming(name):
            episodes = await self._players[name].play_group(index, group=group, size=size, seed=seed)
        await self._strict[name].judge(episodes)
        return episodes

    async def _evaluate(self, source: TaskSource, policy: Policy, section: str) -> list[Trajectory]:
        budget = _budget(source)
        if budget.unfinished == "skip":  # a score that left them out would rise as more were cut off
            budget = dataclasses.replace(budget, unfinished="lowest")
        player = Player(source.eval_envs, policy, budget, on_episode=self._reporter(source))
        with naming(source.name, section):
            episodes = await player.play_batch(
                dict(enumerate(source.eval_tasks)), self._plan.eval_samples, derive_seed(source.seed, "eval")
            )
            _note_skips(source, "eval", episodes)
            player.check_whole_job(episodes)
        return episodes

    def _reporter(self, source: TaskSource) -> Callable[[Trajectory], None]:
        def report(episode: Trajectory) -> None:
            episode.task, episode.task_id, episode.model = source.name, source.settings.id, self._model
            self._on_episode(episode)

        return report


def _note_skips(source: TaskSource, split: str, episodes: list[Trajectory]) -> None:
    if reasons := {own.index: own.reason for own in episodes if own.stop is StopReason.SKIPPED}:
        source.skip(split, reasons)


def _budget(source: TaskSource) -> Budget:
    return Budget(**source.settings.model_dump(include=set(vars(Budget()))))
