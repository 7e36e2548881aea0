"""A model behind OpenAI's chat route, with a trajectory for each episode."""

import asyncio
import dataclasses
import itertools
import json
import secrets
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Self

from toolgym import InputError
from toolgym.chat.threads import Threads
from toolgym.errors import require_count, require_extra
from toolgym.verdict import finite_reward
from toolgym_agent.policies.tokens import TokenPolicy
from toolgym_agent.proxy.wire import Answer, ChatRequest
from toolgym_agent.trajectory import StopReason, Trajectory
from toolgym_agent.transcript import Transcript

_MAX_CHARACTERS_PER_TOKEN = 32


class Recording:
    """One episode. Its calls to `base_url` are answered one at a time, and merged into `trajectory`."""

    def __init__(self, policy: TokenPolicy, max_tokens: int, index: int) -> None:
        self.base_url = ""
        self.trajectory = Trajectory(index=index, group=index, seed=secrets.randbits(62))
        self._policy = policy
        self._max_tokens = max_tokens
        self._transcript = Transcript(self.trajectory)
        self._threads = Threads()
        self._turn = asyncio.Lock()

    def finish(self, reward: float | None) -> Trajectory:
        """Pay its last turn. With no reward, it is left unscored."""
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
        if (
            len(json.dumps([messages, tools], ensure_ascii=False))
            > _MAX_CHARACTERS_PER_TOKEN * policy.context_length
        ):
            raise _overflow(policy)  # before a tokenizer spends seconds on it
        async with self._turn:
            # Nothing is recorded until there is a reply, so a request that fails may be sent again.
            transcript, placed = self._transcript, self._threads.place(messages, tools)
            view = transcript.view_of(messages, tools, transcript.branch_of(placed.conversation))
            if len(policy.prompt(view)) >= policy.context_length:
                raise _overflow(policy)
            seed = secrets.randbits(62) if request.seed is None else request.seed
            reply = await policy.reply(view, max_tokens=request.reply_limit or self._max_tokens, seed=seed)
            if self.trajectory.stop:
                raise InputError("the episode is over")
            transcript.hear(placed.news, placed.conversation, tools, None)
            message = transcript.say(reply, marked=bool(reply.stop))
            self._threads.note_reply(placed, message | {"content": request.cut(message.get("content") or "")})
            self.trajectory.tool_calls += len(message.get("tool_calls", ()))
        return Answer([message], len(reply.prompt or ()), reply.tokens)


class Proxy:
    """Serves a policy as an OpenAI-compatible endpoint. Use it in `async with`.

    Calls to `base_url` are only answered. Those to an episode's own address are recorded too.

    Args:
        key: What clients must give. Any `host` but loopback needs one.
        port: By default, a free one.
        max_tokens: For a request that names no limit.
    """

    def __init__(
        self,
        policy: TokenPolicy,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        key: str | None = None,
        max_tokens: int = 512,
    ) -> None:
        require_extra("proxy", "the proxy", ["fastapi", "uvicorn"])
        from toolgym_agent.proxy.server import ChatServer

        self._policy = policy
        self._max_tokens = require_count("max_tokens", max_tokens)
        self._numbers = itertools.count()
        self._server = ChatServer(host, port, key)
        self.base_url = f"{self._server.url}/v1"

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._server.default_handler = self._on_own_loop(self._answer_once)
        self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._server.close)

    @contextmanager
    def episode(self) -> Iterator[Recording]:
        """Open an address that lasts as long as the `with`."""
        recording = Recording(self._policy, self._max_tokens, next(self._numbers))
        with self._server.episode(self._on_own_loop(recording.answer)) as recording.base_url:
            yield recording

    def offer_episodes(self, on_finish: Callable[[Trajectory], None]) -> Callable[[], None]:
        """Let clients open and finish episodes over HTTP. Return what ends the open ones, as unscored."""
        from toolgym_agent.proxy.remote import RemoteEpisodes

        return RemoteEpisodes(self._server, self.episode, on_finish).close

    async def _answer_once(self, request: ChatRequest) -> Answer:
        return await Recording(self._policy, self._max_tokens, 0).answer(request)

    def _on_own_loop(self, answer: Callable[[ChatRequest], Coroutine[Any, Any, Answer]]) -> Any:
        """A sampler's connections belong to the loop that opened it."""
        return lambda request: asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(answer(request), self._loop)
        )


def _overflow(policy: TokenPolicy) -> InputError:
    return InputError(
        f"the messages exceed the model's maximum context length of {policy.context_length} tokens"
    )
