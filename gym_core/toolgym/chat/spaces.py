"""Spaces of any Unicode text.

Gymnasium's `Text` needs a finite character set, and under shared memory returns zeros without an error.
"""

from typing import Any, TypeVar

from gymnasium import Space

from toolgym.chat.messages import Action, Message, is_message

T = TypeVar("T")

_SAMPLE_CHARACTERS = 'abcxyz 0123456789 .,?{}\\"\néß−π中文🙂'


class _ChatSpace(Space[T]):
    def __init__(self, seed: int | None = None) -> None:
        super().__init__(shape=None, dtype=None, seed=seed)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def _sample_text(self, mask: Any, probability: Any) -> str:
        if mask is not None or probability is not None:
            raise ValueError(f"{self!r} cannot be sampled with a mask or probabilities")
        picks = self.np_random.integers(len(_SAMPLE_CHARACTERS), size=self.np_random.integers(1, 33))
        return "".join(_SAMPLE_CHARACTERS[pick] for pick in picks)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class MessagesSpace(_ChatSpace[list[Message]]):
    """Lists of chat messages, the empty list included."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and all(map(is_message, x))

    def sample(self, mask: Any = None, probability: Any = None) -> list[Message]:
        return [{"role": "user", "content": self._sample_text(mask, probability)}]


class ReplySpace(_ChatSpace[Action]):
    """Any text, or an assistant message."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (is_message(x) and x["role"] == "assistant")

    def sample(self, mask: Any = None, probability: Any = None) -> Action:
        return self._sample_text(mask, probability)
