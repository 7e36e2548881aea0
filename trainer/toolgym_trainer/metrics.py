"""The numbers that describe one step."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from toolgym_agent import Trajectory
from toolgym_trainer.backend import Datum


def episode_metrics(episodes: Sequence[Trajectory], advantages: Sequence[float]) -> dict[str, Any]:
    scored = [episode for episode in episodes if episode.reward is not None]
    logprobs = [logprob for episode in scored for branch in episode.branches for logprob in branch.logprobs]
    return {
        "reward": fmean(episode.reward or 0.0 for episode in scored),
        "episodes": len(episodes),
        "unscored": len(episodes) - len(scored),
        "retries": sum(episode.retries for episode in episodes),
        "groups": len({episode.group for episode in episodes}),
        "groups_trained": len(
            {episode.group for episode, each in zip(episodes, advantages, strict=True) if each}
        ),
        "stops": dict(Counter(str(episode.stop) for episode in episodes)),
        "turns": fmean(len(episode.rewards) for episode in scored),
        "sampled_tokens": fmean(episode.sampled_tokens for episode in scored),
        "tool_calls": fmean(episode.tool_calls for episode in scored),
        "tool_errors": fmean(episode.tool_errors for episode in scored),
        "entropy": -fmean(logprobs),
    }


def gap_metrics(data: Sequence[Datum], learner_logprobs: Sequence[Sequence[float]]) -> dict[str, float]:
    """How far the learner's logprobs are from the sampler's. Above rounding, they saw different things."""
    gaps = np.abs(
        np.concatenate(learner_logprobs) - np.concatenate([datum.inputs["logprobs"] for datum in data])
    )
    return {"logprob_gap": float(gaps.mean()), "logprob_gap_max": float(gaps.max())}
