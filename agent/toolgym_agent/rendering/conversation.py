"""Rewrites a conversation into the messages that a chat template, or a server, can take."""

import json
from itertools import pairwise, takewhile

from toolgym.chat.calls import CALL_SHAPE, CLOSE, OPEN, read_calls, split_before_calls
from toolgym.chat.client import REASONING_FIELDS
from toolgym.chat.messages import Message, Part, ToolSchema, content_of, content_text, message_text, parts_of
from toolgym_agent.rendering.reasoning import END_THINK, THINK, split_thought

HOW_TO_CALL = f"To use one, write {OPEN}{CALL_SHAPE}{CLOSE}"
_TEMPLATES_FIELDS = ("reasoning_content", "reasoning", "thinking")


def tools_in_text(messages: list[Message], tools: list[ToolSchema]) -> list[Message]:
    """Return the conversation with the tools in its system message, and calls and results as text."""
    plain = [
        {"role": "assistant", "content": message_text(message)} if message.get("tool_calls") else message
        for message in messages
    ]
    plain = answer_text_calls_in_text(plain)
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    manual = f"Tools:\n{listing}\n{HOW_TO_CALL}"
    if plain[0]["role"] != "system":
        return [{"role": "system", "content": manual}, *plain]
    return [{"role": "system", "content": f"{plain[0]['content']}\n\n{manual}"}, *plain[1:]]


def answer_text_calls_in_text(messages: list[Message]) -> list[Message]:
    """Turn the results of calls that were written as text into user messages, one for each turn."""
    result: list[Message] = []
    native = merging = False
    for message in messages:
        if message["role"] != "tool":
            native, merging = bool(message.get("tool_calls")), False
        if native or message["role"] != "tool":
            result.append(message)
            continue
        earlier: list[Part | str] = [*parts_of(result.pop()), "\n"] if merging else []
        content = content_of([*earlier, "<tool_response>", *parts_of(message), "</tool_response>"])
        result.append({"role": "user", "content": content})
        merging = True
    return result


def prefill_of(messages: list[Message]) -> str:
    """Return the start of the reply, if the conversation ends with one for the model to continue."""
    last = messages[-1] if len(messages) > 1 else {}
    return content_text(last) if last.get("role") == "assistant" and not last.get("tool_calls") else ""


def without_prefills(messages: list[Message]) -> list[Message]:
    """A reply that continues a prefilled message has that message's text in it."""
    kept = [
        message
        for message, following in pairwise(messages)
        if not (message["role"] == following["role"] == "assistant")
        or message.get("tool_calls")
        or not content_text(following).startswith(content_text(message).strip())
    ]
    return kept + messages[-1:]


def with_tagged_thought(message: Message) -> Message:
    """Put a reply's reasoning in `<think>` tags, if it is in a field or lacks the opening tag."""
    if message["role"] != "assistant":
        return message
    content = content_text(message)
    thought = next(
        (text for name in _TEMPLATES_FIELDS if isinstance(text := message.get(name), str) and text), None
    )
    if THINK not in content and split_before_calls(content)[0]:
        content = f"{THINK}\n{content}"
    elif THINK not in content and thought:
        content = f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n{content}"
    others = {name: value for name, value in message.items() if name not in (*REASONING_FIELDS, "thinking")}
    return others | {"content": content}


def with_thought_in_fields(message: Message, alone_in_calls: bool) -> Message:
    """`alone_in_calls` is for gpt-oss's template, which takes no text beside a call and its thought."""
    thought, rest = split_thought(content_text(message))
    if message["role"] != "assistant" or thought is None:
        return message
    if alone_in_calls and message.get("tool_calls"):
        thought, rest = thought + rest, ""
    return message | dict.fromkeys(_TEMPLATES_FIELDS, thought.strip("\n")) | {"content": rest.lstrip("\n")}


def with_one_system(messages: list[Message]) -> list[Message]:
    """Join the opening system messages. A later one becomes the user's."""
    opening = [*takewhile(lambda each: each["role"] == "system", messages)]
    rest = (
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]
    )
    return [*_with_runs_joined(opening, "system"), *rest]


def with_turns_taken(messages: list[Message]) -> list[Message]:
    """Join each run of the user's messages, for a template that wants the roles to alternate."""
    return _with_runs_joined(messages, "user")


def without_system(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] != "system" or len(messages) == 1:
        return messages
    return [messages[1] | {"content": _joined(*messages[:2])["content"]}, *messages[2:]]


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Write parallel calls as a turn each, followed by its result."""
    result: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and waiting and result[-1]["role"] == "tool":
            result.append(waiting.pop(0))
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
            message = message | {"tool_calls": calls[:1]}
        result.append(message)
    return result


def _with_runs_joined(messages: list[Message], role: str) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if result and message["role"] == result[-1]["role"] == role:
            result[-1] = _joined(result[-1], message)
        else:
            result.append(message)
    return result


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": f"{content_text(first)}\n\n{content_text(second)}"}


def with_decoded_calls(messages: list[Message]) -> list[Message]:
    """Templates take arguments as objects, where OpenAI's shape has JSON text, and want results named."""
    decoded, names = [], {}
    for message in messages:
        if message.get("tool_calls"):
            calls = read_calls(message)
            names = {call.id: call.name for call in calls}
            entries = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in calls
            ]
            message = {**message, "content": content_text(message), "tool_calls": entries}
        elif message["role"] == "tool":
            message = {"name": names.get(message.get("tool_call_id"), ""), **message}
        decoded.append(message)
    return decoded
