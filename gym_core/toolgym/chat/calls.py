"""Finding the tool calls in an action. Whatever the model wrote, nothing here raises."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NoReturn

from toolgym.chat.messages import Action, Message, content_text, split_reasoning, well_formed
from toolgym.errors import InputError

OPEN, CLOSE = "<tool_call>", "</tool_call>"
MAX_CALLS = 64
MAX_DEPTH = 100
CALL_SHAPE = '{"name": ..., "arguments": {...}}'
_SPACE = re.compile(r"\s*")
_THOUGHT_END = "</think>"
_THOUGHT_OR_CALL = re.compile(rf"<think>|{OPEN}|\[TOOL_CALLS\]")
_CALL_START = re.compile(
    rf"(?:{OPEN}|\[ARGS\])\s*+(?P<json>\{{)|{OPEN}\s*+(?:<function=|[\w.-]++\s*+<arg_key>)"
)

Call = dict[str, Any]  # as users see a call: its `name`, its `arguments` and, if it went wrong, an `error`


@dataclass(frozen=True)
class ToolCall:
    """One call as the model wrote it. A malformed call has a `fault`, which the model gets as its result."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    fault: str | None = None

    def as_dict(self) -> Call:
        return {"name": self.name, "arguments": self.arguments} | (
            {"error": self.fault} if self.fault else {}
        )

    def to_openai(self, default_id: str) -> dict[str, Any]:
        function = {
            "name": self.name,
            "arguments": well_formed(json.dumps(self.arguments, ensure_ascii=False)),
        }
        return {"id": self.id or default_id, "type": "function", "function": function}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def call_text(name: str, arguments: object) -> str:
    return f"{OPEN}{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}{CLOSE}"


def tool_calls(reply: Action) -> list[Call]:
    """Return the calls in a reply's text or in an assistant message, each as `{"name", "arguments"}`.

    A malformed call also has an `error`, so it equals no right one. Calls in reasoning do not count.
    """
    if not isinstance(reply, str | Mapping):
        raise InputError(f"tool_calls takes text or one message, not {reply!r:.80}")
    calls = split_calls(reply)[1] if isinstance(reply, str) else read_calls(reply)
    return [call.as_dict() for call in calls]


def calls_as_text(reply: Message) -> str:
    """Return a reply's content with its native calls written out, so that `tool_calls` finds just those."""
    if not reply.get("tool_calls"):
        return content_text(reply)
    reasoning, words = split_reasoning(content_text(reply))
    # Beside native calls, those in the text do not count, and an open thought would hide the real ones.
    words = _THOUGHT_OR_CALL.sub(" ", words)
    blocks = (
        OPEN + CLOSE if call.fault else call_text(call.name, call.arguments) for call in read_calls(reply)
    )
    return "\n".join(filter(None, [reasoning + words, *blocks]))


def read_calls(message: Message) -> list[ToolCall]:
    """Return an assistant message's native calls or, if it has none, those written in its text."""
    if not (native := message.get("tool_calls")):
        return split_calls(content_text(message))[1]
    if len(native) > MAX_CALLS:
        return [_too_many()]
    return [_native_call(entry) for entry in native]


def split_calls(text: str) -> tuple[str, list[ToolCall]]:
    """Return the text without its `<tool_call>` blocks, and their calls. Calls in reasoning do not count."""
    reasoning, body = split_before_calls(text)
    if OPEN not in body:
        return text, []
    blocks = list(islice(_blocks(body), MAX_CALLS + 1))
    if len(blocks) > MAX_CALLS:
        return text, [_too_many()]
    starts, ends, calls = zip(*blocks, strict=True)
    between = [body[left:right] for left, right in zip((0, *ends), (*starts, len(body)), strict=True)]
    return (reasoning + "".join(between)).strip(), list(calls)


def split_before_calls(text: str) -> tuple[str, str]:
    """Split a reply after its reasoning. A `</think>` in a call's argument does not end the reasoning."""
    split, position = 0, 0
    for start in islice(_CALL_START.finditer(text, 0, max(text.rfind(_THOUGHT_END), 0)), 4 * MAX_CALLS):
        if start.start() >= position and (end := _end_of_call(text, start)):
            split, position = _after_thought(text, position, start.start()) or split, end
    split = _after_thought(text, position, len(text)) or split
    if (next_mark := _THOUGHT_OR_CALL.search(text, split)) and next_mark[0] == "<think>":
        return text, ""  # a call in a thought that is left open is a draft
    return text[:split], text[split:]


def _after_thought(text: str, start: int, end: int) -> int:
    return 0 if (found := text.rfind(_THOUGHT_END, start, end)) < 0 else found + len(_THOUGHT_END)


def _end_of_call(text: str, start: re.Match[str]) -> int | None:
    if start["json"]:
        with suppress(ValueError, RecursionError):
            return DECODER.raw_decode(text, start.start("json"))[1]
        return None
    close = text.find(CLOSE, start.end())
    return None if close < 0 or text.find(OPEN, start.end(), close) >= 0 else close


def plain_json(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Return a copy that any file, template or request can hold. Raises `ValueError` or `RecursionError`."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        _refuse_constant(str(value))
    if isinstance(value, dict | list) and not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {plain_json(key): plain_json(item, depth - 1) for key, item in value.items()}
    return [plain_json(item, depth - 1) for item in value] if isinstance(value, list) else value


def with_sound_calls(message: Message) -> Message:
    """Make a reply's native calls safe to copy, save and send. One that was not stays a malformed call."""
    entries = message.get("tool_calls")
    return message | {"tool_calls": [*map(_sound_entry, entries)]} if isinstance(entries, list) else message


def _sound_entry(entry: object) -> Any:
    try:
        return plain_json(entry)
    except (ValueError, RecursionError):
        call = _native_call(entry)
        function = {"name": call.name, "arguments": call.fault or json.dumps(call.arguments)}
        return plain_json({"id": call.id, "type": "function", "function": function})


def call_from(value: object, call_id: str | None = None) -> ToolCall:
    """Check a decoded `{"name": ..., "arguments": ...}`. The arguments may themselves be JSON text."""
    if not isinstance(value, Mapping) or not isinstance(name := value.get("name"), str):
        return ToolCall(id=call_id, fault=f"a call must look like {CALL_SHAPE}")
    name, arguments = well_formed(name), value.get("arguments", {})
    try:
        if isinstance(arguments, str):
            arguments = DECODER.decode(arguments.strip() or "{}")
        if not isinstance(arguments, Mapping):
            return ToolCall(name, id=call_id, fault="the arguments must be a JSON object")
        return ToolCall(name, plain_json(dict(arguments)), call_id)
    except (ValueError, RecursionError) as error:
        return ToolCall(name, id=call_id, fault=_not_json(error))


def _native_call(entry: object) -> ToolCall:
    if not isinstance(entry, Mapping):
        return call_from(None)
    call_id = entry.get("id")
    return call_from(entry.get("function"), call_id if isinstance(call_id, str) else None)


def _blocks(text: str) -> Iterator[tuple[int, int, ToolCall]]:
    end = 0
    while (start := text.find(OPEN, end)) >= 0:
        call, end = _block(text, start + len(OPEN))
        yield start, end, call


def _block(text: str, start: int) -> tuple[ToolCall, int]:
    # The JSON decides where a block ends, since a string argument may hold the closing tag.
    try:
        value, end = DECODER.raw_decode(text, _skip_space(text, start))
    except (ValueError, RecursionError) as error:
        fault = _not_json(error)
    else:
        end = _skip_space(text, end)
        if text.startswith(CLOSE, end):
            return call_from(value), end + len(CLOSE)
        if end == len(text):  # a server that stops on the closing tag leaves it out
            return call_from(value), end
        fault = f"expected {CLOSE} after the call's JSON"
    close = text.find(CLOSE, start)
    return ToolCall(fault=fault), len(text) if close < 0 else close + len(CLOSE)


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _not_json(error: Exception) -> str:
    cause = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
    return f"the call is not valid JSON ({cause[:80]})"


def _too_many() -> ToolCall:
    return ToolCall(fault=f"at most {MAX_CALLS} calls fit in one turn, so none was run")
