"""Chat messages from and to the items of OpenAI's Responses API, which NeMo Gym's rows and verifiers use."""

from collections.abc import Mapping, Sequence
from typing import Any

from toolgym import InputError
from toolgym.chat.calls import read_calls, split_calls
from toolgym.chat.messages import (
    Message,
    Part,
    content_of,
    content_text,
    is_message,
    split_reasoning,
    visible,
)


def opening_of(request: Mapping[str, Any], origin: str) -> list[Message]:
    given = request.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not items or not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise InputError(f"{origin}: 'input' must be text or a list of items, not {given!r:.80}")
    messages: list[Message] = []
    if instructions := request.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    for item in items:
        kind = item.get("type") or "message"
        if kind == "message":
            role = "system" if item.get("role") == "developer" else item.get("role")
            messages.append({"role": role, "content": _content(item.get("content"), origin)})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output = _content(item.get("output"), origin)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        elif kind != "reasoning":  # another model's earlier thoughts are no part of a chat
            raise InputError(f"{origin}: 'input' has an item of type {kind}, which a chat cannot hold")
    if not messages or not all(map(is_message, messages)):
        raise InputError(f"{origin}: 'input' needs messages, each with a known role and text")
    return messages


def _content(content: object, origin: str) -> object:
    if not isinstance(content, list):
        return content
    return content_of(_part(part, origin) for part in content)


def _part(part: object, origin: str) -> Part | str:
    """An image is decoded only when its episode starts."""
    if isinstance(part, Mapping) and part.get("type") == "input_image":
        if not isinstance(url := part.get("image_url"), str) or not url.startswith("data:"):
            raise InputError(f"{origin}: an input_image must hold a data URL, since toolgym fetches no URL")
        detail = {"detail": part["detail"]} if part.get("detail") else {}
        return {"type": "image_url", "image_url": {"url": url, **detail}}
    if not (isinstance(part, Mapping) and isinstance(text := part.get("text"), str)):
        raise InputError(f"{origin}: 'input' has a part that is not text or an image")
    return text


def response_of(messages: Sequence[Message], request: Mapping[str, Any]) -> dict[str, Any]:
    """Return what followed the opening as one response. Each call that ran is followed by its result."""
    output: list[dict[str, Any]] = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            output += _items_of(message, messages[place + 1 :], place)
    return {
        "id": "resp_toolgym",
        "created_at": 0,
        "model": "policy",
        "object": "response",
        "output": output,
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
    }


def _items_of(reply: Message, later: Sequence[Message], place: int) -> list[dict[str, Any]]:
    was_answered = bool(later) and later[0]["role"] == "tool"
    calls = read_calls(reply) if was_answered or reply.get("tool_calls") else []
    text = content_text(reply)
    text = split_calls(text)[0] if calls and not reply.get("tool_calls") else text
    items: list[dict[str, Any]] = []
    if thought := split_reasoning(text)[0].strip().removeprefix("<think>").removesuffix("</think>").strip():
        summary = [{"type": "summary_text", "text": thought}]
        items.append({"type": "reasoning", "id": f"rs_{place}", "summary": summary})
    if (words := visible(text) or "") or not calls:
        content = [{"type": "output_text", "text": words, "annotations": []}]
        said = {"id": f"msg_{place}", "role": "assistant", "status": "completed", "content": content}
        items.append({"type": "message", **said})
    results = []
    for number, call in enumerate(calls):
        if not call.fault:  # a malformed call never reached the server
            written = call.to_openai(f"call_{place}_{number}")
            items.append({"type": "function_call", "call_id": written["id"], **written["function"]})
            if was_answered:
                result = content_text(later[number])
                results.append({"type": "function_call_output", "call_id": written["id"], "output": result})
    return items + results
