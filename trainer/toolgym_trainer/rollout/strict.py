"""A second opinion on training episodes, which is recorded and never trained on."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from toolgym.errors import ToolgymError, describe
from toolgym.lookup import load_named
from toolgym_agent import Trajectory
from toolgym_agent.second_opinion import second_verdict
from toolgym_trainer.rollout.tasks import TaskSource

logger = logging.getLogger(__name__)

STRICT_PART = "strict_verifier"


class StrictVerifier:
    def __init__(self, source: TaskSource) -> None:
        name = source.settings.strict_verifier
        self.failure: Exception | None = None
        self._verifier: Any = name and load_named("strict verifier", name)
        self._env = source.train_envs.task_env

    async def judge(self, episodes: Iterable[Trajectory]) -> None:
        if self._verifier:
            await asyncio.gather(*(self._judge(each) for each in episodes if each.reward is not None))

    async def _judge(self, episode: Trajectory) -> None:
        """If the verifier fails, the episode has no strict score."""
        try:
            verdict = await second_verdict(self._verifier, episode, self._env.task_at(episode.index))
            episode.parts[STRICT_PART] = verdict.score
        except (ToolgymError, TimeoutError) as error:
            if not self.failure:
                logger.warning("The strict verifier failed, and may again: %s", describe(error))
            self.failure = error
