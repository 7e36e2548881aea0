"""Rows of ordinary conversation files as episodes: OpenAI's `messages`, ShareGPT's, and prompt-completion."""

import json
from collections.abc import Mapping
from itertools import dropwhile
from typing import Any

from toolgym import Task
from toolgym.chat.calls import ToolCall, read_calls, split_calls
from toolgym.chat.messages import Message, ToolSchema, content_text, is_message, join_text_parts
from toolgym.data.images import with_row_images
from toolgym.data.sources import Rows
from toolgym.data.task import unpacked
from toolgym.errors import InputError
from toolgym.tools.rows import listed
from toolgym_agent import StopReason, Trajectory

_COLUMNS = ("messages", "conversations", "conversation")
_BODIES = ("content", "value", "tool_calls", "function_call")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}


def read_conversation(row: Task, index: int, rows: Rows | None = None) -> Trajectory:
    """The paths of its images start at the folder of `rows`."""
    messages = with_row_images([_message(each, row.origin) for each in _turns(row)], row, rows)
    for message in messages:
        if not is_message(message):
            raise InputError(
                f"{row.origin}: a message from {message['role']!r} has no known role, "
                "or content that is neither text nor images"
            )
    if isinstance(system := row.get("system"), str) and system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return demonstration(index, messages, _tools(row), row.origin)


def demonstration(index: int, messages: list[Message], tools: list[ToolSchema], origin: str) -> Trajectory:
    """Calls become native ones with ids, so that each model's template writes them in its own format."""
    messages, unanswered = [*messages], []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            calls = read_calls(message) if tools or message.get("tool_calls") else []
            if fault := next((call.fault for call in calls if call.fault), None):
                raise InputError(f"{origin}: message {place + 1} has a call that cannot be read: {fault}")
            entries = [call.to_openai(f"call{place:03d}{number:02d}") for number, call in enumerate(calls)]
            if entries:
                text = (
                    content_text(message)
                    if message.get("tool_calls")
                    else split_calls(content_text(message))[0]
                )
                messages[place] = message | {"content": text, "tool_calls": entries}
            unanswered = [entry["id"] for entry in entries]
        elif message["role"] == "tool" and unanswered:
            own = message["tool_call_id"] if message.get("tool_call_id") in unanswered else unanswered[0]
            messages[place] = message | {"tool_call_id": own}
            unanswered.remove(own)
    asked = next((place for place, each in enumerate(messages) if each["role"] == "user"), len(messages))
    replies = [place for place, each in enumerate(messages) if place > asked and each["role"] == "assistant"]
    replies = [*dropwhile(lambda place: messages[place].get("weight") == 0, replies)]  # part of the prompt
    if not replies:
        raise InputError(f"{origin} has no assistant message after a user's, so there is nothing to train on")
    return Trajectory(
        index=index,
        tools=tools,
        messages=messages,
        opening=replies[0],
        rewards=[0.0] * len(replies),
        stop=StopReason.DONE,
        tool_calls=sum(len(messages[place].get("tool_calls") or ()) for place in replies),
    )


def _turns(row: Task) -> list[Any]:
    if column := next((name for name in _COLUMNS if row.get(name) is not None), None):
        turns = unpacked(row[column])
        if not isinstance(turns, list) or not turns:
            raise InputError(f"{row.origin}: {column!r} must be a list of messages")
        return turns
    if "prompt" not in row or "completion" not in row:
        raise InputError(
            f"{row.origin} needs messages, conversations, or prompt and completion; it has {', '.join(row)}"
        )
    prompt, completion = _side(row, "prompt", "user"), _side(row, "completion", "assistant")
    return [
        *({**each, "weight": 0} if each.get("role") == "assistant" else each for each in prompt),
        *completion,
    ]


def _side(row: Task, column: str, role: str) -> list[Any]:
    value = unpacked(row[column])
    is_chat = (
        isinstance(value, list)
        and value
        and all(isinstance(each, Mapping) and "role" in each for each in value)
    )
    return value if is_chat else [{"role": role, "content": row.text(column)}]


def _message(turn: Any, origin: str) -> Message:
    if not isinstance(turn, Mapping):
        raise InputError(f"{origin}: a message must have a role and content, and {turn!r:.60} has not")
    fields = {
        key: unpacked(value) if key == "tool_calls" else value
        for key, value in turn.items()
        if value is not None
    }
    speaker = str(fields.pop("from", None) or fields.get("role")).strip().lower()
    if not any(key in fields for key in _BODIES):
        raise InputError(f"{origin}: a message from {speaker!r} has no content; it has {', '.join(fields)}")
    content = fields.pop("value", fields.get("content", ""))
    message = join_text_parts(fields | {"role": _ROLES.get(speaker, speaker), "content": content})
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _calls(unpacked(content), origin)}
    elif "function_call" in message:  # OpenAI's older form
        message["tool_calls"] = _calls(unpacked(message.pop("function_call")), origin)
    elif message["role"] == "tool" and not (isinstance(message["content"], str) or _has_image(content)):
        message["content"] = json.dumps(content, ensure_ascii=False)
    return message


def _has_image(content: object) -> bool:
    """A tool's result may be any JSON, such as a search's hits, each with its type and its link."""
    parts = (part for part in content if isinstance(part, Mapping)) if isinstance(content, list) else ()
    return any(part.get("type") in ("image", "image_url") and not part.get("url") for part in parts)


def _calls(value: Any, origin: str) -> list[dict[str, Any]]:
    entries = []
    for call in value if isinstance(value, list) else [value]:
        arguments = unpacked(call.get("arguments", {})) if isinstance(call, Mapping) else None
        if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
            raise InputError(f"{origin}: a function call needs a name and arguments, and has {call!r:.60}")
        entries.append(
            {"type": "function", "function": ToolCall(call["name"], arguments).to_openai("")["function"]}
        )
    return entries


def _tools(row: Task) -> list[ToolSchema]:
    schemas = listed(row.get("tools") or row.get("functions") or [])
    tools = [
        tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
        for tool in schemas or ()
    ]
    if schemas is None or not all(
        isinstance(tool["function"], dict) and "name" in tool["function"] for tool in tools
    ):
        raise InputError(f"{row.origin}: 'tools' must be a list of JSON schemas, each with a name")
    return tools
