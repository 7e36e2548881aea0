"""Tools spelled out in ordinary messages, for a template or server that cannot carry them."""

import json

from toolgym.chat.calls import CALL_SHAPE, CLOSE, OPEN
from toolgym.chat.messages import Message, ToolSchema, message_text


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
    manual = f"Tools:\n{listing}\nTo use one, write {OPEN}{CALL_SHAPE}{CLOSE}"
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
        text = f"<tool_response>{message['content']}</tool_response>"
        if merging:
            result[-1]["content"] += "\n" + text
        else:
            result.append({"role": "user", "content": text})
        merging = True
    return result
