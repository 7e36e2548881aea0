"""A task's own `solution()`, played out as the demonstrations of supervised training."""

import asyncio
import itertools
import logging
from collections.abc import Iterator

from toolgym.checks.subject import chat_env, play, solving, total
from toolgym.errors import InputError, describe
from toolgym_agent import Renderer, Trajectory
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.sampling import derive_seed
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.rollout.buffer import Batch
from toolgym_trainer.rollout.conversations import demonstration
from toolgym_trainer.rollout.sft import in_tokens
from toolgym_trainer.rollout.tasks import Draw, TaskPlan
from toolgym_trainer.run.checkpoints import Position

logger = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 32


class Solutions:
    """A buffer that goes through the training tasks. One whose solution fails gives way to the next."""

    def __init__(
        self, recipe: Recipe, plan: TaskPlan, renderer: Renderer, context_length: int, position: Position
    ) -> None:
        self.position = self._next = position
        self._plan, self._renderer, self._context_length = plan, renderer, context_length
        self._size, self._min_reward = recipe.tasks_per_step * recipe.group_size, recipe.algorithm.min_reward
        self._has_warned = False

    def check(self) -> None:
        if any(source.train_envs.task_env.seats for source in self._plan.sources):
            raise InputError("a game with several agents has no solution() to train on")
        _, first = next(self._episodes())
        if not first.tool_calls and any(
            source.train_envs.task_env.needs_tools for source in self._plan.sources
        ):
            logger.warning(
                "The task's solution() calls no tool, so it teaches the model to guess the answer."
            )

    async def next_batch(self) -> Batch:
        played = await asyncio.to_thread(lambda: [*itertools.islice(self._episodes(), self._size)])
        self._next, episodes = Position(played[-1][0] + 1), [episode for _, episode in played]
        for group, episode in enumerate(episodes):
            episode.group = group
        return Batch(episodes, episodes)

    def step_done(self) -> None:
        self.position = self._next

    async def close(self) -> None:
        pass

    def _episodes(self) -> Iterator[tuple[int, Trajectory]]:
        failures = 0
        for number in itertools.count(self.position.drawn):
            if (draw := self._plan.draw(number)).index in draw.source.withheld:
                continue
            try:
                episode = self._play(draw)
            except NoVisionError:
                raise
            except Exception as error:
                cause = f"task {draw.index} gives no demonstration: {describe(error)}"
                if (failures := failures + 1) == _MOST_FAILURES_IN_A_ROW:
                    raise InputError(f"{cause}; nor did the {failures - 1} tasks before it") from error
                if not self._has_warned:
                    logger.warning("%s. Such tasks are left out.", cause.capitalize())
                self._has_warned = True
            else:
                failures = 0
                yield number, episode

    def _play(self, draw: Draw) -> Trajectory:
        env, seed = draw.source.train_envs.envs[0], derive_seed(draw.seed, draw.group)
        _, info = env.reset(seed=seed, options={"index": draw.index})
        opening = len(chat_env(env).messages)
        if not (steps := play(env, solving(env))):
            raise InputError("it has no solution()")
        if self._min_reward is not None and total(steps) < self._min_reward:
            raise InputError(f"its solution() earns {total(steps):g}, less than algorithm.min_reward")
        episode = demonstration(draw.index, chat_env(env).messages, info["tools"], "its solution()")
        episode.task, episode.seed, episode.opening = draw.source.name, seed, opening
        episode.rewards = [float(step[1]) for step in steps]
        episode.tool_calls = sum(step[4].get("tool_calls", 0) for step in steps)
        return in_tokens(episode, self._renderer, self._context_length)
