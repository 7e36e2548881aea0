"""A model behind OpenAI's and Anthropic's APIs, with a trajectory for each episode."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, Self

from toolgym.arguments import Count, checked
from toolgym.errors import require_extra
from toolgym_agent.policies.tokens import TokenPolicy
from toolgym_agent.serving.recording import Recording, count_prompt
from toolgym_agent.serving.wire import Answer, ChatRequest
from toolgym_agent.trajectory import Trajectory


class Proxy:
    """Serves a policy through OpenAI's and Anthropic's APIs. Use it in `async with`.

    Requests to `base_url` are not recorded. Requests to an `episode()`'s URL are recorded as a trajectory.

    Args:
        key: The API key that clients must send. Any `host` but loopback needs one.
        port: By default, a free one.
        max_tokens: The reply limit of a request that sets none.
    """

    @checked
    def __init__(
        self,
        policy: TokenPolicy,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        key: str | None = None,
        max_tokens: Count = 512,
    ) -> None:
        require_extra("proxy", "the proxy", ["fastapi", "uvicorn"])
        from toolgym_agent.serving.server import ChatServer

        self._policy = policy
        self._max_tokens = max_tokens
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
        """Record one episode. The recording's `base_url` works until the `with` block ends."""
        recording = Recording(self._policy, self._max_tokens, next(self._numbers))
        with self._server.episode(self._on_own_loop(recording.answer)) as recording.base_url:
            yield recording

    def offer_episodes(self, on_finish: Callable[[Trajectory], None]) -> Callable[[], None]:
        """Let clients open and finish episodes over HTTP. Return a function that ends open ones unscored."""
        from toolgym_agent.serving.server import RemoteEpisodes

        return RemoteEpisodes(self._server, self.episode, on_finish).close

    async def _answer_once(self, request: ChatRequest) -> Answer:
        return await Recording(self._policy, self._max_tokens, 0).answer(request)

    def _on_own_loop(self, answer: Callable[[ChatRequest], Coroutine[Any, Any, Answer]]) -> Any:
        """Run `answer` on the caller's event loop, which owns the sampler's connections."""
        from toolgym_agent.serving.server import Handler

        return Handler(
            lambda request: asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(answer(request), self._loop)
            ),
            functools.partial(count_prompt, self._policy),
        )
