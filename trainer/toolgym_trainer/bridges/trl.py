"""Tasks under TRL's `GRPOTrainer`: toolgym's loop plays the episodes, and TRL samples and learns."""

import asyncio
import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

from toolgym import InputError
from toolgym.concurrency import all_of, start_task
from toolgym_agent import Branch, Budget, Renderer, Sample, SamplingParams, TokenPolicy, Trajectory
from toolgym_agent.rollouts import Player
from toolgym_trainer.bridges.splits import Split, open_splits

logger = logging.getLogger(__name__)

_GATHERING_SECONDS = 0.02


def trl_arguments(
    task: str,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tasks: int | None = None,
    test_tasks: int = 64,
    budget: Budget | None = None,
    slots: int = 64,
) -> dict[str, Any]:
    """Return the datasets, rollout function and reward function: `GRPOTrainer(model, **trl_arguments(id))`.

    Args:
        kwargs: The task's arguments.
        tasks: The most training rows. By default all, or 4,096 of a generator.
        budget: No reply is longer than TRL's `max_completion_length`, whatever this allows.
        slots: The most episodes at a time.
    """
    from datasets import Dataset

    stack = ExitStack()
    splits = stack.enter_context(open_splits(task, kwargs or {}, tasks, test_tasks, slots))
    play = _Rollouts(splits, budget)
    weakref.finalize(play, stack.close)
    # TRL hands a rollout function nothing of a row but its prompt, so that names the task.
    train, test = (
        Dataset.from_dict({"prompt": [f"{name} task {index}" for index in split.indices]})
        for name, split in splits.items()
    )
    return {"train_dataset": train, "eval_dataset": test, "rollout_func": play, "reward_funcs": task_reward}


def task_reward(episode_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL leaves an episode with None out of its group's baseline."""
    return episode_reward


class _Rollouts:
    def __init__(self, splits: Mapping[str, Split], budget: Budget | None) -> None:
        self._splits = splits
        self._budget = budget
        self._renderer: Renderer | None = None
        self._calls = 0
        self._has_warned = False

    def __call__(self, prompts: list[str], trainer: Any) -> dict[str, Any]:
        if trainer.max_completion_length is None:
            raise InputError("set max_completion_length, which bounds each reply")
        self._calls += 1
        episodes = start_task(self._play(prompts, trainer)).result()
        if not self._has_warned and any(len(episode.branches) > 1 for episode in episodes):
            self._has_warned = True
            logger.warning("TRL takes one sequence for each episode, so only its last branch is trained.")
        columns = zip(*(_as_sequence(episode, trainer.eos_token_ids[0]) for episode in episodes), strict=True)
        output: dict[str, Any] = dict(
            zip(("prompt_ids", "completion_ids", "logprobs", "env_mask"), map(list, columns), strict=True)
        )
        output["logprobs"] = output["logprobs"] if trainer.use_vllm else None
        return output | {"episode_reward": [episode.reward for episode in episodes]}

    async def _play(self, prompts: list[str], trainer: Any) -> list[Trajectory]:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        renderer = self._renderer = self._renderer or Renderer(
            tokenizer, end_tokens=trainer.eos_token_ids, template_kwargs=trainer.chat_template_kwargs
        )
        renderer.why_no_images = "trl_arguments hands TRL only text"
        context = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None) or 32_768
        policy = TokenPolicy(_Batching(trainer, renderer), renderer, context_length=context)
        budget = self._budget or Budget(max_reply_tokens=trainer.max_completion_length)
        player = Player(self._splits[prompts[0].split()[0]].envs, policy, budget)
        groups = await all_of(
            player.play_group(int(prompt.split()[-1]), group=group, size=len([*copies]), seed=self._calls)
            for group, (prompt, copies) in enumerate(groupby(prompts))
        )
        episodes = [episode for group in groups for episode in group]
        player.failures.check_batch(episodes)
        return episodes


class _Batching:
    """A sampler that gathers the episodes' requests into batches for TRL, which draws by its settings."""

    def __init__(self, trainer: Any, renderer: Renderer) -> None:
        self._trainer = trainer
        self._renderer = renderer
        self._waiting: list[list[int]] = []
        self._batch: asyncio.Task[Any]

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        if not (place := len(self._waiting)):
            self._batch = asyncio.create_task(self._generate())
        self._waiting.append(list(prompt))
        completions, logprobs, _ = await asyncio.shield(self._batch)
        tokens = completions[place][: params.max_tokens]
        length = next((end for end in range(1, len(tokens) + 1) if self._ends(tokens[:end], params)), None)
        tokens = tokens[:length]
        own = logprobs[place][: len(tokens)] if logprobs else [0.0] * len(tokens)
        return Sample(tokens, own, [0] * len(tokens), cut_off=length is None)

    async def _generate(self) -> Any:
        count = -1
        while count < len(self._waiting):  # until no more come
            count = len(self._waiting)
            await asyncio.sleep(_GATHERING_SECONDS)
        prompts, self._waiting = self._waiting, []
        return self._trainer._generate_single_turn(prompts, None, {}, 1)

    def _ends(self, tokens: list[int], params: SamplingParams) -> bool:
        span = max((len(stop.encode()) + 1 for stop in params.stop_strings), default=0)
        tail = self._renderer.decode(tokens[-span:]) if span else ""
        return tokens[-1] in params.stop_tokens or any(stop in tail for stop in params.stop_strings)


def _as_sequence(episode: Trajectory, filler: int) -> tuple[list[int], list[int], list[float], list[int]]:
    """The prompt, the rest, its logprobs, and which of the rest the model sampled."""
    if episode.reward is None or not episode.branches:
        return [filler], [filler], [0.0], [0]
    branch: Branch = max(episode.branches, key=lambda each: each.turns[-1])
    sampled = dict(zip(branch.positions, branch.logprobs, strict=True))
    rest = range(start := branch.positions[0], len(branch.tokens))
    return (
        branch.tokens[:start],
        branch.tokens[start:],
        [sampled.get(position, 0.0) for position in rest],
        [int(position in sampled) for position in rest],
    )
