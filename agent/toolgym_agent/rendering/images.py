"""The tokens with which a model's processor writes an image."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cachetools

from toolgym.chat.images import ImageError, ImageFile
from toolgym.errors import InputError, describe, require_choice
from toolgym_agent.image_tokens import ImageToken, PromptImage

_SIZES_KEPT = 4096


@dataclass(frozen=True)
class _Expansion:
    text: str
    length: int
    grid: tuple[int, int] | None


class ImageExpander:
    """A chat template writes one `marker` for an image. The model reads a `placeholder` for each feature.

    Args:
        processor: A transformers processor.
        settings: Arguments for its image processor, such as `do_image_splitting`.
    """

    def __init__(self, processor: Any, settings: Mapping[str, Any]) -> None:
        for name in settings:
            require_choice("image setting", name, processor.image_processor.valid_kwargs.__annotations__)
        self.marker = str(processor.image_token)
        # Gemma 3's marker is the token that opens an image.
        self.placeholder_text = str(getattr(processor.tokenizer, "image_token", self.marker))
        self.placeholder: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder_text)
        self._processor = processor
        self._settings = json.dumps(settings, sort_keys=True)
        # It depends on an image's size alone, and finding it costs as much as preparing the pixels.
        self._expansions = cachetools.LRUCache[tuple[int, int], _Expansion](_SIZES_KEPT)
        self._expanding = threading.Lock()  # a group waits for one run, and a tokenizer is not shared
        if settings:
            try:
                self._expansion((64, 64))
            except ImageError as error:
                raise InputError(f"the image settings {self._settings} do not work: {error}") from error

    def expanded(self, text: str, files: Sequence[ImageFile]) -> str:
        """Return `text` with each marker written out, for the file in its turn."""
        first, *rest = text.split(self.marker)
        if len(rest) != len(files):
            raise InputError(f"the model's chat template shows {len(rest)} of {len(files)} images")
        pairs = zip(files, rest, strict=True)
        return first + "".join(self._expansion(file.size).text + after for file, after in pairs)

    def with_images(self, ids: Sequence[int], files: Sequence[ImageFile]) -> list[int]:
        """Return the ids of an `expanded` text, with each placeholder knowing its image."""
        tokens = (token for file in files for token in self._placeholders(file))
        return [next(tokens) if id == self.placeholder else id for id in ids]

    def _placeholders(self, file: ImageFile) -> Iterator[ImageToken]:
        expansion = self._expansion(file.size)
        image = PromptImage(file, self._settings, expansion.length, expansion.grid)
        return (ImageToken(self.placeholder, image, row) for row in range(image.length))

    def _expansion(self, size: tuple[int, int]) -> _Expansion:
        with self._expanding:
            if size not in self._expansions:
                self._expansions[size] = self._expand(size)
            return self._expansions[size]

    def _expand(self, size: tuple[int, int]) -> _Expansion:
        from PIL import Image

        processor, grid = self._processor, None
        try:
            found = processor(
                text=[self.marker],
                images=[[Image.new("RGB", size)]],
                images_kwargs=json.loads(self._settings),
                add_special_tokens=False,
            )
        except Exception as error:  # such as Qwen's, for an image 200 times as wide as it is high
            raise ImageError(
                f"the model's processor refused an image of {size[0]} × {size[1]}: {describe(error)}"
            ) from error
        ids = [*map(int, found["input_ids"][0])]
        if "image_grid_thw" in found:
            _, rows, columns = found["image_grid_thw"][0]
            merged = processor.image_processor.merge_size
            grid = int(rows) // merged, int(columns) // merged
        text = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return _Expansion(text, ids.count(self.placeholder), grid)
