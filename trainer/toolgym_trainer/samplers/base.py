"""What a run asks of its sampler, and how a recipe's `sampler.name` becomes one."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from toolgym.lookup import load_entry_point
from toolgym_agent import Sample, SamplingParams
from toolgym_trainer.config.recipe import Recipe
from toolgym_trainer.interface import Model


class TrainingSampler:
    """Samples for a run. This class is the built-in sampler, which asks the model that is being trained.

    To sample elsewhere, subclass it. Set `sampler.name` to the class's `module:attr`, or to its name in the
    entry-point group `toolgym.samplers`. Its settings are `recipe.sampler.args`. The constructor checks
    them, and starts nothing.

    Attributes:
        context_length: The most tokens in one sequence. Lower it in the constructor or in `start`.
        description: Added to the line that says what a run runs on.
        takes_images: Whether the run's tasks are known to show images. It is set before `prepare`.
    """

    description = ""
    takes_images = False

    def __init__(self, recipe: Recipe, context_length: int) -> None:
        self.recipe = recipe
        self.context_length = context_length

    def prepare(self, episode_tokens: int) -> None:
        """Check this machine and plan its memory, before weights load. Episodes may be this long."""

    async def start(self, model: Model, folder: Path) -> None:
        """Begin to sample with `model`'s weights. `folder` is the run's."""
        self.model = model

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> Sample:
        return await self.model.sample(prompt, params)

    @contextlib.asynccontextmanager
    async def updating(self) -> AsyncIterator[None]:
        """Entered around each update. When it is left, sampling must use the model's new weights."""
        yield

    async def close(self) -> None:
        """Called at the end of a run, even if `start` failed."""


def make_sampler(recipe: Recipe, context_length: int) -> TrainingSampler:
    kind: type[TrainingSampler] = load_entry_point(
        "sampler", "toolgym.samplers", recipe.sampler.name, TrainingSampler
    )
    return kind(recipe, context_length)
