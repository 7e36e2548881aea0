"""The environment that every task is."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium as gym
import numpy as np

from toolgym.arguments import Count, Flag, Natural, Seconds, Text, check, checked
from toolgym.chat.calls import Call, ToolCall, calls_as_text, read_calls, with_sound_calls
from toolgym.chat.images import MAX_IMAGES, is_pil_image, require_few_images, with_sound_content
from toolgym.chat.messages import (
    Action,
    Message,
    Part,
    content_text,
    image_urls,
    transcript,
    well_formed,
    without_images,
)
from toolgym.chat.spaces import MessagesSpace, ReplySpace
from toolgym.data.fields import Columns, load_fields, own_prompt
from toolgym.data.images import FIELDS, images_key, may_have_images, warn_of_other_columns, with_row_images
from toolgym.data.load import Data
from toolgym.data.sources import SPLITS, Generated, Row, Rows
from toolgym.data.task import BadRow, Task
from toolgym.errors import BadRowError, InfrastructureError, InputError
from toolgym.interface import Info
from toolgym.tools.results import ToolResult, failure
from toolgym.tools.toolbox import Tool, Toolbox, tools_of_row
from toolgym.verdict import (
    GroupVerifier,
    Record,
    Verdict,
    Verifier,
    asks_for,
    finite_reward,
    run_verifier,
)

if TYPE_CHECKING:
    from PIL.Image import Image

GENERATED_INDICES = 2**31
_REPLIES = ReplySpace()

Probes = Mapping[str, Action | Sequence[Action]]
Shown: TypeAlias = "str | Image | Part | Sequence[str | Image | Part]"  # what one message holds


@dataclass(frozen=True)
class Turn:
    """What a task does with a reply: what it says back, what it pays, and whether that ends the episode.

    `message` is text, an image, or a list of texts and images.
    """

    message: Shown = ""
    reward: float = 0.0
    done: bool = False
    reason: str = field(default="", kw_only=True)
    parts: Mapping[str, float] = field(default_factory=dict, kw_only=True, hash=False)


@dataclass(frozen=True)
class Outcome:
    """A step's whole result. Games, and envs that a program drives, need more than a `Turn`."""

    turn: Turn
    observation: list[Message] = field(default_factory=list)
    info: Info = field(default_factory=Info)
    truncated: bool = False


class ChatEnv(gym.Env[list[Message], Action]):
    """A task that speaks chat messages.

    An observation is the list of new messages. An action is the assistant's text, or an assistant message.
    Its tool calls are run and answered; an action with no call goes to `respond`, which by default asks the
    verifier and ends the episode. A stateful task overrides `begin`, `respond` and `end`.

    Args:
        data: Rows, a path or a hub id; or a function `(rng, split)` that makes one row.
        columns: For each field, such as `question`, the column that holds it.
        verifier: A function `(response, task)` giving a bool, a number or a `Verdict`. It may be async.
            It may also have the parameters `messages`, `calls` and `tokens`.
        group_verifier: A function `(conversations, task)` giving a score for each, which `rollout` adds.
        tools: Typed functions that the model may call. They may be async. A row's `tools` choose among them.
        solution: A function of the task giving a response that deserves full reward.
        probes: A function of the task giving, by name, responses or lists of actions that deserve nothing.
        system_prompt: A system message that opens every episode.
        split: "train" or "test", for a generator or a hub data set. Rows and files are served whole.
        max_turns: The episode is truncated after this many actions.
        max_tool_output: A tool's result is cut to this many characters.
        tool_timeout: Seconds after which a tool call's result is an error.
        parallel_tools: Run the calls of one turn at the same time, and not one after another.
        skip_bad_rows: Leave out rows that cannot be used, up to a tenth. If false, the first is an error.
        images: If false, the task is text only: rows' images are left out, and a note stands for any other.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012  Gymnasium declares it this way
    seats: tuple[str, ...] = ()  # the agents that the policy may play, in a multi-agent game
    plays_several_seats = False
    hears_cut_off_replies = runs_a_program = counts_tokens = False  # see `toolgym.interface.Traits`
    skip_bad_rows = True
    _has_one_way = True  # if false, other calls than the solution's may be right, so the audit varies none
    _is_validating = False  # whether rows are being validated, so that no verdict may be taken for granted
    shows_images = False  # whether its tools or later turns give images, which a prompt does not reveal
    _as_generated: Mapping[str, Any] = {}  # the arguments under which rows are played as generated tasks are
    needs_tools = False  # whether a model cannot win without them, although `solution()` can
    user: Callable[[list[Message], Task], str | None] | None = None  # `SimulatedUser` sets it

    @checked
    def __init__(
        self,
        data: Data,
        *,
        columns: Columns | None = None,
        verifier: Verifier | None = None,
        group_verifier: GroupVerifier | None = None,
        tools: Iterable[Tool] = (),
        solution: Callable[[Task], str] | None = None,
        probes: Callable[[Task], Probes] | None = None,
        system_prompt: Text | None = None,
        split: str = "train",
        max_turns: Count = 10,
        max_tool_output: Count = 16_000,
        tool_timeout: Seconds | None = None,
        parallel_tools: Flag = False,
        render_mode: str | None = None,
        skip_bad_rows: Flag = True,
        images: Flag = True,
    ) -> None:
        if split not in SPLITS:
            raise InputError(f"split must be 'train' or 'test', not {split!r}")
        if not callable(verifier or group_verifier) and self._needs_verifier():
            raise InputError(f"a task needs verifier=, a function of (response, task), not {verifier!r}")
        self.observation_space = MessagesSpace()
        self.action_space = ReplySpace()
        self.render_mode = render_mode
        self.split = split
        self.max_turns = max_turns
        self.skip_bad_rows = skip_bad_rows
        self._verifier = verifier
        self.group_verifier = group_verifier
        self._solution = solution or getattr(verifier, "solution", None)
        self._probes = probes
        self._system_prompt = system_prompt
        self._toolbox = self._own_tools = Toolbox(tools, max_tool_output, tool_timeout, parallel_tools)
        self._images = images
        self._image_field = next((name for name in columns or () if name in FIELDS), None)
        self._has_opened = False
        self.shows_images = images and (self.shows_images or self._toolbox.returns_images)
        self._call_record: list[Call] = []
        self._token_record: list[int | None] = []
        if verifier and asks_for(verifier, "tokens"):
            self.counts_tokens = True
        self._tasks: Rows | Generated
        self._given_rows: Rows | None = None  # before `read_row`
        if callable(data):
            if columns:
                raise InputError("columns applies only to data, not to generated tasks")
            self._tasks = Generated(data, split, self.read_row)
        else:
            self._given_rows = self._arrange(load_fields(data, columns, split))
            self._tasks = self._given_rows.read_with(self.read_row, skip_bad_rows)
        self._next_row = 0
        self._turns_taken = 0
        self._running = False
        self._begun = False
        self.task = Task({}, "the task before reset()")
        self.messages: list[Message] = []

    @property
    def num_tasks(self) -> int | None:
        """The number of rows, or None for a generator."""
        return len(self._tasks) if isinstance(self._tasks, Rows) else None

    @property
    def has_splits(self) -> bool:
        """Whether `split="test"` serves other tasks than `split="train"`."""
        return self._tasks.has_splits

    def task_at(self, index: int) -> Task:
        """Return a task without starting an episode. Other envs may share it, so do not change its values."""
        if isinstance(task := self._tasks[index], BadRow):
            raise BadRowError(task.fault)
        return task

    def usable_indices(self, indices: Iterable[int]) -> Iterator[int]:
        """Leave out the indices for which `task_at` would raise `BadRowError`."""
        if isinstance(self._tasks, Generated) or not self.skip_bad_rows:
            return iter(indices)
        return (index for index in indices if not isinstance(self._tasks[index], BadRow))

    def images_key(self, task: Task) -> str:
        """Return what tells a row's images from another row's. It is empty if the row shows none."""
        rows = self._tasks if isinstance(self._tasks, Rows) else None
        return images_key(task, rows) if self._images and may_have_images(task) else ""

    @classmethod
    def read_row(cls, row: Task) -> Row:
        """Check a row and return its task's fields. The first 10,000 pass through when the env is made."""
        if cls.begin is ChatEnv.begin:
            _opening(row)
        return row

    def begin(self, task: Task) -> "Shown | list[Message]":
        """Set up an episode's state, and return the user's first words and images, or the opening messages.

        The row's images are added, unless this returns images of its own.
        """
        return _opening(task)

    def tools_for(self, task: Task) -> Iterable[Tool]:
        """Return an episode's tools: by default those in the row's `tools`, or else all. It follows `begin`.

        A tool may be a JSON schema alone. A reply that calls such a tool goes to `respond`, as text.
        """
        return tools_of_row(self._own_tools.given, task, type(self).__name__)

    def run_tool(self, name: str, arguments: Mapping[str, Any] | None = None) -> str:
        """Call one of the episode's tools yourself, such as to read a server's state in `respond`."""
        if (result := self._toolbox.run(ToolCall(name, dict(arguments or {})))).failed:
            raise InfrastructureError(f"the task's own call of {name} failed. {result.text}")
        return result.text

    def respond(self, response: str) -> Turn:
        """Answer a reply that has no call to run."""
        verdict = self.verify(response)
        return Turn(reward=verdict.score, done=True, reason=verdict.reason, parts=verdict.parts)

    def end(self) -> None:
        """Release what the episode held. It is called once after each `begin`, however the episode ends."""

    def verify(self, response: str) -> Verdict:
        """Ask the verifier about a response to the current task."""
        if self._verifier is None:
            if self.group_verifier:
                return Verdict(0.0)
            raise InputError(f"{type(self).__name__} was made without verifier=")
        record = Record(self.messages, self._call_record, self._token_record)
        return run_verifier(self._verifier, response, self.task, record)

    def solution(self) -> str:
        """Return a response to the current task that deserves full reward."""
        return self._solution(self.task) if self._solution else self.task.text("answer")

    def probes(self) -> Probes:
        """Return responses, or whole episodes as lists of actions, that deserve nothing, for the audit."""
        return self._probes(self.task) if self._probes else {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Message], dict[str, Any]]:
        """Start an episode. `options={"index": i}` picks its task.

        Otherwise rows are served in order, starting from row `seed`, and a generator draws from the seed.
        """
        super().reset(seed=seed)
        self.abandon_episode()
        index = self._pick_index(seed, options or {})
        self.task = self.task_at(index).copy()
        self.messages, self._call_record, self._token_record, self._turns_taken = [], [], [], 0
        self._begun = True
        try:
            self._before_begin(self.task)
            opening = self._with_row_images(_as_messages(self.begin(self.task)))
            self._toolbox = self._own_tools.with_tools(self.tools_for(self.task))
        except InputError as error:  # such as a row whose database is missing
            raise error if isinstance(error, BadRowError) else BadRowError(str(error)) from error.__cause__
        self.shows_images |= self._images and self._toolbox.returns_images
        if self._system_prompt:
            own = opening[1:] if opening[0]["role"] == "system" else opening
            opening = [{"role": "system", "content": self._system_prompt}, *own]
        self._running = True
        return self._say(copy.deepcopy(opening)), {"index": index, **self._opening_info()}

    def step(self, action: Action) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        """Take the assistant's reply. After an exception the episode is over, and has no reward."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset() first")
        reply = _as_message(action)
        self._running = False
        try:
            return self._take_turn(reply)
        finally:
            if not self._running:
                self.abandon_episode()

    def close(self) -> None:
        self.abandon_episode()

    def interrupt(self) -> None:
        """Called from another thread when a running `step` or `reset` is given up on, to end it sooner."""

    def _arrange(self, rows: Rows) -> Rows:
        """Turn a file's rows into tasks, for a family whose files do not hold one task in each row."""
        return rows

    def _before_begin(self, task: Task) -> None:
        """What a family sets up before `begin`, which its subclasses are free to replace."""

    def _with_row_images(self, opening: list[Message]) -> list[Message]:
        task, is_first, self._has_opened = self.task, not self._has_opened, True
        rows = self._tasks if isinstance(self._tasks, Rows) else None
        if not may_have_images(task):
            opening = [
                with_sound_content(each) if isinstance(each.get("content"), list) else each
                for each in opening
            ]
            if is_first and self._images and not (self.shows_images or self._places_images(opening)):
                warn_of_other_columns(task, rows)
            return opening
        # Only the row's own messages may name a path. Any other may come from a server.
        own = prompt if isinstance(prompt := task.get("prompt"), list) else []
        opening = [each if each in own else with_sound_content(each) for each in opening]
        if not self._images:
            return [*map(without_images, opening)]
        if self._places_images([each for each in opening if each not in own]):
            task, rows = Task({}, task.origin), None
        return with_row_images(opening, task, rows, field=self._image_field)

    def _places_images(self, written: list[Message]) -> bool:
        """Whether `begin`, which wrote these messages, has decided how the row's images are shown."""
        return bool(image_urls(written))

    def _needs_verifier(self) -> bool:
        return type(self).respond is ChatEnv.respond

    def _audit_note(self) -> str | None:
        """Return what the audit should say of how the current task is graded."""
        return None

    def _opening_info(self) -> Info:
        return {"tools": self._toolbox.schemas()}

    def _outcome_of(self, reply: Message) -> Outcome:
        if self._toolbox.runs(calls := read_calls(reply)):
            return self._run_calls(calls)
        self._call_record += [call.as_dict() for call in calls]
        is_answer = calls and self._toolbox.given
        words = self.user(self.messages, self.task) if self.user and not is_answer else None
        turn = Turn(words) if words else self.respond(calls_as_text(reply))
        return Outcome(turn, _from_user(turn.message))

    def abandon_episode(self) -> None:
        """Release what a running episode holds. The env can be reset again."""
        begun, self._begun, self._running = self._begun, False, False
        if begun:
            try:
                self.end()
            finally:
                self._toolbox.close()

    def _take_turn(self, reply: Message) -> tuple[list[Message], float, bool, bool, dict[str, Any]]:
        self._turns_taken += 1
        self._token_record.append(reply.pop("tokens", None))
        self.messages.append(reply)
        outcome = self._outcome_of(reply)
        turn = outcome.turn
        reward = finite_reward(turn.reward, self.task.origin)
        terminated = bool(turn.done)
        truncated = not terminated and (outcome.truncated or self._turns_taken >= self.max_turns)
        self._running = not (terminated or truncated)
        info: dict[str, Any] = {"tool_calls": 0, "tool_errors": 0, **outcome.info}
        if turn.parts:
            info["parts"] = {
                name: finite_reward(score, self.task.origin) for name, score in turn.parts.items()
            }
        if not self._running:
            is_own_end = terminated or outcome.truncated
            info["reason"] = turn.reason if is_own_end else f"no end within {self.max_turns} turns"
        return self._say(outcome.observation), reward, terminated, truncated, info

    def render(self) -> Any:
        """Return the conversation so far as text, under `render_mode="ansi"`."""
        return transcript(self.messages) if self.render_mode == "ansi" else None

    def _pick_index(self, seed: int | None, options: dict[str, Any]) -> int:
        if unknown := options.keys() - {"index"}:
            raise InputError(f"reset() has no option {min(unknown)!r}; it takes 'index'")
        count = self.num_tasks
        if "index" in options:
            index: int = check("index", options["index"], Natural)
            if count is not None and index >= count:
                raise InputError(f"index {index} is past the last of {count} rows")
        elif count is None:
            index = int(self.np_random.integers(GENERATED_INDICES))
        else:
            first = self._next_row if seed is None else operator.index(seed)
            index = next(self.usable_indices(row % count for row in range(first, first + count)))
        self._next_row = index + 1
        return index

    def _run_calls(self, calls: list[ToolCall]) -> Outcome:
        made = copy.deepcopy([call.as_dict() for call in calls])  # a tool may change its arguments
        results = self._within_image_limit(self._toolbox.run_all(calls))
        for call, result in zip(made, results, strict=True):
            self._call_record.append(call | {"error": result.text} if result.failed else call)
        messages = [
            {
                "role": "tool",
                "tool_call_id": call.id or f"call_{self._turns_taken}_{number}",
                "content": result.content,
            }
            for number, (call, result) in enumerate(zip(calls, results, strict=True))
        ]
        failures = sum(result.failed for result in results)
        return Outcome(Turn(), messages, {"tool_calls": len(calls), "tool_errors": failures})

    def _within_image_limit(self, results: list[ToolResult]) -> list[ToolResult]:
        if not self._images or list not in [type(result.content) for result in results]:
            return results
        room, kept = MAX_IMAGES - len(image_urls(self.messages)), []
        for result in results:
            fits = (count := len(image_urls([{"content": result.content}]))) <= room
            kept.append(result if fits else failure(f"an episode may show at most {MAX_IMAGES} images"))
            room -= count * fits
        return kept

    def _say(self, messages: list[Message]) -> list[Message]:
        for place, message in enumerate(messages):
            if isinstance(content := message.get("content"), str):  # every step of a text task comes here
                message["content"] = well_formed(content)
                continue
            message = with_sound_content(message)
            messages[place] = message if self._images else without_images(message)
            require_few_images(len(image_urls(self.messages + messages[: place + 1])))
        self.messages.extend(map(dict, messages))
        return messages


def _opening(task: Task) -> str | list[Message]:
    return own_prompt(task) or task.text("question", "prompt")


def _as_messages(opening: Any) -> list[Message]:
    if isinstance(opening, str):
        return [{"role": "user", "content": opening}]
    if isinstance(opening, list | tuple) and all(
        isinstance(each, Mapping) and "role" in each for each in opening
    ):
        return list(opening)
    if not (messages := _from_user(opening)):
        raise InputError(f"begin() must return text, images or messages, not {opening!r:.40}")
    return messages


def _from_user(shown: Any) -> list[Message]:
    if not isinstance(shown, str) and (isinstance(shown, Mapping | np.ndarray) or is_pil_image(shown)):
        shown = [shown]
    return [{"role": "user", "content": list(shown) if isinstance(shown, tuple) else shown}] if shown else []


def _as_message(action: Action) -> Message:
    if action not in _REPLIES:
        raise InputError(f"an action is text or an assistant message, not {action!r:.80}")
    message = {"role": "assistant", "content": action} if isinstance(action, str) else dict(action)
    return with_sound_calls(message | {"content": well_formed(content_text(message))})
