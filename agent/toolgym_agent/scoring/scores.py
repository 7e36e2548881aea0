"""What a set of episodes says about a policy."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from toolgym.errors import InputError
from toolgym_agent.scoring.intervals import FULL_REWARD, mean_interval
from toolgym_agent.trajectory import Trajectory, by_agent


@dataclass(frozen=True)
class Scores:
    """Unscored episodes count in `unscored` and `stops`, and nowhere else.

    Attributes:
        mean: The mean over tasks of each task's mean reward.
        interval: Its 95% confidence interval. Tasks are the unit, since a task's samples are not independent.
            None for one task with graded rewards.
        pass_at: For each k, the chance that at least one of k samples earns full reward.
        parts: Each named score's mean, over the episodes that have it. An unfinished one counts as 0.
        seats: In a multi-agent game, each agent's mean reward.
        missing_tasks: How many tasks the score lacks, since none of their episodes was scored.
    """

    mean: float
    interval: tuple[float, float] | None
    pass_at: dict[int, float]
    tasks: int
    episodes: int
    unscored: int
    stops: dict[str, int]
    parts: dict[str, float]
    seats: dict[str, float]
    missing_tasks: int = 0


def score(episodes: Iterable[Trajectory]) -> Scores:
    """Summarise episodes. Those with the same index are samples of one task."""
    episodes = list(episodes)
    by_task: dict[tuple[str, int], list[float]] = defaultdict(list)
    stops: Counter[str] = Counter()
    for episode in episodes:
        stops[str(episode.stop)] += 1
        if episode.reward is not None:
            by_task[episode.task, episode.index].append(episode.reward)
    if not by_task:
        raise InputError("there is no scored episode to summarise")
    groups = list(by_task.values())
    samples = max(map(len, groups))
    sizes = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return Scores(
        mean=statistics.fmean(map(statistics.fmean, groups)),
        interval=mean_interval(groups),
        pass_at={
            k: statistics.fmean(pass_at_k(group, k) for group in groups if len(group) >= k) for k in sizes
        },
        tasks=len(groups),
        episodes=stops.total(),
        unscored=stops.total() - sum(map(len, groups)),
        stops=dict(stops.most_common()),
        parts=mean_parts(episodes),
        seats=mean_by_agent(episodes),
        missing_tasks=len({(episode.task, episode.index) for episode in episodes}) - len(groups),
    )


def mean_by_agent(episodes: Iterable[Trajectory]) -> dict[str, float]:
    scored = sorted(by_agent(episode for episode in episodes if episode.reward is not None).items())
    return {agent: statistics.fmean(each.reward or 0.0 for each in own) for agent, own in scored if agent}


def mean_parts(episodes: Iterable[Trajectory]) -> dict[str, float]:
    scored = [episode for episode in episodes if episode.reward is not None]
    of_task: dict[str, dict[str, float]] = defaultdict(dict)
    for episode in scored:
        of_task[episode.task] |= dict.fromkeys(episode.parts, 0.0)
    by_name = defaultdict(list)
    for episode in scored:
        unearned = of_task[episode.task] if episode.unfinished or episode.cut_off else {}
        for name, value in (unearned | episode.parts).items():
            by_name[name].append(value)
    return {name: statistics.fmean(values) for name, values in by_name.items()}


def pass_at_k(rewards: Sequence[float], k: int) -> float:
    """The unbiased estimate of Chen et al. (2021), "Evaluating Large Language Models Trained on Code"."""
    misses = sum(reward < FULL_REWARD for reward in rewards)
    return 1 - math.comb(misses, k) / math.comb(len(rewards), k)
