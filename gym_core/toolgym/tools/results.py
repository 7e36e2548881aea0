"""What a tool returned, as the content of its result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from toolgym.chat.images import ImageError, is_pil_image, starts_as_image, with_sound_content
from toolgym.chat.messages import Part, content_text, well_formed

MAX_ERROR_CHARACTERS = 400


@dataclass(frozen=True)
class ToolResult:
    content: str | list[Part]
    failed: bool = False

    @property
    def text(self) -> str:
        return content_text({"content": self.content})


def result_of(output: object, limit: int) -> ToolResult:
    """`limit` counts characters of text. It raises `ImageError` for an image that cannot be shown."""
    if isinstance(output, str):
        return ToolResult(_clip(output, limit))
    items = output if isinstance(output, list | tuple) else [output]
    if not any(map(_is_image, items)):
        return ToolResult(_clip(_as_text(output), limit))
    pieces = [item if _is_image(item) else _text_of(item) for item in items]
    spaced = pieces[:1]
    for before, piece in pairwise(pieces):
        spaced.append(f"\n{piece}" if isinstance(before, str) and isinstance(piece, str) else piece)
    return ToolResult(with_sound_content({"content": _clip_texts(spaced, limit)})["content"])


def failure(cause: str) -> ToolResult:
    return ToolResult(_clip(f"Error: {cause}", MAX_ERROR_CHARACTERS), failed=True)


def _is_image(value: object) -> bool:
    """A part with a link is a search result like any other, so it stays JSON."""
    if isinstance(value, dict) and value.get("type") == "image_url":
        url = inner.get("url") if isinstance(inner := value.get("image_url"), Mapping) else None
        return isinstance(url, str) and url.startswith("data:")
    return is_pil_image(value) or starts_as_image(value)


def _text_of(item: object) -> str:
    is_part = isinstance(item, dict) and item.keys() == {"type", "text"} and item["type"] == "text"
    return _as_text(item["text"] if is_part and isinstance(item, dict) else item)


def _as_text(output: object) -> str:
    from pydantic_core import to_jsonable_python

    plain = output if isinstance(output, str) else to_jsonable_python(output, fallback=_plain)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _plain(value: object) -> object:
    if is_pil_image(value):
        raise ImageError("a tool must return an image alone, or in a flat list beside its text")
    return getattr(value, "tolist", value.__str__)()


def _clip(text: str, limit: int) -> str:
    return well_formed(text if len(text) <= limit else text[:limit] + _cut_note(len(text) - limit))


def _clip_texts(pieces: list[object], limit: int) -> list[object]:
    kept: list[object] = []
    for piece in pieces:
        kept.append(piece[: max(limit, 0)] if isinstance(piece, str) else piece)
        limit -= len(piece) if isinstance(piece, str) else 0
    return kept if limit >= 0 else [*kept, _cut_note(-limit)]


def _cut_note(count: int) -> str:
    return f"\n[{count} more characters were cut]"
