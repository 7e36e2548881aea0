"""An episode's limits, and keeping a long one within the model's window.

A conversation that has outgrown the window is cut back to half of the room beside its opening. A new branch
then lasts for many turns, and the tokens that sampling and training read stay in proportion to the episode.
"""

import bisect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from toolgym.arguments import Count, Seconds, checked
from toolgym.chat.messages import (
    Message,
    content_of,
    content_text,
    image_urls,
    is_image,
    message_text,
    parts_of,
    transcript,
    visible,
    with_text_added,
    without_images,
)
from toolgym.errors import InputError, require_choice
from toolgym.verdict import MAX_REWARD
from toolgym_agent.policies.base import Policy
from toolgym_agent.policies.tokens import TokenPolicy, check_prompt_fits
from toolgym_agent.trajectory import Trajectory
from toolgym_agent.transcript import Transcript

WhenFull = Literal["stop", "clip", "drop", "summarise"]
Unfinished = Literal["lowest", "skip", "grade"]
CLIPPED_CHARACTERS = 200
NOTES_REQUEST = (
    "Write brief notes for going on with this task: what was done, what was found, and what is left."
)
NOTICE = "Your budget is nearly used up. Finish now, and give your final answer."
NOTES_HEADING = "Your notes on the work so far:"
_BYTES_PER_TOKEN = 3  # for an endpoint, whose tokenizer is unknown; most text has more
_TOKENS_PER_IMAGE = 1000  # for an endpoint too
_CUT = "\n[...]\n"


@checked
@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on an episode, beside the env's own.

    Attributes:
        max_reply_tokens: The most tokens sampled for one reply.
        max_episode_tokens: The most tokens sampled for all its replies.
        max_seconds: The time that its turns may take in the env. Waiting for the model does not count, so
            that a busy sampler costs no reward.
        max_context_tokens: A smaller window than the model's own.
        when_full: What happens when the next reply would not fit the window: "stop" the episode, "clip" old
            tool output, "drop" old turns, or have the model "summarise" them.
        unfinished: The reward of an episode that meets a limit before it answers. "lowest" is what it had
            earned, but no more than any finished episode of its group. A number is a fixed reward. "skip"
            leaves it unscored. "grade" gives a cut-off answer to the verifier, and is otherwise "lowest".
        max_thinking_tokens: A thought still open after so many tokens is closed, and the reply goes on.
        notice_at: Once no more than this share of the window, the episode's tokens or its turns is left,
            the model is told to finish. It is told once, at the end of an observation.
    """

    max_reply_tokens: Count = 512
    max_episode_tokens: Count | None = None
    max_turns: Count | None = None
    max_seconds: Seconds | None = None
    max_context_tokens: Count | None = None
    when_full: WhenFull = "stop"
    unfinished: Unfinished | float = "lowest"
    max_thinking_tokens: Count | None = None
    notice_at: float | None = None

    def __post_init__(self) -> None:
        if (self.max_thinking_tokens or 0) >= self.max_reply_tokens:
            raise InputError(
                f"max_thinking_tokens must be less than max_reply_tokens, to leave room for an answer; "
                f"they are {self.max_thinking_tokens} and {self.max_reply_tokens}"
            )
        if self.notice_at is not None and not 0 < self.notice_at < 1:
            raise InputError(f"notice_at is a share between 0 and 1, such as 0.2, not {self.notice_at}")
        require_choice("when_full", self.when_full, get_args(WhenFull))
        if isinstance(self.unfinished, bool) or not isinstance(self.unfinished, int | float):
            require_choice("rule for unfinished episodes", self.unfinished, get_args(Unfinished))
        elif not abs(self.unfinished) <= MAX_REWARD:
            raise InputError(f"unfinished must be a reward within ±{MAX_REWARD:g}, not {self.unfinished}")


class Window:
    def __init__(self, policy: Policy, budget: Budget) -> None:
        self._policy = policy
        self._budget = budget
        own = policy.context_length if isinstance(policy, TokenPolicy) else None
        self._size = min(filter(None, (budget.max_context_tokens, own)), default=0)
        if budget.when_full != "stop" and not self._size:
            raise InputError(
                f"when_full={budget.when_full} needs max_context_tokens, to know the model's window"
            )

    def share_left(self, speaker: Transcript) -> float:
        """A window that is made room in never ends an episode, so it counts as empty."""
        is_limit = self._size and self._budget.when_full == "stop"
        return 1 - self._length(speaker.view()) / self._size if is_limit else 1.0

    async def make_room(self, speaker: Transcript, reply_tokens: int, seed: int) -> int | None:
        """Return the room for a reply, or None where the policy's own limit is all there is."""
        if self._budget.when_full == "stop" and not self._budget.max_context_tokens:
            return None
        limit, length = max(self._size - reply_tokens, self._size // 2), self._length(speaker.view())
        thread = speaker.thread
        if not speaker.episode.rewards:
            check_prompt_fits(speaker.episode.index, length, self._size)
        if length > limit and self._budget.when_full != "stop" and len(thread.messages) > len(thread.opening):
            thread.messages = await self._shortened(speaker, limit, seed)
            thread.branch, thread.is_shortened = None, True
            length = self._length(speaker.view())
        return self._size - length

    async def _shortened(self, speaker: Transcript, limit: int, seed: int) -> list[Message]:
        def length(messages: list[Message]) -> int:
            return self._length(speaker.view_of(messages, thread.tools))

        thread, how = speaker.thread, self._budget.when_full
        opening = thread.messages[: len(thread.opening)]
        turns = _turns(thread.messages[len(opening) :])
        target = (length(thread.opening) + limit) // 2
        if how == "clip":
            old = ([*map(without_images, turn)] for turn in turns[:-1])
            turns = [*(_clipped(turn, CLIPPED_CHARACTERS) for turn in old), turns[-1]]
        dropped = _least(len(turns) - 1, lambda count: length(opening + _joined(turns[count:])) <= target)
        if how == "summarise" and dropped:
            tokens = max(min(self._budget.max_reply_tokens, (limit - target) // 2), 1)
            notes = await self._notes(speaker, opening + _joined(turns[:dropped]), tokens, seed)
            *first, last = thread.opening
            opening = [*first, with_text_added(last, f"\n\n{NOTES_HEADING}\n{notes}")]
        kept, newest = opening + _joined(turns[dropped:-1]), turns[-1]
        if length(kept + newest) <= limit:
            return kept + newest
        size = _most(newest, lambda size: length(kept + _clipped(newest, size)) <= limit)
        return kept + _clipped(newest, size)

    async def _notes(self, speaker: Transcript, messages: list[Message], tokens: int, seed: int) -> str:
        """The model writes them, so they are trained too, as part of the turn that follows."""

        def asking(size: int) -> Trajectory:
            view = speaker.view_of(
                [{"role": "user", "content": f"{_cut(text, size)}\n\n{NOTES_REQUEST}"}], []
            )
            view.stop_strings = []
            return view

        text = transcript(messages)
        size = _most([{"content": text}], lambda size: self._length(asking(size)) + tokens <= self._size)
        reply = await self._policy.reply(asking(size), max_tokens=tokens, seed=seed ^ 1)
        speaker.add_tokens(reply, None)
        action = reply.action or ""
        return visible(action if isinstance(action, str) else message_text(action)) or ""

    def _length(self, view: Trajectory) -> int:
        if isinstance(self._policy, TokenPolicy):
            return len(self._policy.prompt(view))
        text = json.dumps([[*map(without_images, view.messages)], view.tools], ensure_ascii=False)
        images = len(image_urls(view.messages))
        return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + images * _TOKENS_PER_IMAGE


def _turns(messages: list[Message]) -> list[list[Message]]:
    """Each is a reply and what answered it, so that no result is parted from its call."""
    turns: list[list[Message]] = []
    for message in messages:
        if message["role"] == "assistant" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def _joined(turns: list[list[Message]]) -> list[Message]:
    return [message for turn in turns for message in turn]


def _clipped(turn: list[Message], size: int) -> list[Message]:
    def clipped(message: Message) -> Message:
        parts = (part if is_image(part) else _cut(part["text"], size) for part in parts_of(message))
        return message | {"content": content_of(parts)}

    return [each if each["role"] == "assistant" else clipped(each) for each in turn]


def _cut(text: str, size: int) -> str:
    """Both ends stay, since a command's outcome is often its last line."""
    return text if len(text) <= size + len(_CUT) else text[: size // 2] + _CUT + text[len(text) - size // 2 :]


def _least(most: int, fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(most), True, key=fits)


def _most(messages: list[Message], fits: Callable[[int], bool]) -> int:
    """The most characters that each message may keep."""
    longest = max(len(content_text(message)) for message in messages)
    return longest if fits(longest) else longest - _least(longest, lambda cut: fits(longest - cut))
