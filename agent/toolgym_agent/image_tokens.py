"""Images in a sequence of token ids.

Every image is written with the same placeholder id, so the ids alone do not say what the model saw. Each
placeholder is therefore an `int` that also knows its image, and that stays with it through slicing, joining
and pickling. Whatever compares or caches sequences must use `content_keys`.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from toolgym.chat.images import ImageFile
from toolgym.errors import InputError


class NoVisionError(InputError):
    """The model cannot be shown images. Unlike a damaged image, that is no fault of one row."""


@dataclass(frozen=True)
class PromptImage:
    """An image as one model reads it.

    Attributes:
        settings: The arguments for the model's image processor, as JSON.
        length: Its number of placeholders. Those of a tiled image have other tokens between them.
        grid: Its rows and columns of placeholders, for a model whose positions follow them.
    """

    file: ImageFile
    settings: str
    length: int
    grid: tuple[int, int] | None = None

    @functools.cached_property
    def key(self) -> int:
        """63 bits that tell it from any other image, and from itself under other settings."""
        named = f"{self.file.digest} {self.settings}".encode()
        return int.from_bytes(hashlib.blake2b(named, digest_size=8).digest()) >> 1


class ImageToken(int):
    """A placeholder's id, which stands for row `row` of its image's features."""

    image: PromptImage
    row: int

    def __new__(cls, id: int, image: PromptImage, row: int) -> Self:
        token = super().__new__(cls, id)
        token.image, token.row = image, row
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.row)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def has_images(tokens: Sequence[int]) -> bool:
    return ImageToken in set(map(type, tokens))


def image_tokens(tokens: Sequence[int]) -> Iterator[tuple[int, ImageToken]]:
    """Yield each with its place."""
    if has_images(tokens):
        yield from ((place, token) for place, token in enumerate(tokens) if isinstance(token, ImageToken))


def images_in(tokens: Sequence[int]) -> list[PromptImage]:
    """One for each time that an image is shown."""
    return [token.image for _, token in image_tokens(tokens) if not token.row]


def content_keys(tokens: Sequence[int]) -> list[int]:
    """Return the ids, with a negative number that is its image's own for each placeholder."""
    keys = list(tokens)
    for place, token in image_tokens(keys):
        keys[place] = ~token.image.key
    return keys


def require_whole_images(tokens: Sequence[int], name: str) -> None:
    rows = [(token.image.key, token.row) for _, token in image_tokens(tokens)]
    if rows != [(image.key, row) for image in images_in(tokens) for row in range(image.length)]:
        raise InputError(f"{name} holds only a part of an image's tokens")
