"""GRPO, from Shao et al. (2024), "DeepSeekMath": an episode is as good as it is better than its group."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from toolgym_agent import Trajectory
from toolgym_trainer.backend import Datum

_TIE_TOLERANCE = 1e-9  # 0.1 + 0.2 against 0.3 is rounding, not a preference


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """Standardise one group's rewards. Ties give exact zeros, and None counts as absent."""
    scored = [reward for reward in rewards if reward is not None]
    if not scored or math.isclose(min(scored), max(scored), rel_tol=_TIE_TOLERANCE, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.mean(scored), statistics.pstdev(scored)
    return [0.0 if reward is None else (reward - mean) / deviation for reward in rewards]


def advantages(episodes: Sequence[Trajectory]) -> list[float]:
    groups: dict[int, list[float | None]] = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode.reward)
    by_group = {group: iter(group_advantages(rewards)) for group, rewards in groups.items()}
    return [next(by_group[episode.group]) for episode in episodes]


def training_data(episodes: Sequence[Trajectory], advantages: Sequence[float]) -> list[Datum]:
    """Return a datum for each branch that has an advantage, scaled so that the summed loss is a token mean.

    The mean is over every scored episode's sampled tokens. So leaving out those with no advantage, and how
    an episode is cut into branches or a batch into pieces, all leave the gradient as it is.
    """
    scored = (episode for episode in episodes if episode.reward is not None)
    total = sum(len(branch.positions) for episode in scored for branch in episode.branches)
    return [
        Datum(
            branch.tokens,
            branch.positions,
            {"logprobs": branch.logprobs, "advantages": [advantage / total] * len(branch.positions)},
        )
        for episode, advantage in zip(episodes, advantages, strict=True)
        if advantage
        for branch in episode.branches
    ]
