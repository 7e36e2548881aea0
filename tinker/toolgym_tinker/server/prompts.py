"""A request's chunks of text and images, as tokens."""

import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cachetools
from tinker import types

from toolgym.chat.images import read_image, require_few_images
from toolgym.errors import InputError
from toolgym_agent import Renderer
from toolgym_agent.image_tokens import image_tokens
from toolgym_tinker.server import limits
from toolgym_trainer.modeling.pretrained import Pretrained

_TOKEN_BYTES = 400  # of a placeholder that knows its image


class Image(NamedTuple):
    data: bytes
    expected_tokens: int | None


Chunk = Sequence[int] | Image


def refusal_of(kind: str | None) -> InputError:
    if kind == "image_asset_pointer":
        return InputError("this server fetches no image: send its bytes in an ImageChunk, not its location")
    return InputError("this server takes text and images, and no audio")


def chunks_of(given: types.ModelInput) -> list[Chunk]:
    chunks: list[Chunk] = []
    for chunk in given.chunks:
        if isinstance(chunk, types.EncodedTextChunk):
            chunks.append(chunk.tokens)
        elif isinstance(chunk, types.ImageChunk):
            chunks.append(Image(chunk.data, chunk.expected_tokens))
        else:
            raise refusal_of(chunk.type)
    return chunks


class Prompts:
    """Decoding an image takes long, so use it from a thread."""

    def __init__(self, pretrained: Pretrained, image_kwargs: Mapping[str, Any]) -> None:
        self._pretrained = pretrained
        self._image_kwargs = image_kwargs
        self._known = cachetools.LRUCache[bytes, tuple[list[int], int]](
            limits.IMAGE_CACHE_BYTES, lambda entry: entry[1]
        )
        self._decoding = threading.Lock()  # one at a time bounds memory, and a group decodes its image once

    @functools.cached_property
    def renderer(self) -> Renderer:
        return self._pretrained.renderer(image_kwargs=self._image_kwargs)

    def tokens(self, chunks: Sequence[Chunk]) -> list[int]:
        require_few_images(sum(isinstance(chunk, Image) for chunk in chunks))
        tokens: list[int] = []
        for chunk in chunks:
            if not isinstance(chunk, Image):
                tokens += chunk
                continue
            tokens += self._checked(chunk)
            if len(tokens) > (context := self._pretrained.context_length):  # before more are decoded
                raise InputError(f"with its images, the input has more than the model's {context} tokens")
        return tokens

    def _checked(self, image: Image) -> list[int]:
        tokens = self._tokens_of(image.data)
        if image.expected_tokens not in (None, len(tokens)):
            raise InputError(
                f"an image has expected_tokens={image.expected_tokens}, and takes {len(tokens)} tokens here, "
                f"where image_kwargs is {dict(self._image_kwargs)}"
            )
        return tokens

    def _tokens_of(self, data: bytes) -> list[int]:
        """From the image's first placeholder to its last. The client writes the tokens around them."""
        digest = hashlib.sha256(data).digest()
        with self._decoding:
            if digest in self._known:
                return self._known[digest][0]
            self.renderer.require_images()
            whole = self.renderer.image(file := read_image(data))
            places = [place for place, _ in image_tokens(whole)]
            tokens = whole[places[0] : places[-1] + 1]
            if (size := len(file.url) + _TOKEN_BYTES * len(tokens)) <= self._known.maxsize:
                self._known[digest] = tokens, size
            return tokens
