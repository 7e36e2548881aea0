"""Images as OpenAI's `image_url` parts, each holding its file in a data URL.

Only `image_part` opens a path. Nothing here fetches a URL, since a model may have written it.
"""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

import cachetools
import numpy as np

from toolgym.chat.messages import Message, Part, content_of, is_text_part, well_formed
from toolgym.errors import BadRowError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**26  # above a phone's 50 million
MAX_IMAGES = 256  # in one episode or request
MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
FORMATS = (*MEDIA_TYPES, "BMP", "TIFF")  # Pillow has more, and runs a program for some
_FILE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF.{4}WEBP|BM.{4}\0{4}|II\*\0|MM\0\*", re.DOTALL)
_CACHE_BYTES = 2**26  # and as much again for the keys
_TOO_LARGE = f"an image file may have at most {MAX_IMAGE_BYTES >> 20} MiB, and this one has more"
_loading = threading.Lock()  # a group's episodes share a row's PIL image, which reads its file on first use


class ImageError(BadRowError):
    """An image is damaged, past a limit, or not where it is said to be."""


@dataclass(frozen=True)
class ImageFile:
    """An image that decodes, in a format that every server and browser takes.

    `digest` is the file's SHA-256 in hex. `size` is its width and height once it is upright.
    """

    url: str = field(repr=False, compare=False)
    digest: str
    size: tuple[int, int]

    @property
    def media_type(self) -> str:
        return self.url[len("data:") : self.url.index(";")]

    def data(self) -> bytes:
        return _bytes_in(self.url)

    def part(self) -> Part:
        return {"type": "image_url", "image_url": {"url": self.url}}

    def pixels(self) -> Image:
        """Return it in RGB and upright, with white behind what is transparent."""
        from PIL import Image, ImageOps

        with _opened(self.data()) as stored:
            image = _in_8_bits(ImageOps.exif_transpose(stored))
        if not image.has_transparency_data:
            return image.convert("RGB")
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def image_part(image: object) -> Part:
    """Return an image as a part of a message's content: `{"type": "image_url", "image_url": {"url": ...}}`.

    Args:
        image: A PIL image, an array of bytes shaped (height, width[, 3 or 4]), a file's bytes, a data URL,
            a data set's `{"bytes": ..., "path": ...}`, or a path. Never pass text that a model wrote.
    """
    if isinstance(image, Mapping) and image.keys() & {"bytes", "path"}:
        image = image.get("bytes") or image.get("path")
    if isinstance(image, os.PathLike) or (isinstance(image, str) and not is_url(image)):
        return read_image(_read_file(Path(image).expanduser())).part()
    return read_image(image).part()


def read_image(image: object) -> ImageFile:
    """Like `image_part`, but for paths. So it is safe with whatever a model or a server sent."""
    if isinstance(image, str):
        if len(image) > MAX_IMAGE_BYTES * 2:
            raise ImageError(_TOO_LARGE)
        return _at_url(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return _checked(bytes(image))
    if isinstance(image, np.ndarray) or is_pil_image(image):
        return _checked(_as_png(image))
    raise ImageError(f"an image is a PIL image, an array, bytes or a data URL, not {image!r:.60}")


def is_pil_image(value: object) -> bool:
    """Without importing Pillow, which a text task never needs."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def starts_as_image(data: object) -> bool:
    """Whether these are the first bytes of an image file. It may still be damaged."""
    return isinstance(data, bytes) and _FILE_START.match(data) is not None


def with_sound_content(message: Message) -> Message:
    """Return a message whose content is text, or else text parts and checked `image_url` parts.

    It also takes the parts that transformers writes, such as `{"type": "image", "image": ...}`.
    """
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": well_formed(content)}
    if not isinstance(content, list):
        return message
    require_few_images(sum(not _is_text(part) for part in content))
    return message | {"content": content_of([*map(_sound_part, content)])}


def require_few_images(count: int) -> None:
    if count > MAX_IMAGES:
        raise ImageError(f"a conversation may hold at most {MAX_IMAGES} images, and this one has {count}")


def _is_text(part: object) -> bool:
    return isinstance(part, str) or is_text_part(part)


def _sound_part(part: Any) -> Part:
    if _is_text(part):
        return {"type": "text", "text": well_formed(part if isinstance(part, str) else part["text"])}
    if not isinstance(part, Mapping):
        return read_image(part).part()
    if part.get("type") not in ("image_url", "image"):
        raise ImageError(f"a part of a message is text or an image, not {part.get('type')!r:.40}")
    given = next((part[key] for key in ("image_url", "image", "url") if part.get(key) is not None), None)
    if not isinstance(given, Mapping):
        return read_image(given).part()
    sound = read_image(given.get("url") or given.get("bytes")).part()
    if isinstance(detail := given.get("detail"), str):  # for an endpoint
        sound["image_url"]["detail"] = detail
    return sound


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("data:", "http://", "https://"))


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe would never end
            raise ImageError(f"there is no image file {path!s:.200}")
        with path.open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot read the image {path!s:.200}: {error.strerror}") from error


@cachetools.cached(cachetools.LRUCache(_CACHE_BYTES, lambda file: len(file.url)), lock=threading.Lock())
def _at_url(url: str) -> ImageFile:
    """Each turn of each episode in a group asks again."""
    if url[:5].lower() != "data:":
        raise ImageError(
            f"an image in a message must be a data URL, and {url!r:.80} is not. toolgym fetches no URL: "
            "pass the file or its bytes to toolgym.image_part"
        )
    return _checked(_bytes_in(url))


def _bytes_in(url: str) -> bytes:
    header, _, body = url.partition(",")
    try:
        return base64.b64decode(body) if header.lower().endswith(";base64") else unquote_to_bytes(body)
    except ValueError as error:
        raise ImageError(f"an image's data URL is damaged: {error}") from error


def _checked(data: bytes) -> ImageFile:
    from PIL import ImageOps

    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(_TOO_LARGE)
    with _opened(data) as image:
        upright = ImageOps.exif_transpose(image)  # which decodes all of it
        media_type = MEDIA_TYPES.get("JPEG" if image.format == "MPO" else image.format or "")
    if not media_type:
        return _checked(_as_png(upright))
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return ImageFile(url, hashlib.sha256(data).hexdigest(), upright.size)


@contextmanager
def _opened(data: bytes) -> Iterator[Image]:
    from PIL import Image

    with _decoding(), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        _require_few_pixels(*image.size)
        yield image


@contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"an image is damaged, or is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"an image may have at most {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ImageError(f"an image cannot be decoded: {describe(error, 120)}") from error


def _as_png(given: Any) -> bytes:
    from PIL import Image

    is_array = isinstance(given, np.ndarray)
    if is_array and (given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,))):
        raise ImageError(
            "an image as an array is uint8, shaped (height, width) or (height, width, 3 or 4), "
            f"and this one is {given.dtype}, shaped {given.shape}"
        )
    _require_few_pixels(*(given.shape[1::-1] if is_array else given.size))
    with _decoding():
        with _loading:
            image = Image.fromarray(given) if is_array else _in_8_bits(given.copy())
        if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        exif = {"exif": image.getexif()} if image.getexif() else {}  # it may say which way is up
        image.save(file := io.BytesIO(), "PNG", compress_level=3, **exif)
    return file.getvalue()


def _in_8_bits(image: Image) -> Image:
    """Pillow would clip 16 bits to white, and not scale them."""
    from PIL import Image

    if image.mode in ("F", "I"):
        raise ImageError("an image of 32-bit values does not say which is white: convert it to 8 bits")
    is_deep = image.mode.startswith("I;16")
    return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if is_deep else image


def _require_few_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise ImageError(f"an image may have 1 to {MAX_IMAGE_PIXELS:,} pixels, not {width} × {height}")
