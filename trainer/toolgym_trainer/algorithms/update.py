"""One update: advantages, then any KL term, then the loss and a step."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from toolgym.errors import InputError, describe
from toolgym_agent import Branch, Trajectory
from toolgym_trainer.algorithms import advantages
from toolgym_trainer.algorithms.data import to_datum, token_weights, turn_starts, with_shared_ratio
from toolgym_trainer.backend import AdamParams, Datum, Model, Scorer
from toolgym_trainer.metrics import gap_metrics
from toolgym_trainer.naming import find_function
from toolgym_trainer.recipe import Recipe

LOSS_INPUTS = ("logprobs", "advantages", "weights")


@dataclass(eq=False)
class _Row:
    """A branch on its way to being a datum. The lists have a number for each sampled token."""

    episode: int
    branch: Branch
    weight: float
    advantages: list[float] = field(default_factory=list)
    value_inputs: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Updater:
    recipe: Recipe
    model: Model
    reference: Scorer | None = None

    def __post_init__(self) -> None:
        self._algorithm = self.recipe.algorithm

    async def update(self, episodes: Sequence[Trajectory]) -> tuple[dict[str, Any], set[int]]:
        """Return metrics, and the groups that were trained on. Unscored episodes count as absent."""
        episodes = [episode for episode in episodes if episode.reward is not None and episode.branches]
        reply_budget = max(task.max_reply_tokens for task in self.recipe.tasks.values())
        weights = token_weights(episodes, self._algorithm.average, reply_budget)
        rows = [
            _Row(number, branch, weights[number])
            for number, episode in enumerate(episodes)
            for branch in episode.branches
        ]
        metrics = await self._estimate(episodes, rows) | await self._add_kl(rows)
        trained = [row for row in rows if any(row.advantages) or row.value_inputs]
        groups = {episodes[row.episode].group for row in trained}
        return metrics | await (self._step(trained) if trained else self._measure_gap(rows[:1])), groups

    async def _estimate(self, episodes: list[Trajectory], rows: list[_Row]) -> dict[str, float]:
        name = self._algorithm.advantages
        if name == "gae":
            return await self._estimate_with_critic(episodes, rows)
        constant = {"zero": 0.0, "one": 1.0}.get(name)
        scores = episode_advantages(episodes, name) if constant is None else [constant] * len(episodes)
        for row in rows:
            row.advantages = [scores[row.episode]] * len(row.branch.positions)
        return {}

    async def _estimate_with_critic(self, episodes: list[Trajectory], rows: list[_Row]) -> dict[str, float]:
        algorithm = self._algorithm
        values: list[list[float]] = [[] for _ in episodes]
        for row, found in zip(
            rows, await self.model.values([to_datum(row.branch) for row in rows]), strict=True
        ):
            values[row.episode] += [found[place] for place in turn_starts(row.branch)]
        raw = [
            advantages.gae(episode.rewards, each, algorithm.gamma, algorithm.gae_lambda)
            for episode, each in zip(episodes, values, strict=True)
        ]
        standardised, turns = advantages.reinforce_pp(raw), sum(map(len, raw))
        for row in rows:
            own, starts = row.episode, set(turn_starts(row.branch))
            row.advantages = [standardised[own][turn] for turn in row.branch.turns]
            row.value_inputs = {
                "returns": [raw[own][turn] + values[own][turn] for turn in row.branch.turns],
                "value_weights": [
                    algorithm.value_weight / turns * (place in starts) for place in range(len(row.advantages))
                ],
            }
        return {"value_loss": fmean(each**2 for episode in raw for each in episode)} if rows else {}

    async def _add_kl(self, rows: list[_Row]) -> dict[str, float]:
        if not self.reference or not rows:
            return {}
        own, theirs = await self._logprobs(self.model, rows), await self._logprobs(self.reference, rows)
        for row, *pair in zip(rows, own, theirs, strict=True):
            pulls = advantages.kl_advantages(pair[0], pair[1], self._algorithm.kl)
            row.advantages = [each + pull for each, pull in zip(row.advantages, pulls, strict=True)]
        return {"kl": (sum(map(sum, own)) - sum(map(sum, theirs))) / sum(map(len, own))}

    async def _step(self, rows: list[_Row]) -> dict[str, Any]:
        algorithm = self._algorithm
        data = [
            self._datum(row, sampled) for row, sampled in zip(rows, await self._sampled(rows), strict=True)
        ]
        output = await self.model.forward_backward(
            data, algorithm.loss, algorithm.loss_settings, temperature=self._temperature
        )
        grad_norm = await self.model.optim_step(AdamParams(**self.recipe.optimizer.model_dump()))
        gaps = gap_metrics([row.branch.logprobs for row in rows], output.logprobs)
        return {"loss": output.loss, "grad_norm": grad_norm, **gaps}

    async def _measure_gap(self, rows: list[_Row]) -> dict[str, Any]:
        """With nothing to learn there is no update, and one episode is enough for this."""
        gaps = gap_metrics([row.branch.logprobs for row in rows], await self._logprobs(self.model, rows))
        return {"loss": 0.0, "grad_norm": 0.0, **gaps}

    async def _sampled(self, rows: list[_Row]) -> list[list[float]]:
        """The loss's input `logprobs`. GSPO's ratio is an episode's, and the loss sees single branches."""
        sampled = {row: row.branch.logprobs for row in rows}
        if self._algorithm.loss == "gspo":
            by_episode = defaultdict(list)
            for row in rows:
                by_episode[row.episode].append(row)
            branched = [own for own in by_episode.values() if len(own) > 1]
            current = iter(await self._logprobs(self.model, [row for own in branched for row in own]))
            for own in branched:
                shifted = with_shared_ratio([sampled[row] for row in own], [next(current) for _ in own])
                sampled.update(zip(own, shifted, strict=True))
        return list(sampled.values())

    def _datum(self, row: _Row, sampled: list[float]) -> Datum:
        inputs = {
            "logprobs": sampled,
            "advantages": [each * row.weight for each in row.advantages],
            "weights": [row.weight] * len(row.advantages),
            **row.value_inputs,
        }
        exact = self.recipe.sampler.name == "builtin" and not self.recipe.rollout.staleness
        return to_datum(row.branch, inputs, on_policy=exact)

    async def _logprobs(self, scorer: Scorer, rows: list[_Row]) -> list[list[float]]:
        return await scorer.forward([to_datum(row.branch) for row in rows], temperature=self._temperature)

    @property
    def _temperature(self) -> float:
        return 1.0 if self._algorithm.episodes else self.recipe.temperature


def episode_advantages(episodes: Sequence[Trajectory], name: str) -> list[float]:
    """Apply a named or `module:attr` estimator to scored episodes."""
    groups: dict[int, list[float]] = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode.reward or 0.0)
    estimator = find_function("advantage estimator", name, advantages.ESTIMATORS)
    try:
        results = [
            [float(each) for each in group] for group in estimator([[*each] for each in groups.values()])
        ]
    except Exception as error:  # the user's own function
        raise InputError(f"the advantage estimator {name} failed: {describe(error)}") from error
    finite = all(math.isfinite(each) for group in results for each in group)
    if not finite or [*map(len, results)] != [*map(len, groups.values())]:
        raise InputError(
            f"the advantage estimator {name} must return a finite number for each reward of each group"
        )
    by_group = dict(zip(groups, map(iter, results), strict=True))
    return [next(by_group[episode.group]) for episode in episodes]
