"""The policy for training: token ids in, token ids out."""

from collections.abc import Iterable

from toolgym.errors import InputError
from toolgym_agent.policies.base import Reply
from toolgym_agent.rendering.renderer import Renderer
from toolgym_agent.sampling import Sampler, SamplingParams, check_temperature
from toolgym_agent.trajectory import StopReason, Trajectory


class TokenPolicy:
    """Samples from token ids, and builds each turn's prompt on the very tokens of the turn before."""

    def __init__(
        self,
        sampler: Sampler,
        renderer: Renderer,
        *,
        context_length: int,
        temperature: float = 1.0,
        stop_strings: Iterable[str] = (),
    ) -> None:
        check_temperature(temperature)
        self._sampler = sampler
        self._renderer = renderer
        self._context_length = context_length
        self._temperature = temperature
        self._stop_strings = tuple(stop_strings)

    async def reply(self, episode: Trajectory, *, max_tokens: int, seed: int) -> Reply:
        if episode.branches:
            prompt = self._renderer.next_prompt(episode.branches[-1].tokens, episode.messages, episode.tools)
        else:
            prompt = self._renderer.prompt(episode.messages, episode.tools)
            check_prompt_fits(episode.index, len(prompt), self._context_length)
        room = self._context_length - len(prompt)
        if room < 1:
            return Reply(None, stop=StopReason.CONTEXT_FULL)
        params = SamplingParams(
            max_tokens=min(max_tokens, room),
            temperature=self._temperature,
            seed=seed,
            stop_tokens=self._renderer.end_tokens,
            stop_strings=self._stop_strings,
            affinity=episode.seed,  # which a group shares
        )
        sample = await self._sampler.sample(prompt, params)
        stop = None
        if sample.cut_off:
            stop = StopReason.CONTEXT_FULL if room < max_tokens else StopReason.REPLY_LIMIT
        message = self._renderer.parse(sample.tokens, episode.tools, first_call=episode.tool_calls)
        return Reply(message, len(sample.tokens), stop, prompt, sample)


def check_prompt_fits(index: int, length: int, context_length: int) -> None:
    if length >= context_length:
        raise InputError(
            f"the prompt of task {index} takes {length} tokens, which leaves no room for a reply "
            f"in the model's context of {context_length}"
        )
