"""The policy for training: token ids in, token ids out."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from toolgym.chat.messages import image_urls, visible
from toolgym.errors import BadRowError, InputError
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.policies.base import Reply
from toolgym_agent.rendering.conversation import prefill_of
from toolgym_agent.rendering.renderer import Renderer
from toolgym_agent.sampling import Sample, Sampler, SamplingParams, check_temperature, derive_seed
from toolgym_agent.trajectory import StopReason, Trajectory

INTERRUPTION = "\n\nMy time for thinking is over, so I will answer now.\n"


@dataclass(eq=False)
class TokenPolicy:
    """Samples from token ids, and builds each turn's prompt on the very tokens of the turn before.

    Leave `top_k` and `top_p` alone for training, since a learner's logprobs know nothing of them.
    `sampler` may be one for each agent of a game, by name.
    """

    sampler: Sampler | Mapping[str, Sampler]
    renderer: Renderer
    _: KW_ONLY
    context_length: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_strings: Sequence[str] = ()
    max_thinking_tokens: int | None = None

    def __post_init__(self) -> None:
        check_temperature(self.temperature)

    def prompt(self, episode: Trajectory) -> list[int]:
        try:
            if episode.branches:
                return self.renderer.next_prompt(episode.branches[-1].tokens, episode.messages, episode.tools)
            return self.renderer.prompt(episode.messages, episode.tools)
        except NoVisionError:
            raise
        except InputError as error:  # the template may well take other conversations
            raise BadRowError(f"task {episode.index}: {error}") from error

    async def reply(self, episode: Trajectory, *, max_tokens: int, seed: int) -> Reply:
        # A new size of image takes a run of the processor, which would hold up every other episode.
        has_images = image_urls(episode.messages)
        prompt = await asyncio.to_thread(self.prompt, episode) if has_images else self.prompt(episode)
        if not episode.rewards:
            check_prompt_fits(episode.index, len(prompt), self.context_length)
        room = self.context_length - len(prompt)
        if room < 1:
            return Reply(None, stop=StopReason.CONTEXT_FULL)
        params = SamplingParams(
            max_tokens=min(max_tokens, room),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=seed,
            stop_tokens=self.renderer.end_tokens,
            stop_strings=(*self.stop_strings, *episode.stop_strings),
            affinity=episode.seed,  # which a group shares
        )
        sampler = self.sampler[episode.seat] if isinstance(self.sampler, Mapping) else self.sampler
        prefill = "" if episode.branches else prefill_of(episode.messages)
        *first, (last_prompt, sample) = await self._sample(sampler, prompt, params, prefill)
        stop = None
        if sample.cut_off:
            stop = StopReason.CONTEXT_FULL if room < max_tokens else StopReason.REPLY_LIMIT
        tokens = last_prompt[len(prompt) :] + sample.tokens
        message = self.renderer.parse(
            tokens, episode.tools, episode.tool_calls, prompt=prompt, prefill=prefill
        )
        return Reply(message, len(tokens), stop, last_prompt, sample, first[0] if first else None)

    async def _sample(
        self, sampler: Sampler, prompt: list[int], params: SamplingParams, prefill: str
    ) -> list[tuple[list[int], Sample]]:
        """Return one prompt with its sample, or two. What closes a thought is part of the second prompt."""
        thinking = self.max_thinking_tokens
        closing = self.renderer.closing_of_thought(INTERRUPTION) if thinking else []
        if not thinking or thinking + len(closing) >= params.max_tokens:
            return [(prompt, await sampler.sample(prompt, params))]
        first = await sampler.sample(prompt, replace(params, max_tokens=thinking))
        if not first.cut_off:
            return [(prompt, first)]
        said = self.renderer.parse(first.tokens, [], prompt=prompt, prefill=prefill)["content"]
        longer = prompt + first.tokens + closing * (visible(said) is None)
        left = params.max_tokens - (len(longer) - len(prompt))
        rest = await sampler.sample(
            longer, replace(params, max_tokens=left, seed=derive_seed(params.seed, "rest"))
        )
        return [(prompt, first), (longer, rest)]


def check_prompt_fits(index: int, length: int, context_length: int) -> None:
    if length >= context_length:
        raise BadRowError(
            f"the prompt of task {index} takes {length} tokens, which leaves no room for a reply "
            f"in the model's context of {context_length}"
        )
