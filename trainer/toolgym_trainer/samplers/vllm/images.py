"""Images for vLLM, with exact tokens.

Given a prompt and its images, vLLM would write out each image's tokens itself, and would take a placeholder
that the model had sampled for an image. So each image is first sent alone, and vLLM keeps its pixels. A
prompt then goes as its own ids, with the place and the hash of each image.
"""

import asyncio
import base64
import io
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cachetools

from toolgym.chat.images import MAX_IMAGES, ImageFile
from toolgym.errors import InputError
from toolgym_agent.image_tokens import ImageToken, PromptImage, image_tokens

_HASHES_KEPT = 100_000


def image_flags(image_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "language-model-only": None,
        "limit-mm-per-prompt": {"image": MAX_IMAGES, "video": 0, "audio": 0},
        # The learner resizes with Pillow. `backend` would reach the video processor too, which has no such.
        "mm-processor-kwargs": {"use_fast": False, **image_kwargs},
        "mm-device-do-normalize": False,
    }


def flag_against_cache(flags: Mapping[str, Any]) -> str | None:
    """Return a flag with which vLLM's engine keeps no images. A prompt that named one would end it."""
    faults = {
        "mm-processor-cache-gb": flags.get("mm-processor-cache-gb") == 0,
        "mm-processor-cache-type": flags.get("mm-processor-cache-type") not in (None, "lru"),
        "data-parallel-size": str(flags.get("data-parallel-size") or 1) != "1",
        "api-server-count": str(flags.get("api-server-count") or 1) != "1",
    }
    return next((flag for flag, is_fault in faults.items() if is_fault), None)


def flags_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a running server's `vllm_config` shows of those flags."""
    parallel = config["parallel_config"]
    found = {**(config["model_config"]["multimodal_config"] or {}), **parallel}
    found["api_server_count"] = parallel.get("_api_process_count")
    return {name.replace("_", "-"): value for name, value in found.items()}


def places_of(prompt: Sequence[int]) -> list[dict[str, Any]]:
    """From each image's first placeholder to its last. A tiled image has other tokens between them."""
    places, start = [], 0
    for place, token in image_tokens(prompt):
        start = start if token.row else place
        if token.row == token.image.length - 1:
            is_embed = [isinstance(each, ImageToken) for each in prompt[start : place + 1]]
            places.append(
                {"offset": start, "length": len(is_embed), "is_embed": None if all(is_embed) else is_embed}
            )
    return places


def count_placeholders(place: Mapping[str, Any]) -> int:
    return int(sum(place["is_embed"]) if place.get("is_embed") else place["length"])


@dataclass
class _Upload:
    hash: str | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Uploads:
    """The images that one server holds. The episodes of a group wait for one upload."""

    def __init__(self) -> None:
        self._uploads = cachetools.LRUCache[int, _Upload](_HASHES_KEPT)

    async def hash_of(self, image: PromptImage, send: Callable[[str], Awaitable[Any]]) -> str:
        """`send` shows the server a data URL, and returns its reply."""
        upload = self._uploads.setdefault(image.key, _Upload())
        async with upload.lock:
            if upload.hash is None:
                reply = await send(await asyncio.to_thread(_as_seen, image.file))
                _require_same_length(image, reply)
                (upload.hash,) = reply["mm_hashes"]["image"]
            return upload.hash

    def forget(self, images: Sequence[PromptImage]) -> None:
        for image in images:
            self._uploads.pop(image.key, None)

    def clear(self) -> None:
        self._uploads.clear()


def _as_seen(file: ImageFile) -> str:
    """The learner's own pixels, which leave vLLM nothing to turn upright or to blend."""
    pixels = file.pixels()
    pixels.info.clear()
    pixels.save(png := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _require_same_length(image: PromptImage, reply: Mapping[str, Any]) -> None:
    (place,) = reply["mm_placeholders"]["image"]
    if (found := count_placeholders(place)) != image.length:
        width, height = image.file.size
        raise InputError(
            f"vLLM writes an image of {width} × {height} as {found} tokens, and the learner as "
            f"{image.length}: its --mm-processor-kwargs must hold the image_kwargs, {image.settings}"
        )
