"""Any toolgym task as a dataset for the RL loop of `tinker-cookbook`."""

import atexit
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import chz
import tinker
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.rl import types as rl

from toolgym_agent import Budget, Sample, SamplingParams, TokenPolicy, Trajectory
from toolgym_agent.image_tokens import content_keys
from toolgym_agent.rollouts import Player
from toolgym_agent.sampling import derive_seed
from toolgym_tinker.backend import stop_condition
from toolgym_tinker.chunks import model_input
from toolgym_trainer.modeling.pretrained import inspect_model
from toolgym_trainer.rollout.tasks import plan_one_task

__all__ = ["TaskDatasetBuilder"]


@chz.chz
class TaskDatasetBuilder(rl.RLDatasetBuilder):
    """toolgym's own loop plays the episodes, with the model's chat template, so no renderer is needed.

    Attributes:
        model_name: For the tokenizer.
        task: A task's id, or `module:id`.
        task_kwargs: Its arguments.
        image_kwargs: For the model's image processor. They must be those of the endpoint.
        test_tasks: The most tasks in the test set, which is chosen as `toolgym train` chooses it.
    """

    model_name: str
    task: str
    task_kwargs: dict[str, Any] = chz.field(default_factory=dict)
    template_kwargs: dict[str, Any] = chz.field(default_factory=dict)
    batches: int = 100
    batch_size: int = 8
    group_size: int = 8
    max_turns: int | None = None
    test_tasks: int = 64
    seed: int = 0
    image_kwargs: dict[str, Any] = chz.field(default_factory=dict)

    async def __call__(self) -> tuple[rl.RLDataset, rl.RLDataset]:
        sizes = {"tasks_per_step": self.batch_size, "group_size": self.group_size, "seed": self.seed}
        pretrained, stack = inspect_model(self.model_name), ExitStack()
        atexit.register(stack.close)  # the cookbook never closes a dataset
        plan = stack.enter_context(
            plan_one_task(self.task, self.task_kwargs, eval={"tasks": self.test_tasks}, **sizes)
        )
        (source,), context = plan.sources, pretrained.context_length
        renderer = pretrained.renderer(self.template_kwargs, self.image_kwargs)
        policy = TokenPolicy(_Completing(pretrained.decode), renderer, context_length=context)
        # The cookbook's own max_tokens limits a reply.
        budget = Budget(max_reply_tokens=context, max_turns=self.max_turns)
        trainer, tester = (Player(envs, policy, budget) for envs in (source.train_envs, source.eval_envs))
        draws = (plan.draw(number) for number in range(self.batches * self.batch_size))
        groups = [
            _Group(trainer, self.task, each.index, each.group, each.seed, self.group_size) for each in draws
        ]
        seed = derive_seed(source.seed, "eval")
        tests = [
            _Group(tester, self.task, index, group, seed, 1) for group, index in enumerate(source.eval_tasks)
        ]
        return _Dataset(groups, self.batch_size), _Dataset(tests, len(tests))


class _Samples:
    """One group's completer, and the id of each sample, without which the default loss refuses to train."""

    def __init__(self, complete: TokenCompleter) -> None:
        self._complete = complete
        self._ids: dict[int, list[str | None]] = defaultdict(list)

    async def draw(
        self, prompt: Sequence[int], params: SamplingParams, stop: list[str] | list[int]
    ) -> Sample:
        found = await self._complete(model_input(prompt), stop, max_tokens=params.max_tokens)
        self._ids[hash((tuple(content_keys(prompt)), *found.tokens))].append(found.sequence_id)
        return Sample(found.tokens, found.logprobs, [0] * len(found.tokens), found.stop_reason == "length")

    def take_id(self, prompt: Sequence[int], tokens: Sequence[int]) -> str | None:
        return self._ids[hash((tuple(content_keys(prompt)), *tokens))].pop()


_samples: ContextVar[_Samples] = ContextVar("samples")  # groups share a player, and each brings its own


@dataclass
class _Completing:
    decode: Callable[[list[int]], str]

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        return await _samples.get().draw(prompt, params, stop_condition(params, self.decode))


@dataclass
class _Group(rl.RolloutLoop):
    player: Player
    task: str
    index: int
    group: int
    seed: int
    size: int

    async def run(self, policy: TokenCompleter) -> rl.TrajectoryGroup:
        """An unscored episode is left out, and counted among the cookbook's rollout errors."""
        _samples.set(samples := _Samples(policy))
        episodes = await self.player.play_group(self.index, group=self.group, size=self.size, seed=self.seed)
        scored = [episode for episode in episodes if episode.reward is not None]
        self.player.failures.check_batch(episodes)
        if not scored:  # the cookbook then leaves the group out
            raise AllTrajectoriesFailedError(episodes[0].reason)
        return rl.TrajectoryGroup(
            [_trajectory(episode, samples) for episode in scored],
            [0.0] * len(scored),
            [{**episode.parts, "tool_calls": episode.tool_calls} for episode in scored],
            [rl.RolloutError("InfrastructureError", each.reason) for each in episodes if each.reward is None],
        )

    def logging_tags(self) -> list[str]:
        return [self.task.replace("/", "-")]


def _trajectory(episode: Trajectory, samples: _Samples) -> rl.Trajectory:
    transitions = {}
    for branch in episode.branches:
        for turn, places in itertools.groupby(range(len(branch.turns)), branch.turns.__getitem__):
            span = slice((own := [*places])[0], own[-1] + 1)
            positions, is_last = branch.positions[span], turn == len(episode.rewards) - 1
            prompt, tokens = branch.tokens[: positions[0]], [branch.tokens[each] for each in positions]
            said = TokensWithLogprobs(
                tokens,
                branch.logprobs[span],
                "length" if is_last and episode.cut_off else "stop",
                sequence_id=samples.take_id(prompt, tokens),
            )
            transitions[turn] = rl.Transition(model_input(prompt), said, episode.rewards[turn], is_last)
    in_order = [transitions[turn] for turn in sorted(transitions)]
    return rl.Trajectory(in_order, tinker.ModelInput.empty(), str(episode.stop))


@dataclass
class _Dataset(rl.RLDataset):
    groups: list[_Group]
    batch_size: int

    def get_batch(self, index: int) -> Sequence[rl.RolloutLoop]:
        return self.groups[index * self.batch_size : (index + 1) * self.batch_size]

    def __len__(self) -> int:
        return len(self.groups) // self.batch_size
