"""What a sequence's images change in its positions and its attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolgym_agent.image_tokens import image_tokens
from toolgym_trainer.modeling.processors import Family

Offsets = NDArray[np.int64]


@dataclass(frozen=True)
class ImageLayout:
    """Its tables have a column for each token, and a last one for all the text that may follow.

    Attributes:
        shifts: (3, tokens + 1). What is added to a token's depth to give its time, row and column, as in
            Qwen2-VL's M-RoPE (Wang et al., 2024).
        ahead: (tokens + 1,). How many later tokens each one sees: the rest of its image, in Gemma.
        only_in_windows: `ahead` holds only in the layers with a sliding window.
    """

    shifts: Offsets
    ahead: Offsets
    only_in_windows: bool

    def shifts_at(self, depths: Sequence[int]) -> Offsets:
        return self.shifts.take(depths, axis=1, mode="clip")

    def ahead_at(self, depths: Sequence[int]) -> Offsets:
        return self.ahead.take(depths, mode="clip")


def layout_of(tokens: Sequence[int], family: Family) -> ImageLayout | None:
    """Return None if the tokens stand and attend as text does."""
    if not (found := [*image_tokens(tokens)]):
        return None
    shifts, ahead = np.zeros((3, len(tokens) + 1), np.int64), np.zeros(len(tokens) + 1, np.int64)
    for start, image in ((place, token.image) for place, token in found if not token.row):
        if image.grid:
            rows, end = np.arange(image.length), start + image.length
            shifts[:, start:end] += np.stack([0 * rows, *divmod(rows, image.grid[1])]) - rows
            shifts[:, end:] += max(image.grid) - image.length
    if family.token_types:
        following = None
        for place, _ in reversed(found):
            ahead[place], following = ahead[place + 1] + 1 if following == place + 1 else 0, place
    return ImageLayout(shifts, ahead, family.only_in_windows) if shifts.any() or ahead.any() else None
