"""Messages in OpenAI's shape, and their plain-text forms."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Part = dict[str, Any]  # {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}
Content = str | list[Part] | None  # in an observation, a list only if it holds an image
Message = dict[str, Any]  # with a "role" and a `Content`, which is read through `content_text`
Action = str | Message
ToolSchema = dict[str, Any]

NOT_SHOWN = "[image content is not shown]"
ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})


def is_message(value: object) -> bool:
    """Whether `value` has a known role and content. The assistant's is text, or None beside calls."""
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str) or value["role"] not in ROLES:
        return False
    content = value.get("content")
    if value["role"] != "assistant":
        return isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content)))
    return isinstance(content, str | None) and isinstance(value.get("tool_calls"), list | None)


def _is_part(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    if part.get("type") == "image_url":
        return isinstance(image := part.get("image_url"), Mapping) and isinstance(image.get("url"), str)
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def content_text(message: Mapping[str, Any], image: Callable[[str], str] = lambda url: "") -> str:
    """Return a message's content as text, without its tool calls. `image` gives what stands for each URL."""
    content: Content = message.get("content")
    if not isinstance(content, list):
        return content or ""
    return "".join(image(part["image_url"]["url"]) if is_image(part) else part["text"] for part in content)


def is_image(part: Part) -> bool:
    return part.get("type") == "image_url"


def parts_of(message: Mapping[str, Any]) -> list[Part]:
    content: Content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def content_of(parts: Iterable[Part | str]) -> str | list[Part]:
    """Join neighbouring texts. With no image, that leaves a string, which is what text tasks expect."""
    joined: list[Part] = []
    for part in ({"type": "text", "text": each} if isinstance(each, str) else each for each in parts):
        if not is_image(part) and joined and not is_image(joined[-1]):
            joined[-1] = {"type": "text", "text": joined[-1]["text"] + part["text"]}
        elif is_image(part) or part["text"]:
            joined.append(part)
    return joined if any(map(is_image, joined)) else content_text({"content": joined})


def with_text_added(message: Message, text: str) -> Message:
    return message | {"content": content_of([*parts_of(message), text])}


def without_images(message: Message) -> Message:
    """Return a message as text, with a note in place of each part that is not text."""
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = (part["text"] if part["type"] == "text" else NOT_SHOWN for part in parts)
    return message | {"content": "".join(texts)}


def image_urls(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [part["image_url"]["url"] for content in contents for part in content if is_image(part)]


def join_text_parts(message: Message) -> Message:
    """Return another program's message with a list of text parts as one string. Other content is kept."""
    parts = message.get("content")
    is_text = isinstance(parts, list) and all(map(is_text_part, parts))
    return {**message, "content": content_text(message)} if is_text else message


def is_text_part(part: object) -> bool:
    """Of another program's part. An image's may have a `text` too, since Parquet gives each every key."""
    if not isinstance(part, Mapping):
        return False
    return isinstance(part.get("text"), str) and part.get("type") not in ("image", "image_url")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no tokenizer, file or socket accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def before_stops(text: str, stops: tuple[str, ...]) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a reply into its reasoning, tags included, and the part that counts."""
    reasoning, closing_tag, rest = text.rpartition("</think>")
    return reasoning + closing_tag, rest


def visible(response: str) -> str | None:
    """The text after any reasoning. A thought that is left open has none."""
    text = split_reasoning(response)[1]
    return None if "<think>" in text else text.strip()


def message_text(message: Message) -> str:
    """Return a message's content, followed by its tool calls as text. An image is a mark of its own."""
    parts = [content_text(message, image_mark)]
    for call in message.get("tool_calls") or ():
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping):
            continue
        arguments = function.get("arguments")
        spelled = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        name = json.dumps(function.get("name"), ensure_ascii=False)
        parts.append(f'<tool_call>{{"name": {name}, "arguments": {spelled}}}</tool_call>')
    return "\n".join(filter(None, parts))


def image_mark(url: str) -> str:
    return f"[image {hashlib.sha256(url.encode(errors='replace')).hexdigest()[:12]}]"


def transcript(messages: Iterable[Message]) -> str:
    return "\n".join(f"{message['role']}: {message_text(message)}" for message in messages)
