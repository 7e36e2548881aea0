"""An existing agent as a task."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from toolgym import InputError, Task, Verdict
from toolgym.chat.images import ImageError
from toolgym.chat.messages import Message, content_text, is_image, parts_of
from toolgym.concurrency import start_thread
from toolgym.data.images import may_have_images, with_row_images
from toolgym.data.load import Data
from toolgym.data.sources import Rows
from toolgym.envs.driven import DrivenEnv, Line, Question
from toolgym.errors import describe, require_extra
from toolgym.lookup import load_named
from toolgym.verdict import finite_reward
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.policies.tokens import TokenPolicy
from toolgym_agent.serving.recording import count_prompt
from toolgym_agent.serving.sandboxed import Sandboxed
from toolgym_agent.serving.wire import Answer, ChatRequest

if TYPE_CHECKING:
    from toolgym_agent.serving.server import ChatServer

logger = logging.getLogger(__name__)

_servers: dict[tuple[int, str], ChatServer] = {}  # by process id and host: threads do not survive a fork
_starting = threading.Lock()


@dataclass(frozen=True)
class _Fault:
    """What an agent raised because of the model's reply."""

    reason: str


class AgentEnv(DrivenEnv):
    """A task that your own agent plays, through OpenAI's or Anthropic's API.

    Args:
        agent: A function `(task, base_url)`, which may be async. The verifier scores the text that it
            returns or, if it returns None, the model's last reply. If it raises, the episode has no reward.
            A row's images are in `task["image_parts"]`, as Chat Completions takes them.
        model_errors: Exception classes, or their `module:name`, that mean a bad reply, not a failure.
        error_reward: What an episode earns when the agent raises one of those.
        command: In place of `data` and `agent`, a program to run in the sandbox of the task `env`.
        env: The id of a repository task, which gives the prompt, the checkout and the reward.
        env_kwargs: That task's arguments.
        host: Where to listen. Any host but loopback needs a key in TOOLGYM_API_KEY, which the agent sends.
    """

    counts_tokens = _restores_thoughts = True
    _counts_with: TokenPolicy | None = None  # the agent loop sets it

    def __init__(
        self,
        data: Data | None = None,
        *,
        agent: Callable[[Task, str], Any] | None = None,
        model_errors: Iterable[type[Exception] | str] = (),
        error_reward: float = 0.0,
        command: str | None = None,
        env: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        host: str = "127.0.0.1",
        max_turns: int = 100,
        **kwargs: Any,
    ) -> None:
        self._model_errors = _exception_classes(model_errors)
        self._error_reward = finite_reward(error_reward, "error_reward")
        self._program_in: Sandboxed | None = None
        if command or env or env_kwargs:
            if data is not None or agent or self._model_errors or "verifier" in kwargs:
                raise InputError("command= takes env=, a repository task, and no data, agent or verifier")
            self._program_in = Sandboxed(command, env, {"split": kwargs.get("split"), **(env_kwargs or {})})
            data = [{}]
        elif not callable(agent):
            raise InputError(f"agent must be a function of (task, base_url), not {agent!r:.80}")
        if data is None:
            raise InputError("an agent needs data=, the rows that it is given")
        super().__init__(data, max_turns=max_turns, **kwargs)
        if self._program_in:
            self._tasks = self._program_in.env._tasks
        self._agent = agent
        self._host = host
        _server_on(host)  # so that a refused host is reported now

    def begin(self, task: Task) -> list[Message]:
        if self._program_in:
            self._agent = self._program_in.begin(self._next_row - 1)
        return super().begin(self._with_image_parts(task))

    def _with_image_parts(self, task: Task) -> Task:
        """The agent cannot know at which folder a row's paths start."""
        if self._program_in or not may_have_images(task):
            return task
        rows = self._tasks if isinstance(self._tasks, Rows) else None
        prompt = task.get("prompt")
        if not (isinstance(prompt, list) and prompt and all(isinstance(each, dict) for each in prompt)):
            prompt = [{"role": "user", "content": ""}]
        shown = with_row_images(prompt, task, rows, field=self._image_field) if self._images else []
        parts = [part for message in shown for part in parts_of(message) if is_image(part)]
        return Task({"image_parts": parts, **task}, task.origin)

    async def drive(self, task: Task, line: Line) -> Any:
        from toolgym_agent.serving.server import Handler

        handler = Handler(functools.partial(self._answer, line), self._count)
        with _server_on(self._host).episode(handler) as base_url:
            run = functools.partial(cast(Callable[..., Any], self._agent), task, base_url)
            try:
                is_async = inspect.iscoroutinefunction(self._agent)
                result = run() if is_async else await asyncio.wrap_future(start_thread(run))
                return await result if inspect.isawaitable(result) else result
            except self._model_errors as error:
                return _Fault(f"the agent raised {describe(error)}")

    def judge(self, result: Any) -> Verdict:
        if isinstance(result, _Fault):
            return Verdict(self._error_reward, result.reason)
        if self._program_in:
            return self._program_in.verdict(result)
        if not isinstance(result, str | int | float | None):
            _warn_of_objects(type(result).__name__)
        return self.verify(content_text(self.last_reply) if result is None else str(result))

    def end(self) -> None:
        try:
            if hasattr(self, "_line"):  # the sandbox may have failed before the program began
                super().end()
                del self._line
        finally:
            if self._program_in:
                self._program_in.env.abandon_episode()

    def close(self) -> None:
        super().close()
        if self._program_in:
            self._program_in.env.close()

    def _needs_verifier(self) -> bool:
        return not self._program_in

    def _why_it_ended(self, result: Any) -> str:
        cause = result.reason if isinstance(result, _Fault) else self._program_in and result
        return f"; {cause}" if cause else ""

    async def _answer(self, line: Line, request: ChatRequest) -> Answer:
        tokens = await asyncio.to_thread(self._count_if_it_fits, request)
        question = Question(
            request.conversation(), request.offered_tools(), request.stops, request.reply_limit
        )
        reply = await line.ask(question)
        ending = reply.get("stop", "")  # a client is told which stop string it was
        return Answer([reply | {"content": content_text(reply) + ending}], tokens, reply.get("tokens") or 0)

    def _count(self, request: ChatRequest) -> int:
        if not self._counts_with:
            raise InputError("this model is not sampled by tokens here, so they cannot be counted")
        return count_prompt(self._counts_with, request)

    def _count_if_it_fits(self, request: ChatRequest) -> int:
        """The agent loop decides what becomes of a prompt that is too long, or that cannot be rendered."""
        try:
            return self._count(request)
        except (ImageError, NoVisionError):  # the agent chose the image, so it is told
            raise
        except InputError:
            return 0


@functools.cache
def _warn_of_objects(kind: str) -> None:
    logger.warning(
        "The agent returned a %s, so the verifier grades its str(). Return the answer's text.", kind
    )


def _exception_classes(given: Iterable[type[Exception] | str]) -> tuple[type[Exception], ...]:
    listed = [given] if isinstance(given, str | type) else given
    classes = tuple(load_named("exception", own) if isinstance(own, str) else own for own in listed)
    for own in classes:
        if not (isinstance(own, type) and issubclass(own, Exception)) or own is Exception:
            raise InputError(f"model_errors must name particular exception classes, not {own!r}")
    return classes


def _server_on(host: str) -> ChatServer:
    with _starting:
        if (place := (os.getpid(), host)) not in _servers:
            require_extra("proxy", "an existing agent", ["fastapi", "uvicorn"])
            from toolgym_agent.serving.http import is_loopback
            from toolgym_agent.serving.server import ChatServer

            _servers[place] = ChatServer(
                host, 0, None if is_loopback(host) else os.environ.get("TOOLGYM_API_KEY")
            )
            _servers[place].start()
        return _servers[place]
