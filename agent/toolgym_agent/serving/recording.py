"""One episode that a client plays through the proxy, recorded as a trajectory."""

import asyncio
import dataclasses
import secrets

from toolgym import InputError
from toolgym.chat.messages import Message, content_text
from toolgym.chat.threads import Threads
from toolgym.verdict import finite_reward
from toolgym_agent.policies.tokens import TokenPolicy
from toolgym_agent.serving.wire import Answer, ChatRequest, TooLongError
from toolgym_agent.trajectory import StopReason, Trajectory
from toolgym_agent.transcript import Transcript


class Recording:
    """One episode. Its calls to `base_url` are answered one at a time, and merged into `trajectory`."""

    def __init__(self, policy: TokenPolicy, max_tokens: int, index: int) -> None:
        self.base_url = ""
        self.trajectory = Trajectory(index=index, group=index, seed=secrets.randbits(62))
        self._policy = policy
        self._max_tokens = max_tokens
        self._transcript = Transcript(self.trajectory)
        self._threads = Threads(ignores_thoughts=True)
        self._histories: dict[int, list[Message]] = {}  # with the thoughts that a client leaves out
        self._turn = asyncio.Lock()

    def finish(self, reward: float | None) -> Trajectory:
        """End the episode, with `reward` on its last turn. None leaves it unscored."""
        episode = self.trajectory
        if reward is None or not episode.rewards:
            episode.stop, episode.reason = StopReason.ERROR, "it ended with no reward, or no reply"
        else:
            episode.stop, episode.rewards[-1] = StopReason.DONE, finite_reward(reward, "the episode")
        return episode

    async def answer(self, request: ChatRequest) -> Answer:
        settings = request.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True)
        policy = dataclasses.replace(self._policy, stop_strings=request.stops, **settings)
        messages, tools = request.conversation(), request.offered_tools()
        _require_suited(policy, request)
        async with self._turn:
            # Nothing is recorded until there is a reply, so a request that fails may be sent again.
            transcript, placed = self._transcript, self._threads.place(messages, tools)
            history = [*self._histories.get(placed.conversation, ()), *placed.news]
            view = transcript.view_of(history, tools, transcript.branch_of(placed.conversation))
            # The processor is slow for an image of a new size. Its answer is cached for the reply.
            prompt = (
                await asyncio.to_thread(policy.prompt, view) if request.image_count else policy.prompt(view)
            )
            if (length := len(prompt)) >= policy.context_length:
                raise TooLongError(policy.context_length, length)
            seed = secrets.randbits(62) if request.seed is None else request.seed
            reply = await policy.reply(view, max_tokens=request.reply_limit or self._max_tokens, seed=seed)
            if self.trajectory.stop:
                raise InputError("the episode is over")
            transcript.hear(placed.news, placed.conversation, tools, None)
            message = transcript.say(reply, marked=bool(reply.stop))
            heard = message | {"content": request.cut(content_text(message))}
            self._threads.note_reply(placed, heard)
            self._histories[placed.conversation] = [*history, heard]
            self.trajectory.tool_calls += len(message.get("tool_calls", ()))
        return Answer([message], len(reply.prompt or ()), reply.tokens)


def count_prompt(policy: TokenPolicy, request: ChatRequest) -> int:
    _require_suited(policy, request)
    return len(policy.renderer.prompt(request.conversation(), request.offered_tools()))


def _require_suited(policy: TokenPolicy, request: ChatRequest) -> None:
    if request.image_count:
        policy.renderer.require_images()
    request.require_room(policy.context_length)
