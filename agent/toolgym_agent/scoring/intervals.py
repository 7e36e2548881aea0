"""95% confidence intervals. Tasks are the unit, since one task's samples are not independent.

benchmarks/intervals.py measures how often each holds the true value.
"""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

FULL_REWARD = 1.0
Interval = tuple[float, float]
Groups = Sequence[Sequence[float]]  # each task's rewards

_Z95 = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
_PRIOR_SQUARES = 0.5  # as if two more tasks had each always passed or always failed


def mean_interval(groups: Groups) -> Interval | None:
    """For the mean over tasks of each task's mean reward."""
    means = [*map(statistics.fmean, groups)]
    if not _is_pass_fail(groups):
        return bootstrap_interval(means)
    return wilson_interval(statistics.fmean(means), _effective_count(means, sum(map(len, groups))))


def difference_interval(first: Groups, second: Groups) -> Interval | None:
    """For the mean of `second - first` over paired tasks. It is normal, once two extreme tasks are added.

    With one sample that passes or fails, those are -1 and 1, as in Bonett and Price's adjusted Wald interval.
    """
    changes = [statistics.fmean(b) - statistics.fmean(a) for a, b in zip(first, second, strict=True)]
    extremes, (least, most) = [min(changes), max(changes)], (-math.inf, math.inf)
    if _is_pass_fail([*first, *second]):
        largest = max(map(abs, changes)) or FULL_REWARD
        extremes, (least, most) = [-largest, largest], (-FULL_REWARD, FULL_REWARD)
    elif len(changes) < 2:
        return None
    values, mean = np.array([*changes, *extremes]), statistics.fmean(changes)
    centre, half = float(values.mean()), _Z95 * float(values.std(ddof=1)) / math.sqrt(len(values))
    return max(least, min(mean, centre - half)), min(most, max(mean, centre + half))


def wilson_interval(rate: float, count: float) -> Interval:
    """Unlike the normal interval, it keeps a width at rates of 0 and 1."""
    weight = _Z95**2 / count
    centre = (rate + weight / 2) / (1 + weight)
    half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))


def bootstrap_interval(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    rng, array = np.random.default_rng(0), np.asarray(values)
    means = [rng.choice(array, len(array)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def _effective_count(rates: Sequence[float], episodes: int) -> float:
    """How many independent episodes would give as steady a mean. With one sample each, it is the tasks."""
    mean, tasks = statistics.fmean(rates), len(rates)
    squares, most_squares = math.fsum((rate - mean) ** 2 for rate in rates), tasks * mean * (1 - mean)
    return min(tasks * (most_squares + _PRIOR_SQUARES) / (squares + _PRIOR_SQUARES), episodes)


def _is_pass_fail(groups: Iterable[Sequence[float]]) -> bool:
    return all(reward in (0.0, FULL_REWARD) for group in groups for reward in group)
