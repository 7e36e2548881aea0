"""A row's images: which cells hold one, and where each goes in the row's messages."""

import functools
import hashlib
import io
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cachetools
import numpy as np

from toolgym.chat.images import (
    MAX_IMAGE_BYTES,
    ImageError,
    image_part,
    is_pil_image,
    is_url,
    require_few_images,
    starts_as_image,
    with_sound_content,
)
from toolgym.chat.messages import Message, Part, image_urls, is_text_part, parts_of
from toolgym.data.sources import Rows
from toolgym.data.task import Task, unpacked
from toolgym.errors import InputError

logger = logging.getLogger(__name__)

FIELDS = ("image", "images")
MARK = "<image>"
_SOURCES = ("image_url", "image", "url", "path", "bytes")  # the keys under which libraries keep an image
_FILE_NAME = re.compile(r".*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg|p[bgp]m|jp2|jfif)", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(?:iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{40}")  # PNG, JPEG, GIF and WebP
_SAMPLED_ROWS = 200


def with_row_images(
    messages: list[Message], row: Task, rows: Rows | None = None, *, field: str | None = None
) -> list[Message]:
    """Return a row's messages with the images of its `image` or `images` field, and with every part checked.

    The images fill the `{"type": "image"}` parts, or else the `<image>` marks. With neither, they go before
    the question. A path in a part is opened, so the messages must be the row's own.

    Args:
        rows: The rows that `row` is from. Paths start at their file's folder, or else at the working folder.
        field: Read only this one of the two. A URL or a missing file is then always an error.

    Raises:
        ImageError: An image is missing or damaged, or their number is not that of their places.
    """
    try:
        messages = [_with_parts_read(message, _folder_of(rows)) for message in messages]
        images = _images_of(row, rows, messages, field)
        return [*map(with_sound_content, _placed(images, messages))]
    except ImageError as error:
        raise ImageError(f"{row.origin}: {error}") from error.__cause__


def may_have_images(row: Task) -> bool:
    """A quick test, since every episode of every text task makes it."""
    names = [str(name).strip().casefold() for name in row]
    return "image" in names or "images" in names or ("prompt" in names and bool(_parts_in_prompt(row)))


def images_key(row: Task, rows: Rows | None = None) -> str:
    """Return what tells a row's images from another's, without decoding them. It is empty for a text row.

    A file is known by its content. A missing one is known by its name, unless `rows` are a text task's.
    """
    folder = _folder_of(rows)
    cells = [*(cell for name in FIELDS for cell in _listed(row.get(name))), *_parts_in_prompt(row)]
    sources = (_source(cell) for cell in cells if _text_of(cell) is None)
    counts_missing = rows is None or rows.derive(_holds_images)
    return " ".join(
        _digest(source, folder)
        for source in sources
        if _is_real(source, folder) or (counts_missing and _names_an_image(source) and not _is_link(source))
    )


def warn_of_other_columns(row: Task, rows: Rows | None) -> None:
    """For a row whose prompt shows no image."""
    for name, value in row.items():
        first = _source(value[0] if isinstance(value, list) and value else value)
        is_named = _names_an_image(first) and _is_real(first, _folder_of(rows))
        if is_named or is_pil_image(first) or starts_as_image(first):
            _warn_of_column(name)


@functools.cache
def _warn_of_column(name: str) -> None:
    logger.warning(
        "The model is not shown the images in the field %r. To show them, give columns={images: %s}. "
        "If the task is text only, give it images=false.",
        name,
        name,
    )


def _parts_in_prompt(row: Task) -> list[Any]:
    prompt = row.get("prompt")
    messages = (each for each in prompt if isinstance(each, Mapping)) if isinstance(prompt, list) else ()
    return [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]


def _digest(cell: Any, folder: Path | None = None) -> str:
    source = _source(cell)
    if folder and isinstance(source, str | os.PathLike) and not is_url(str(source)):
        source = _file_bytes(_path(source, folder), MAX_IMAGE_BYTES) or source
    if _is_pixels(source) or is_pil_image(source):
        with suppress(ImageError):  # its episode reports that
            source = image_part(source)
    data = source if isinstance(source, bytes) else str(source).encode(errors="replace")
    return hashlib.sha256(data).hexdigest()[:24]


def _folder_of(rows: Rows | None) -> Path:
    return rows.file.parent if rows is not None and rows.file else Path()


def _images_of(row: Task, rows: Rows | None, messages: list[Message], field: str | None) -> list[Part]:
    """A text task's `image` may be a link or a container's name, so such a cell alone proves nothing."""
    folder, has_marks = _folder_of(rows), _count_marks(messages) > 0
    cells = _listed(row.get(field)) if field else _cells(row, folder)
    if not cells:
        if has_marks and rows is not None and rows.derive(_holds_images):
            raise ImageError(f"the text has {MARK}, but the row has no image")
        return []
    links = [cell for cell in cells if _names_an_image(cell)]
    if not (
        _count_placeholders(messages)
        or any(_is_real(cell, folder) for cell in cells)
        or (links and (field or has_marks))
        or field == "images"
        or (rows.derive(_holds_images) if rows is not None else not all(map(_is_link, links)))
    ):
        if links:
            _warn_of_links(rows.name if rows is not None else "the rows", _source(links[0]), folder)
        return []
    require_few_images(len(cells))
    return [_read(cell, folder) for cell in cells]


def _cells(row: Task, folder: Path) -> list[Any]:
    """Beside `images`, an `image` may repeat one of them, or be a container's name."""
    one, many = (_listed(row.get(name)) for name in FIELDS)
    if not (one and many):
        return one or many
    listed = {_digest(cell) for cell in many}
    return [cell for cell in one if _is_real(cell, folder) and _digest(cell) not in listed] + many


def _listed(value: Any) -> list[Any]:
    if not _is_pixels(value):
        value = unpacked(value)
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if not _is_empty(item)]


def _is_pixels(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 1


def _is_empty(cell: object) -> bool:
    if isinstance(cell, dict):
        return all(value is None for value in cell.values())
    return cell is None or isinstance(cell, float) or (isinstance(cell, str | bytes) and not cell.strip())


def _source(cell: Any) -> Any:
    """Unwrap OpenAI's and transformers' parts, and a data set's `{"bytes": ..., "path": ...}`."""
    while isinstance(cell, Mapping):
        given = (cell.get(key) for key in reversed(_SOURCES))
        cell = next((value for value in given if not _is_empty(value)), None)
    if isinstance(cell, io.BytesIO):
        return cell.getvalue()
    return f"data:;base64,{cell}" if isinstance(cell, str) and _BASE64_IMAGE.match(cell) else cell


def _is_real(cell: Any, folder: Path) -> bool:
    source = _source(cell)
    if not isinstance(source, str):
        is_file = isinstance(source, bytes | bytearray | memoryview | os.PathLike)
        return is_file or _is_pixels(source) or is_pil_image(source)
    if is_url(source):
        return not _is_link(source)
    start = _file_bytes(_path(source, folder), 16)
    return start is not None and (_names_an_image(source) or starts_as_image(start))


def _file_bytes(path: Path, most: int) -> bytes | None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(most)
    return None


def _is_link(cell: Any) -> bool:
    return isinstance(source := _source(cell), str) and source[:8].lower().startswith(("http://", "https://"))


def _names_an_image(cell: Any) -> bool:
    source = _source(cell)
    return isinstance(source, str) and (is_url(source) or bool(_FILE_NAME.fullmatch(source.strip())))


def _holds_images(rows: Rows) -> bool:
    folder = _folder_of(rows)
    for index in range(0, len(rows), len(rows) // _SAMPLED_ROWS + 1):
        with suppress(InputError):
            if any(_is_real(cell, folder) for cell in _cells(rows[index], folder)):
                return True
    return False


@cachetools.cached({}, key=lambda name, *_: name)
def _warn_of_links(name: str, example: str, folder: Path) -> None:
    why = "URLs are never fetched" if _is_link(example) else f"there is no file {_path(example, folder)}"
    logger.warning(
        "The model is shown no images of %s, since %s. If the task is text only, give it images=false.",
        name,
        why,
    )


def _path(name: str | os.PathLike[str], folder: Path) -> Path:
    text = name.strip().removeprefix("file://") if isinstance(name, str) else name
    return folder / os.path.expanduser(text)  # noqa: PTH111  `Path.expanduser` raises on an unknown user


def _read(cell: Any, folder: Path) -> Part:
    source = _source(cell)
    if _is_link(source):
        raise ImageError(f"toolgym fetches no URL, so download {source!r:.80} and give its path")
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not is_url(source))
    return image_part(_path(source, folder) if is_path else source)


def _with_parts_read(message: Message, folder: Path) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    require_few_images(sum(not isinstance(part, str) and _text_of(part) is None for part in content))
    parts = [_read_part(part, folder) for part in content]
    if message.get("role") == "assistant" and any("text" not in part for part in parts):
        raise ImageError("an assistant's message may hold only text")
    return message | {"content": parts}


def _text_of(part: Any) -> str | None:
    return part["text"] if is_text_part(part) else None


def _read_part(part: Any, folder: Path) -> Part:
    if (text := part if isinstance(part, str) else _text_of(part)) is not None:
        return {"type": "text", "text": text}
    if isinstance(part, Mapping) and part.get("type") not in ("image", "image_url"):
        raise ImageError(f"a part of a message is text or an image, not {part.get('type')!r:.40}")
    if _source(part) is None:
        return {"type": "image"}
    image = _read(part, folder)
    inner = part.get("image_url") if isinstance(part, Mapping) else None
    if isinstance(inner, Mapping) and inner.get("detail"):
        image["image_url"]["detail"] = inner["detail"]
    return image


def _prompt_parts(messages: Iterable[Message]) -> Iterator[Part]:
    said = (message for message in messages if message.get("role") != "assistant")
    return (part for message in said for part in parts_of(message))


def _count_placeholders(messages: list[Message]) -> int:
    return sum(part["type"] == "image" for part in _prompt_parts(messages))


def _count_marks(messages: list[Message]) -> int:
    texts = (part.get("text") for part in _prompt_parts(messages))
    return sum(text.count(MARK) for text in texts if isinstance(text, str))


def _placed(images: list[Part], messages: list[Message]) -> list[Message]:
    placeholders = _count_placeholders(messages)
    places = placeholders or (_count_marks(messages) if images else 0)
    if not places:
        shown = image_urls(messages)
        return _before_question([part for part in images if part["image_url"]["url"] not in shown], messages)
    if places != len(images):
        kind = '{"type": "image"}' if placeholders else MARK
        raise ImageError(f"the messages have {places} of {kind}, but the row has {len(images)} image(s)")
    waiting = iter(images)
    return [
        message
        if message.get("role") == "assistant"
        else message | {"content": [*_filled(parts_of(message), waiting, at_marks=not placeholders)]}
        for message in messages
    ]


def _filled(parts: list[Part], images: Iterator[Part], at_marks: bool) -> Iterator[Part | str]:
    for part in parts:
        if at_marks and part["type"] == "text":
            first, *others = part["text"].split(MARK)
            yield first
            for text in others:
                yield from (next(images), text)
        else:
            yield next(images) if part["type"] == "image" else part


def _before_question(images: list[Part], messages: list[Message]) -> list[Message]:
    """A prompt's question is its last, after any worked examples. A whole conversation's is its first."""
    if not images:
        return messages
    if not (asking := [place for place, message in enumerate(messages) if message.get("role") == "user"]):
        raise ImageError("the row has images, but no user's message to show them in")
    place = asking[0] if messages[-1].get("role") == "assistant" else asking[-1]
    shown = messages[place] | {"content": [*images, *parts_of(messages[place])]}
    return [*messages[:place], shown, *messages[place + 1 :]]
