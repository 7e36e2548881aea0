"""Which draws are played: retiring solved tasks, and preferring those that are sometimes solved."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean

from toolgym_agent import Trajectory
from toolgym_agent.sampling import derive_seed
from toolgym_agent.scoring.intervals import FULL_REWARD
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.rollout.tasks import TaskPlan


class Curriculum:
    """It only passes over draws, so the plan's order stays. Its state changes between steps alone.

    `pass_rates` has each row's share of solved episodes in its latest group. Generated tasks never recur.
    """

    def __init__(self, recipe: Recipe, plan: TaskPlan, pass_rates: Mapping[str, float]) -> None:
        self.pass_rates = dict(pass_rates)
        self._seed, self._algorithm, self._plan = recipe.seed, recipe.algorithm, plan
        is_on = recipe.algorithm.retire_at is not None or recipe.algorithm.prefer_mixed > 1
        self._with_rows = {source.name for source in plan.sources if is_on and source.train_rows is not None}

    def accepts(self, number: int) -> bool:
        if not self._with_rows and not any(source.withheld for source in self._plan.sources):
            return True
        draw, algorithm = self._plan.draw(number), self._algorithm
        if draw.index in draw.source.withheld or ("train", draw.index) in draw.source.skipped:
            return False
        if (rate := self.pass_rates.get(_key(draw.source.name, draw.index))) is None:
            return True
        if algorithm.retire_at is not None and rate >= algorithm.retire_at:
            return False
        chance = random.Random(derive_seed(self._seed, "curriculum", number)).random()
        return 0 < rate < 1 or chance * algorithm.prefer_mixed < 1

    def record(self, group: Sequence[Trajectory]) -> None:
        solved = [episode.reward >= FULL_REWARD for episode in group if episode.reward is not None]
        if solved and group[0].task in self._with_rows:
            self.pass_rates[_key(group[0].task, group[0].index)] = fmean(solved)

    def metrics(self) -> dict[str, int]:
        if (threshold := self._algorithm.retire_at) is None:
            return {}
        return {"retired": sum(rate >= threshold for rate in self.pass_rates.values())}


def _key(task: str, index: int) -> str:
    return f"{task}/{index}"
