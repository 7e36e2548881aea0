"""Tokens with images, as the chunks of Tinker's `ModelInput`.

An image chunk stands for the tokens from the image's first placeholder to its last. The tokens that open and
close an image are text, as the cookbook's renderers write them.
"""

import functools
import io
from collections.abc import Sequence

from tinker import types

from toolgym.chat.images import ImageFile
from toolgym_agent.image_tokens import image_tokens, require_whole_images

_CONVERTED_KEPT = 64


def model_input(tokens: Sequence[int]) -> types.ModelInput:
    require_whole_images(tokens, "a sequence")
    chunks: list[types.ModelInputChunk] = []
    start = 0
    for place, token in image_tokens(tokens):
        if token.row == 0 and start < place:
            chunks.append(types.EncodedTextChunk(tokens=[*tokens[start:place]]))
            start = place
        if token.row == token.image.length - 1:
            chunks.append(_image_chunk(token.image.file, place + 1 - start))
            start = place + 1
    if start < len(tokens) or not chunks:
        chunks.append(types.EncodedTextChunk(tokens=[*tokens[start:]]))
    return types.ModelInput(chunks=chunks)


def _image_chunk(file: ImageFile, length: int) -> types.ImageChunk:
    if file.media_type == "image/jpeg":
        return types.ImageChunk(data=file.data(), format="jpeg", expected_tokens=length)
    data = file.data() if file.media_type == "image/png" else _as_png(file)
    return types.ImageChunk(data=data, format="png", expected_tokens=length)


@functools.lru_cache(_CONVERTED_KEPT)
def _as_png(file: ImageFile) -> bytes:
    """Tinker takes only PNG and JPEG."""
    file.pixels().save(png := io.BytesIO(), "PNG")
    return png.getvalue()
