"""A task that another program drives: the program asks for each reply, and ends with a verdict."""

import asyncio
import queue
import time
import traceback
from abc import ABC, abstractmethod
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolgym.chat.calls import read_calls, split_calls
from toolgym.chat.messages import Message, ToolSchema, before_stops, content_text, message_text
from toolgym.chat.threads import Threads
from toolgym.concurrency import start_task
from toolgym.data.task import Task
from toolgym.env import ChatEnv, Outcome, Turn
from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe
from toolgym.interface import Info
from toolgym.verdict import Verdict

_CLEANUP_SECONDS = 5.0
_GAVE_UP = (
    "the program gave up waiting for a reply, which is no fault of the model's; raise its client's timeout"
)


class EpisodeOverError(InputError):
    """A program asked for a reply after its episode had ended."""


@dataclass(frozen=True)
class Question:
    """A whole history, for the model to continue. The program gets the reply without its stop string."""

    messages: list[Message]
    tools: list[ToolSchema] = field(default_factory=list)
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    keeps_stop: bool = False
    reply: futures.Future[Message] = field(default_factory=futures.Future)


class Line:
    """Carries one episode's questions, and then its end, to the env. Any thread's loop may ask."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Question | futures.Future[Any]] = queue.SimpleQueue()
        self._over: futures.Future[None] = futures.Future()
        self._over.set_running_or_notify_cancel()

    async def ask(self, question: Question) -> Message:
        """Return the assistant's message. It has `cut_off` if a limit of tokens ended it.

        Its `stop` is the stop string that was cut from it, and `tokens` its length, if that is known.
        """
        self.events.put(question)
        waits: list[asyncio.Future[Any]] = [asyncio.wrap_future(question.reply)]
        waits.append(asyncio.wrap_future(self._over))
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not waits[0].done():
                raise EpisodeOverError("the episode is over")
            return question.reply.result()
        finally:
            for each in waits:
                each.cancel()

    def hang_up(self) -> None:
        self._over.set_result(None)


class DrivenEnv(ChatEnv, ABC):
    """Each question is a turn, and questions that come together take turns.

    One that continues an earlier history is observed as its new messages. Any other opens a new
    conversation, and `info["conversation"]` says which is meant.
    """

    hears_cut_off_replies = True
    runs_a_program = True
    _restores_thoughts = False  # whether a history without the replies' reasoning still continues

    def __init__(self, data: Any, **kwargs: Any) -> None:
        for name in {"tools", "system_prompt"} & kwargs.keys():
            raise InputError(f"{type(self).__name__} takes no {name}, since its program writes the prompts")
        super().__init__(data, **kwargs)

    @abstractmethod
    async def drive(self, task: Task, line: Line) -> Any:
        """Run the program, on the background loop. It is cancelled if the episode ends first."""

    @abstractmethod
    def judge(self, result: Any) -> Verdict:
        """Grade what `drive` returned."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        """It also takes the option `max_seconds`, for all that the program does between replies."""
        options = dict(options or {})
        self._seconds_left: float | None = options.pop("max_seconds", None)
        return super().reset(seed=seed, options=options)

    def begin(self, task: Task) -> list[Message]:
        self._line, self._threads = Line(), Threads(self._restores_thoughts)
        self._ended = futures.Future[None]()
        self._program = start_task(self._run(task, self._line, self._ended))
        self._program.add_done_callback(self._line.events.put)
        try:
            has_asked = self._next_question()
        except queue.Empty:
            raise InfrastructureError(
                "the program used up max_seconds before it asked the model anything"
            ) from None
        if not has_asked:
            cause = self._why_it_ended(self._result())
            raise InfrastructureError(
                f"the program ended on {task.origin} before it asked the model anything{cause}"
            )
        return self._placed.news

    def end(self) -> None:
        if self._program.cancel():
            futures.wait([self._ended], _CLEANUP_SECONDS)
        self._line.hang_up()

    def interrupt(self) -> None:
        if program := getattr(self, "_program", None):
            program.cancel()

    async def _run(self, task: Task, line: Line, ended: futures.Future[None]) -> Any:
        try:
            return await self.drive(task, line)
        except SystemExit as error:  # asyncio would stop the loop, under every other env
            raise RuntimeError(f"it called exit({error.code!r})") from error
        finally:
            ended.set_result(None)

    def _places_images(self, written: list[Message]) -> bool:
        return True  # the program gets the row, and writes the prompts

    def _why_it_ended(self, result: Any) -> str:
        return ""

    def _opening_info(self) -> Info:
        question = self._question
        limits = Info(stop=list(question.stop), max_tokens=question.max_tokens or 0)
        return {"conversation": self._placed.conversation, "tools": question.tools, **limits}

    def _outcome_of(self, reply: Message) -> Outcome:
        question = self._question
        stops = () if question.keeps_stop else question.stop
        whole = content_text(reply)
        reply = reply | {"content": (kept := before_stops(whole, stops))}
        stop = next((stop for stop in stops if whole.startswith(stop, len(kept))), "")
        self.last_reply = reply = _with_native_calls(reply, self._turns_taken, bool(question.tools))
        self._threads.note_reply(self._placed, reply)
        if not question.reply.set_running_or_notify_cancel():
            raise InfrastructureError(_GAVE_UP)
        question.reply.set_result(reply | {"stop": stop, "tokens": self._token_record[-1]})
        counts = Info(tool_calls=len(reply.get("tool_calls") or ()))
        try:
            if self._next_question():
                return Outcome(Turn(), self._placed.news, self._opening_info() | counts)
        except queue.Empty:
            return Outcome(
                Turn(reason="it ran out of time"), [], counts | {"out_of_time": True}, truncated=True
            )
        verdict = self.judge(self._result())
        return Outcome(Turn("", verdict.score, True, reason=verdict.reason, parts=verdict.parts), [], counts)

    def _next_question(self) -> bool:
        """False once the program has ended. It raises `queue.Empty` when the time is up."""
        started = time.monotonic()
        event = self._line.events.get(timeout=self._seconds_left)
        if self._seconds_left is not None:
            self._seconds_left = max(self._seconds_left - (time.monotonic() - started), 0.0)
        if not isinstance(event, Question):
            return False
        self._question, self._placed = event, self._threads.place(event.messages, event.tools)
        return True

    def _result(self) -> Any:
        try:
            return self._program.result()
        except ToolgymError:
            raise
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(last.filename).name}, line {last.lineno}"
            raise InfrastructureError(
                f"the program failed on {self.task.origin}: {describe(error)} ({place})"
            ) from error


def _with_native_calls(reply: Message, turn: int, has_tools: bool) -> Message:
    """A program expects OpenAI's shape. A call that it cannot take stays in the text."""
    text = content_text(reply)
    content, calls = (text, read_calls(reply)) if reply.get("tool_calls") else split_calls(text)
    if not (has_tools and calls) or any(call.fault for call in calls):
        kept = {key: value for key, value in reply.items() if key != "tool_calls"}
        return kept | {"content": message_text(reply)}
    entries = [call.to_openai(f"call_{turn}_{number}") for number, call in enumerate(calls)]
    return reply | {"content": content, "tool_calls": entries}
