"""Episodes as the page shows them: a short row for the list and the search, and the whole for a group."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from toolgym.chat.calls import OPEN, ToolCall, read_calls, split_calls
from toolgym.chat.client import REASONING_FIELDS
from toolgym.chat.messages import Message, message_text
from toolgym.errors import describe
from toolgym_agent import Branch, StopReason, Trajectory
from toolgym_agent.stored_images import IMAGE_NAME, url_of, urls_in
from toolgym_cli.evaluation.saved import question_place
from toolgym_cli.viewer.parts import Part
from toolgym_cli.viewer.tokens import Vocabulary

BRIEF = 240  # characters, in a cell of the list
_AS_THEY_ARE = (
    "task",
    "index",
    "member",
    "seat",
    "opening",
    "reward",
    "rewards",
    "parts",
    "stop",
    "reason",
    "trained",
)
_LIMITS = {
    StopReason.TURN_LIMIT: "It used up its turns",
    StopReason.REPLY_LIMIT: "Its last reply was cut off at the limit of tokens for one reply",
    StopReason.EPISODE_LIMIT: "It was cut off at the limit of tokens for an episode",
    StopReason.CONTEXT_FULL: "It filled the context",
    StopReason.TIME_LIMIT: "It ran out of time",
}
_RULES = {
    "lowest": "so it keeps what it had earned, but no more than the lowest finished episode of its group.",
    "fixed": "so it gets the fixed reward that the setting unfinished names.",
    "skip": "so it has no reward, since the setting unfinished is skip.",
    "grade": "and the verifier graded what there was, since the setting unfinished is grade.",
}
MALFORMED = TypeError, ValueError, LookupError, AttributeError, OverflowError  # a message has any shape
Shown = dict[str, Any]


def why_unfinished(episode: Trajectory) -> str:
    """One sentence on how an episode that met a limit came by its reward."""
    if not (limit := _LIMITS.get(episode.stop or StopReason.DONE)):
        return ""
    if rule := _RULES.get(episode.unfinished):
        return f"{limit}{' before it answered' * (episode.unfinished != 'grade')}, {rule}"
    ungraded = ", so that reply was not graded" * episode.cut_off
    return f"{limit}{ungraded}, and its reward is what its turns had earned or forfeited."


def searched_texts(message: Message) -> list[str]:
    """Its text, and what the page shows of a reply in another form, so that it can be copied and found."""
    texts = [_text(message)]
    if not _is_reply(message):
        return texts
    if message.get("tool_calls") or OPEN in texts[0]:
        for call in map(_shown_call, read_calls(message)):
            texts.append(" ".join([call["name"], *chain.from_iterable(call["arguments"])]))
    return texts + _reasoning(message)


def rows(part: Part, vocabulary: Vocabulary | None) -> Shown:
    """A match lies within one of the `texts`. The starts of prompts are apart, since most are shared."""
    starts: dict[tuple[str, ...], int] = {}
    prompt: _Prompt | None = None

    def row(episode: Trajectory) -> Shown:
        nonlocal prompt
        if not (prompt and prompt.is_of(episode)):
            prompt = _Prompt(episode, vocabulary)
        reason, reply = episode.reason or why_unfinished(episode), ""
        found = [reason, *prompt.texts]
        for message in episode.messages[episode.opening :]:
            found += (texts := searched_texts(message))
            reply = texts[0] if _is_reply(message) else reply
        if vocabulary is not None and episode.branches:
            first, *others = (vocabulary.text(own.tokens[_first_sampled(own) :]) for own in episode.branches)
            found += [prompt.tokens_text + first, *others]
        return {
            "task": episode.task,
            "index": episode.index,
            "group": episode.group,
            "member": episode.member,
            "seat": episode.seat,
            "reward": None if _is_conversation(episode) else episode.reward,
            "stop": episode.stop,
            "tokens": episode.sampled_tokens or sum(len(own.positions) for own in episode.branches),
            "question": prompt.question,
            "reply": reply[:BRIEF],
            "reason": reason[:BRIEF],
            "texts": found,
            "start": starts.setdefault(prompt.start, len(starts)),
        }

    return _each(part, row) | {"starts": [*starts]}


class _Prompt:
    """A prompt's text, split at its question. A group's episodes follow one another, and share it."""

    def __init__(self, episode: Trajectory, vocabulary: Vocabulary | None) -> None:
        self._source = messages, tokens = self._source_of(episode)
        asked, texts = question_place(episode), [*map(_text, messages)]
        self.question = texts[asked][:BRIEF] if texts else ""
        decoded = "" if vocabulary is None else vocabulary.text(tokens)
        at = found if (found := decoded.rfind(self.question)) >= 0 else len(decoded)
        self.start = (*texts[:asked], decoded[:at])
        self.texts, self.tokens_text = texts[asked:], decoded[at:]

    def is_of(self, episode: Trajectory) -> bool:
        return self._source == self._source_of(episode)

    @staticmethod
    def _source_of(episode: Trajectory) -> tuple[list[Message], list[int]]:
        first = episode.branches[0] if episode.branches else Branch()
        return episode.messages[: episode.opening], first.tokens[: _first_sampled(first)]


def wholes(part: Part, vocabulary: Vocabulary | None) -> Shown:
    """A branch's `spans` start at its first sampled token. Its prompt is among the `prompts`."""
    prompts: dict[tuple[str, ...], int] = {}

    def tokens(branch: Branch, vocabulary: Vocabulary, has_images: bool) -> Shown:
        read = vocabulary.with_runs_counted if has_images else vocabulary.pieces
        logprobs = [round(each, 4) for each in branch.logprobs] or [None] * len(branch.positions)  # type: ignore[list-item]
        spans = [
            {
                "pieces": vocabulary.pieces(branch.tokens[start:end]),
                "logprobs": logprobs[first : first + end - start],
            }
            if first is not None
            else {"pieces": read(branch.tokens[start:end])}
            for start, end, first in _spans(branch)
        ]
        prompt = tuple(read(branch.tokens[: _first_sampled(branch)]))
        return {"prompt": prompts.setdefault(prompt, len(prompts)), "spans": spans}

    def whole(episode: Trajectory) -> Shown:
        has_images = bool(urls_in(episode.messages))
        unscored: Shown = {"reward": None, "rewards": []} if _is_conversation(episode) else {}
        return {name: getattr(episode, name) for name in _AS_THEY_ARE} | {
            **unscored,
            "asked": question_place(episode),
            "why": why_unfinished(episode),
            "messages": [*map(_shown, episode.messages)],
            "branches": []
            if vocabulary is None
            else [tokens(own, vocabulary, has_images) for own in episode.branches],
        }

    return _each(part, whole) | {"prompts": [*prompts]}


def image_names(shown: Shown) -> Iterator[str]:
    """Of what `wholes` returned."""
    parts = (
        part for episode in shown["episodes"] for message in episode["messages"] for part in message["parts"]
    )
    return (part["image"] for part in parts if "image" in part)


def _each(part: Part, show: Callable[[Trajectory], Shown]) -> Shown:
    shown, faults = [], [*part.faults]
    for line, episode in part.episodes.items():
        try:
            shown.append(show(episode) | {"line": line})
        except MALFORMED as error:
            faults.append(f"{part.path}, line {line + 1}: {describe(error)}")
    return {"episodes": shown, "faults": faults}


def _is_conversation(episode: Trajectory) -> bool:
    """One that SFT read from a file. Nothing scored it, and its zero rewards only count its turns."""
    return episode.trained and not (episode.sampled_tokens or episode.reason or any(episode.rewards))


def _is_reply(message: Message) -> bool:
    return message.get("role") == "assistant"


def _text(message: Message) -> str:
    is_plain = type(content := message.get("content")) is str and not message.get("tool_calls")
    return content if is_plain else message_text(message)  # type: ignore[return-value]


def _reasoning(message: Message) -> list[str]:
    return [text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text][:1]


def _shown(message: Message) -> Shown:
    """Text in which a call is faulty stays whole, so that the fault can be seen."""
    content = message.get("content")
    parts = [*map(_shown_part, content)] if isinstance(content, list) else [{"text": str(content or "")}]
    text = "".join(part.get("text", "") for part in parts)
    calls = read_calls({**message, "content": text}) if _is_reply(message) else []
    if any(call.fault for call in calls):
        parts = [{"text": message_text({**message, "content": text})}]
    elif calls and not message.get("tool_calls"):
        parts = [{"text": split_calls(text)[0]}]
    thoughts = [{"text": thought} for thought in _reasoning(message)]
    return {"role": str(message.get("role")), "parts": thoughts + parts, "calls": [*map(_shown_call, calls)]}


def _shown_call(call: ToolCall) -> Shown:
    """An argument that is text stands as it is, so that code has its lines and no escapes."""
    arguments = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in call.arguments.items()
    ]
    return {"name": call.fault or call.name, "arguments": arguments}


def _shown_part(part: Any) -> dict[str, str]:
    """The page is given no URL from a file, so it can load nothing but checked images."""
    if (url := url_of(part)) is not None:
        return (
            {"image": url}
            if IMAGE_NAME.fullmatch(url)
            else {"text": "[an image that is not saved as a file]"}
        )
    return {"text": str(part.get("text", part) if isinstance(part, dict) else part)}


def _first_sampled(branch: Branch) -> int:
    return branch.positions[0] if branch.positions else len(branch.tokens)


def _spans(branch: Branch) -> Iterator[tuple[int, int, int | None]]:
    """Each run of tokens after the prompt: its start, its end and, if sampled, its place in `positions`."""
    positions, first = branch.positions, 0
    for place, position in enumerate(positions):
        following = positions[place + 1] if place + 1 < len(positions) else None
        if following != position + 1:
            yield positions[first], position + 1, first
            if (end := len(branch.tokens) if following is None else following) > position + 1:
                yield position + 1, end, None
            first = place + 1
