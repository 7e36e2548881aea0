"""An agent sends its whole history with each request. This finds the conversation that it continues."""

import functools
import hashlib
import json
from dataclasses import dataclass
from itertools import accumulate

from toolgym.chat.calls import read_calls
from toolgym.chat.messages import (
    Message,
    Part,
    ToolSchema,
    content_text,
    image_urls,
    is_image,
    parts_of,
    visible,
)


@dataclass(frozen=True)
class Placed:
    """A request's conversation. `news` is the messages that it adds: all of them, in a new conversation."""

    conversation: int
    news: list[Message]
    digest: bytes
    continues: bytes = b""


class Threads:
    """A request continues a conversation if it repeats all of it, with the last reply, and adds more.

    With `ignores_thoughts`, it may leave out the replies' reasoning, as most clients do.
    """

    def __init__(self, ignores_thoughts: bool = False) -> None:
        self._chained = functools.partial(_chained, ignores_thoughts)
        self._ends: dict[bytes, int] = {}
        self._count = 0

    def place(self, messages: list[Message], tools: list[ToolSchema]) -> Placed:
        digests = list(accumulate(messages, self._chained, initial=_digest(b"", tools)))
        for known in reversed(range(1, len(messages))):
            if messages[known]["role"] == "assistant":  # not a recorded reply, so the history was rewritten
                break
            if digests[known] in self._ends:
                return Placed(self._ends[digests[known]], messages[known:], digests[-1], digests[known])
        self._count += 1
        return Placed(self._count - 1, messages, digests[-1])

    def note_reply(self, placed: Placed, reply: Message) -> None:
        self._ends.pop(placed.continues, None)
        self._ends[self._chained(placed.digest, reply)] = placed.conversation


def _chained(ignores_thoughts: bool, before: bytes, message: Message) -> bytes:
    """Extend a history's hash, ignoring what clients alter: empty fields, trimming and JSON spacing."""
    content: object
    if message["role"] == "assistant":
        text = content_text(message)
        content = ((visible(text) or "") if ignores_thoughts else text).strip()
    else:
        content = _with_images_hashed(message)
    calls = [(call.name, call.arguments) for call in read_calls(message)] if message.get("tool_calls") else []
    return _digest(before, [message["role"], content, calls])


def _with_images_hashed(message: Message) -> str | list[Part]:
    if not image_urls([message]):
        return content_text(message)
    return [
        {"image": hashlib.sha256(part["image_url"]["url"].encode(errors="replace")).hexdigest()}
        if is_image(part)
        else part
        for part in parts_of(message)
    ]


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
