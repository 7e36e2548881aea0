"""Saved token ids as text, one piece for each token."""

import functools
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer

from toolgym.errors import InputError, describe

_PARTIAL = "\ufffd"  # what part of a character decodes to
_MAX_JOINED = 16


class Vocabulary(dict[int, str]):
    """Each token's own text. Looking that up is many times quicker than decoding."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops a space at the start of a text, so every token is decoded after another.
        self._before = tokenizer.encode("a", add_special_tokens=False).ids
        self._skipped = len(tokenizer.decode(self._before, skip_special_tokens=False))
        encoded = tokenizer.encode("a\n", add_special_tokens=False).ids
        self.line_break = next((token for token in encoded if self[token] == "\n"), -1)

    def __missing__(self, token: int) -> str:
        self[token] = piece = self._decoded([token])
        return piece

    def text(self, tokens: Sequence[int]) -> str:
        text = "".join(map(self.__getitem__, tokens))
        return "".join(self.pieces(tokens)) if _PARTIAL in text else text

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """A character that is split over tokens belongs to the last, and the others are empty."""
        pieces, start = [*map(self.__getitem__, tokens)], 0
        for end, piece in enumerate(pieces[:], 1):
            if _PARTIAL in piece:
                joined = self._decoded(tokens[start:end])
                pieces[start:end] = [*[""] * (end - start - 1), joined]
                if joined.endswith(_PARTIAL) and end - start < _MAX_JOINED:
                    continue
            start = end
        return pieces

    def with_runs_counted(self, tokens: Sequence[int]) -> list[str]:
        """Saved tokens are plain ids, so an image is known only as one special token, many times over."""
        pieces: list[str] = []
        for token, run in groupby(zip(tokens, self.pieces(tokens), strict=True), lambda pair: pair[0]):
            own = [piece for _, piece in run]
            is_image = len(own) > 1 and not self._tokenizer.decode([token])
            pieces += [f"{own[0]}×{len(own)}"] if is_image else own
        return pieces

    def _decoded(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*self._before, *tokens], skip_special_tokens=False)[self._skipped :]


@functools.lru_cache(16)
def load_vocabulary(path: Path, stamp: str) -> Vocabulary:
    try:
        return Vocabulary(Tokenizer.from_file(str(path)))
    except Exception as error:  # it raises no narrower kind
        raise InputError(f"cannot read {path}: {describe(error)}") from error
