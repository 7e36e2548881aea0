"""A game in words: its state as text, and the action that a reply names."""

import re
from collections.abc import Iterable

from toolgym.chat.messages import visible
from toolgym.errors import InputError

_ANSI = r"\x1b\[[0-9;]*m"
_HIGHLIGHTED = re.compile(rf"\x1b\[(?:[0-9]+;)*4[0-7](?:;[0-9]+)*m(?:{_ANSI})*([^\x1b]*)")


def plain_rendering(text: str) -> str:
    """Text renderings show the player by a background colour alone. That becomes [brackets]."""
    return re.sub(_ANSI, "", _HIGHLIGHTED.sub(r"[\1]", text)).strip("\n")


class ActionNames:
    """A reply names an action if it mentions no other, or if its last line mentions no other."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = [] if isinstance(names, str) else [str(name).strip() for name in names]
        if not all(self.names) or len({name.casefold() for name in self.names}) < max(len(self.names), 1):
            raise InputError(f"actions must be a list of different names, not {names!r:.80}")
        self._longest_first = sorted(range(len(self.names)), key=lambda place: -len(self.names[place]))
        options = "|".join(f"({re.escape(self.names[place])})" for place in self._longest_first)
        self._mention = re.compile(rf"(?<!\w)(?:{options})(?!\w)", re.IGNORECASE)

    def read(self, reply: str) -> int | None:
        text = visible(reply) or ""
        for part in (text, text.rpartition("\n")[2]):
            if len(named := {match.lastindex or 0 for match in self._mention.finditer(part)}) == 1:
                return self._longest_first[named.pop() - 1]
        return None
